"""transformers' verdicts. Those for 5.25 are what it did with such checkpoints on a CPU."""

import damage as d
import pytest
from support import DOWN, LLAMA, MIXTRAL, load, make_checkpoint

import gptqkit

COMPRESSED = d.converted("compressed-tensors")
AUTO_ROUND = d.label(quant_method="auto-round", packing_format="auto_round:auto_gptq")
OWN_CODE = d.config(model_type="novel", auto_map={"AutoModelForCausalLM": "modeling_novel.LlamaForCausalLM"})
IN_BLOCK = [[f"self_attn.{part}_proj" for part in "qkvo"], ["w1", "w2", "w3"]]
MODELS = {
    "qwen3": ({"config": LLAMA | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}}, d.unchanged),
    "own code": ({}, OWN_CODE),
    "no g_idx": ({}, d.drop_part("g_idx")),
    "auto-round": ({}, d.together(AUTO_ROUND, d.drop_part("g_idx"))),
    "auto-round, mixed": (
        {},
        d.together(AUTO_ROUND, d.packed(DOWN, group_size=64), d.label(extra_config={DOWN: {"group_size": 64}})),
    ),
    "auto-round, v2": ({"v2": True}, d.label(quant_method="auto-round", packing_format="auto_round")),
    "compressed": ({}, COMPRESSED),
    "compressed, asymmetric": ({"sym": False}, COMPRESSED),
    "compressed, act-order": ({"act_order": True}, COMPRESSED),
    "compressed experts": ({"config": MIXTRAL}, COMPRESSED),
    "unlisted router": ({"config": MIXTRAL}, d.unchanged),
    "listed experts": ({"config": MIXTRAL}, d.label(modules_in_block_to_quantize=IN_BLOCK)),
}
CASES = [
    ("qwen3", "4.50.1", "refused"),
    ("qwen3", "4.51.1", "served"),
    ("own code", "4.57", "served"),
    ("own code", "5.25", "unknown"),
    ("no g_idx", "4.57", "served"),
    ("no g_idx", "5.25", "silently wrong"),
    ("auto-round", "4.51", "silently wrong"),
    ("auto-round", "5.25", "served"),
    ("auto-round, mixed", "5.25", "served"),
    ("auto-round, v2", "5.25", "served"),
    ("compressed", "5.25", "served"),
    ("compressed, asymmetric", "5.22", "served"),
    ("compressed, asymmetric", "5.25", "refused"),
    ("compressed, act-order", "5.25", "refused"),
    ("compressed experts", "4.57", "served"),
    ("compressed experts", "5.12", "silently wrong"),
    ("compressed experts", "5.25", "served"),
    ("unlisted router", "4.57", "silently wrong"),
    ("listed experts", "4.57", "served"),
    ("listed experts", "5.25", "silently wrong"),
]


def status_of(folder, release):
    (verdict,) = gptqkit.validate(folder, engine=f"transformers@{release}").checkpoints[0].verdicts
    return verdict.status


@pytest.mark.parametrize(("model", "release", "status"), CASES)
def test_verdict(tmp_path, model, release, status):
    settings, edit = MODELS[model]
    folder = make_checkpoint(tmp_path / "model", **settings)
    edit(folder)
    assert status_of(folder, release) == status


@pytest.mark.parametrize("release", ["4.57", "5.25"])
def test_experts_are_rescued_as_compressed_tensors(tmp_path, release):
    source = make_checkpoint(tmp_path / "source", config=MIXTRAL)
    report = gptqkit.convert(source, tmp_path / "out", engine=f"transformers@{release}")
    assert (report.ok, report.layout) == (True, "compressed-tensors")


@pytest.mark.parametrize("family", ["llama-packed-embedding", "qwen3_5-asym", "gpt_oss"])
def test_a_real_checkpoint_that_it_misreads_is_rescued(shared, tmp_path, family):
    source = shared / "families" / f"gptqmodel-{family}"
    assert status_of(source, "5.25") == "silently wrong"
    assert gptqkit.convert(source, tmp_path / "out", engine="transformers@5.25").ok
    assert status_of(tmp_path / "out", "5.25") == "served"


@pytest.mark.parametrize(("entry", "status"), [("visual", "silently wrong"), ("model.visual", "served")])
def test_version_5_matches_awq_entries_from_the_start_of_a_name(shared, tmp_path, entry, status):
    assert gptqkit.convert(shared / "families" / "gptqmodel-qwen3_vl", tmp_path / "awq", to="awq").ok
    d.label(modules_to_not_convert=[entry])(tmp_path / "awq")
    assert status_of(tmp_path / "awq", "5.25") == status


def test_dense_draft_experts_leave_the_decoders_packed(shared, tmp_path):
    source = shared / "families" / "rounded-glm4_moe-mtp"
    assert gptqkit.convert(source, tmp_path / "out", engine="transformers@5.25").ok
    assert "model.layers.1.mlp.experts.0.down_proj.weight_packed" in load(tmp_path / "out")


def test_a_nested_head_may_be_ignored_under_its_name_in_memory(shared, tmp_path):
    folder = tmp_path / "compressed"
    assert gptqkit.convert(shared / "families" / "gptqmodel-mistral3", folder, to="compressed-tensors").ok
    d.rename(("model.language_model.", "language_model.model."), ("lm_head.", "language_model.lm_head."))(folder)
    d.rename(("model.vision_tower.", "vision_tower."), ("model.multi_modal_", "multi_modal_"))(folder)
    assert "language_model.lm_head.weight" in load(folder)
    d.label(ignore=["lm_head", "re:.*vision_tower.*", "re:.*multi_modal_projector.*"])(folder)
    assert status_of(folder, "5.25") == "served"
