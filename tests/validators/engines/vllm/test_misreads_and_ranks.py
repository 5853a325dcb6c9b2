"""What vLLM's model code misreads, and what its ranks cannot share."""

import json

import damage as d
import pytest
from support import LLAMA, Q_PROJ, audit_of, edit_tensors, load, make_checkpoint, rules

import gptqkit
from gptqkit.validators.engines.choice import parse_target
from gptqkit.validators.engines.objections import status_of
from gptqkit.validators.engines.summary import ModelSummary
from gptqkit.validators.engines.vllm.profile import Vllm

QWEN3_MOE = LLAMA | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
}


def status(folder, engine="vllm@0.35", **flags):
    (verdict,) = gptqkit.validate(folder, engine=engine, **flags).checkpoints[0].verdicts
    return verdict.status


@pytest.fixture
def llama4(shared):
    return shared / "families" / "gptqmodel-llama4"


def test_llama4_with_packed_q_and_k_is_misread(llama4):
    report = gptqkit.validate(llama4, engine="vllm@0.35")
    assert report.checkpoints[0].verdicts[0].status == "silently wrong"
    assert "engine-defect" in rules(report, "error")


@pytest.mark.parametrize(("release", "q_tensor"), [("0.35", "weight_packed"), ("0.16", "weight")])
def test_llama4_is_rescued_under_a_name_that_is_permuted(llama4, tmp_path, release, q_tensor):
    assert gptqkit.convert(llama4, tmp_path / "out", engine=f"vllm@{release}").ok
    assert f"language_model.model.layers.0.self_attn.q_proj.{q_tensor}" in load(tmp_path / "out")


@pytest.mark.parametrize(
    ("model_type", "architecture", "release", "expected"),
    [
        ("llama", "LlamaForCausalLM", "0.33", "served"),
        ("gemma", "GemmaForCausalLM", "0.33", "silently wrong"),
        ("gemma", "GemmaForCausalLM", "0.35", "served"),  # on transformers' own code
        ("qwen3", "Qwen3ForCausalLM", "0.9", "silently wrong"),
    ],
)
def test_attention_biases(tmp_path, model_type, architecture, release, expected):
    config = LLAMA | {"model_type": model_type, "architectures": [architecture], "attention_bias": True}
    assert status(make_checkpoint(tmp_path / "model", config), f"vllm@{release}") == expected


@pytest.mark.parametrize(("heads", "expected"), [(4, "served"), (2, "served"), (1, "refused")])
def test_a_towers_heads_must_divide(shared, tmp_path, heads, expected):
    folder = tmp_path / "model"
    assert gptqkit.convert(shared / "families" / "gptqmodel-qwen3_vl", folder, engine="vllm@0.35", tp=2).ok
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["num_heads"] = heads
    (folder / "config.json").write_text(json.dumps(config))
    assert status(folder, tp=2) == expected


@pytest.mark.parametrize(("tp", "expected"), [(2, "served"), (4, "refused")])
def test_ranks_may_hold_unequal_numbers_of_experts_but_not_none(tmp_path, tp, expected):
    folder = make_checkpoint(tmp_path / "model", QWEN3_MOE, group_size=32)
    assert status(folder, tp=tp, expert_parallel=True) == expected


@pytest.mark.parametrize(("width", "expected"), [(512, "served"), (384, "unknown")])
def test_an_unknown_split_matters_only_where_it_could_cut_a_group(tmp_path, width, expected):
    folder = make_checkpoint(tmp_path / "model", LLAMA | {"intermediate_size": width})
    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if "down_proj" in name]:
            tensors[name.replace("down_proj", "narrowing")] = tensors.pop(name)
    d.config(model_type="novel")(folder)
    audit = audit_of(folder)
    profile = Vllm(ModelSummary(audit.model, None), parse_target("vllm@0.35", tp=2))
    linear = audit.model.linears["model.layers.0.mlp.narrowing"]
    assert status_of(profile.check_layer(linear.name, linear.spec)) == expected


@pytest.mark.parametrize(("release", "dense"), [("0.25", False), ("0.26", True)])
def test_blooms_qkv_must_be_dense_once_it_is_reordered_as_a_dense_weight(tmp_path, release, dense):
    folder = make_checkpoint(tmp_path / "model")
    d.config(model_type="bloom")(folder)
    model = audit_of(folder).model
    profile = Vllm(ModelSummary(model, None), parse_target(f"vllm@{release}"))
    spec = model.linears[Q_PROJ].spec
    assert profile.must_be_dense("h.0.self_attention.query_key_value", spec) is dense


@pytest.mark.parametrize(("width", "expected"), [(512, "refused"), (1024, "served"), (2048, "silently wrong")])
def test_falcon_is_built_four_times_as_wide_as_its_hidden_size(tmp_path, width, expected):
    falcon = {"model_type": "falcon", "architectures": ["FalconForCausalLM"], "ffn_hidden_size": width}
    assert status(make_checkpoint(tmp_path / "model", LLAMA | falcon)) == expected
