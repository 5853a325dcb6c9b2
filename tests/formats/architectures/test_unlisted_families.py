"""Families that are not listed, against transformers' own models."""

import subprocess
import sys

import damage as d
import numpy as np
import pytest
from support import LLAMA, make_checkpoint, quantize, rules, write_checkpoint

import gptqkit
from gptqkit.formats.architectures.registry import family_of

SIZES = {key: value for key, value in LLAMA.items() if key not in ("architectures", "model_type", "rope_theta")}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "num_hidden_layers": 4}
del SIZES["tie_word_embeddings"]


def quantized_by_transformers_names(path, model_type, **settings):
    import transformers

    config = transformers.AutoConfig.for_model(model_type, **SIZES | {"num_hidden_layers": 2} | settings)
    transformers.AutoModelForCausalLM.from_config(config).half().save_pretrained(path / "dense")
    tensors = {}
    for name, values in d.load(path / "dense").items():
        if values.ndim == 2 and any(part.isdigit() for part in name.split(".")) and min(values.shape) >= 32:
            parts = quantize(values.T.astype(np.float32), group_size=64)
            tensors |= {f"{name.removesuffix('.weight')}.{part}": x for part, x in parts.items()}
        else:
            tensors[name] = values
    with d.edit_json(path / "dense" / "config.json") as saved:
        label = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False}
        return write_checkpoint(path / "model", tensors, saved | {"quantization_config": label})


def check_whole_and_damaged(folder):
    """The folder passes and converts. With a projection gone, it fails."""
    assert gptqkit.validate(folder, strict=True).findings == ()
    assert gptqkit.convert(folder, folder.with_name("out"), to="marlin").ok
    d.drop(max(name for name in d.load(folder) if name.endswith(".qweight")).removesuffix("qweight"))(folder)
    assert rules(gptqkit.validate(folder)) == {"missing-tensor"}


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("stablelm", {}),
        ("olmo", {}),  # its norms have no weights
        ("nemotron", {}),
        ("persimmon", {}),
        ("bloom", {}),
        ("apertus", {}),  # saves buffers
        ("xlm-roberta", {"is_decoder": True}),  # has tensors under two names
        ("olmoe", {"num_experts": 3, "num_experts_per_tok": 2}),
    ],
)
def test_other_families_are_checked_against_transformers(tmp_path, model_type, settings):
    assert family_of(model_type).build is None
    check_whole_and_damaged(quantized_by_transformers_names(tmp_path, model_type, **settings))


@pytest.mark.parametrize("model_type", ["granite", "olmo2", "starcoder2", "gpt_neox", "falcon"])
def test_listed_families_are_judged_alike(tmp_path, model_type):
    assert family_of(model_type).build is not None
    check_whole_and_damaged(quantized_by_transformers_names(tmp_path, model_type))


GPTQMODEL_SPELLINGS = [
    ("gpt_neox", {}, d.rename(("embed_out", "lm_head"))),
    ("phimoe", {"num_local_experts": 2}, d.together(d.GPTQMODEL_NAMES, d.rename(("mlp.gate.", "mlp.router.")))),
]


@pytest.mark.parametrize(("model_type", "settings", "respell"), GPTQMODEL_SPELLINGS)
def test_names_as_transformers_holds_them_raise_no_false_alarm(tmp_path, model_type, settings, respell):
    folder = quantized_by_transformers_names(tmp_path, model_type, **settings)
    respell(folder)
    assert gptqkit.validate(folder).ok
    # Without a flag that asks for a change, a source that is served would keep its names.
    assert gptqkit.convert(folder, tmp_path / "out", engine="vllm", dtype="float16").ok
    assert gptqkit.validate(tmp_path / "out", strict=True).ok


def test_blooms_packed_attention_is_refused_by_vllm_and_stored_dense(tmp_path):
    folder = quantized_by_transformers_names(tmp_path, "bloom")
    assert gptqkit.convert(folder, tmp_path / "marlin", to="marlin").ok
    for path, engine in ((folder, "vllm"), (tmp_path / "marlin", "vllm+gptqkit")):
        assert rules(gptqkit.validate(path, engine=engine), "error") == {"engine-cannot-load"}
    report = gptqkit.convert(folder, tmp_path / "out", engine="vllm")
    assert (report.ok, report.proof.rewrites) == (True, {"store-dense": 2})


def test_unknown_architecture_converts_and_says_what_was_skipped(tmp_path):
    folder = make_checkpoint(tmp_path / "model")
    d.together(d.rename(("model.layers", "stack")), d.config(model_type="novel", architectures=["Novel"]))(folder)
    report = gptqkit.convert(folder, tmp_path / "out", to="marlin")
    assert (report.proof.verdict, rules(report)) == ("equal", {"check-skipped"})


def test_families_in_the_table_need_no_torch(tmp_path):
    folder = make_checkpoint(tmp_path / "model")
    script = f"""
import sys, gptqkit
assert gptqkit.validate({str(folder)!r}, engine=["vllm", "transformers"]).ok
print(sorted(sys.modules.keys() & {{"torch", "transformers", "numba", "huggingface_hub"}}))
assert gptqkit.convert({str(folder)!r}, {str(tmp_path / "out")!r}, to="marlin").ok
print(sorted(sys.modules.keys() & {{"torch", "transformers"}}))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["[]", "[]"]


@pytest.mark.parametrize("architecture", ["Model", "ForSequenceClassification"])
@pytest.mark.parametrize("model_type", ["olmo2", "smollm3", "starcoder2", "gpt_bigcode", "gpt_neox", "falcon"])
def test_headless_classes_of_listed_families_pass(tmp_path, model_type, architecture):
    import transformers

    config = transformers.AutoConfig.for_model(model_type, **SIZES)
    getattr(transformers, family_of(model_type).class_prefix + architecture)(config).half().save_pretrained(tmp_path)
    assert rules(gptqkit.validate(tmp_path), "error") == set()
    d.drop(max(name for name in d.load(tmp_path) if ".3." in name))(tmp_path)
    assert "missing-tensor" in rules(gptqkit.validate(tmp_path), "error")
