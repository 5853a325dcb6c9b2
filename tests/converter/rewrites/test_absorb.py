"""Tensors that only one loader applies are absorbed, kept with that loader, or refused."""

import shutil

import damage
import numpy as np
import pytest
from rewrite_cases import UP, only_downs_shuffled
from support import LLAMA, Q_PROJ, dequantize, load, make_checkpoint, quantize, rules, write_checkpoint

import gptqkit

LAYER = "gpt_neox.layers.0"
SCALES = f"{LAYER}.mlp.act.scales"
DOWN = f"{LAYER}.mlp.dense_4h_to_h"
NEOX = {
    "architectures": ["GPTNeoXForCausalLM"],
    "model_type": "gpt_neox",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "vocab_size": 64,
    "dtype": "float16",
    "tie_word_embeddings": False,
    "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False},
}
SIZES = {
    "attention.query_key_value": (128, 384),
    "attention.dense": (128, 128),
    "mlp.dense_h_to_4h": (128, 256),
    "mlp.dense_4h_to_h": (256, 128),
}
BY_CHANNEL = np.random.default_rng(0).uniform(0.3, 5, 256).astype(np.float16)
BY_GROUP = np.repeat([4, 0.5], 128).astype(np.float16)
ONES = np.ones(256, np.float16)


@pytest.fixture
def gptq(tmp_path):
    """A GPT-NeoX without activation scales."""
    random = np.random.default_rng(1)
    tensors = {}
    for name in ("gpt_neox.embed_in", "embed_out"):
        tensors[f"{name}.weight"] = random.normal(0, 0.5, (64, 128)).astype(np.float16)
    for name in ("gpt_neox.final_layer_norm", f"{LAYER}.input_layernorm", f"{LAYER}.post_attention_layernorm"):
        tensors[f"{name}.weight"] = np.ones(128, np.float16)
        tensors[f"{name}.bias"] = np.zeros(128, np.float16)
    for name, (inputs, outputs) in SIZES.items():
        parts = quantize(random.normal(0, 0.05, (inputs, outputs)))
        tensors |= {f"{LAYER}.{name}.{part}": values for part, values in parts.items()}
        tensors[f"{LAYER}.{name}.bias"] = random.normal(0, 0.05, outputs).astype(np.float16)
    return write_checkpoint(tmp_path / "gptq", tensors, NEOX)


def with_scales(gptq, layout, scales):
    """A copy in this layout, with the tensor added."""
    out = gptq.with_name(f"{layout}-with-scales")
    assert gptqkit.convert(gptq, out, to=layout).ok
    (out / "gptqkit.json").unlink()
    damage.add(SCALES, scales)(out)
    return out


def converted(source, **request):
    out = source.with_name("out")
    report = gptqkit.convert(source, out, **request)
    assert report.ok, report.findings
    assert gptqkit.verify(source, out).ok
    assert gptqkit.verify(out, source).ok
    return out


def refused_tensors(source, **request):
    report = gptqkit.convert(source, source.with_name("out"), **request)
    assert not source.with_name("out").exists()
    return {finding.tensor for finding in report.findings if finding.rule == "layout-unsupported"}


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_dense_storage_absorbs_them_with_one_rounding(gptq, dtype):
    source = with_scales(gptq, "awq", BY_CHANNEL)
    out = converted(source, to="dense", dtype=dtype)
    expected = dequantize(load(gptq), DOWN).T / BY_CHANNEL.astype(np.float64)
    assert SCALES not in load(out)
    assert np.array_equal(load(out)[f"{DOWN}.weight"], expected.astype(dtype))
    assert gptqkit.verify(source, out).proof.verdict == "equal after one rounding"


def test_absorbed_output_computes_what_a_scaled_activation_does(gptq):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    out = converted(with_scales(gptq, "awq", BY_CHANNEL), to="dense", dtype="float32")
    assert gptqkit.convert(gptq, gptq.with_name("plain"), to="dense", dtype="float32").ok
    absorbed = transformers.AutoModelForCausalLM.from_pretrained(out)
    reference = transformers.AutoModelForCausalLM.from_pretrained(gptq.with_name("plain"))
    tokens = torch.arange(32)[None]
    assert not torch.allclose(absorbed(tokens).logits, reference(tokens).logits, atol=0.1)
    activation = reference.gpt_neox.layers[0].mlp.act
    activation.register_forward_hook(lambda module, inputs, output: output / torch.from_numpy(BY_CHANNEL))
    assert torch.allclose(absorbed(tokens).logits, reference(tokens).logits, atol=1e-4)


@pytest.mark.parametrize("request_", [{"to": "gptq"}, {"to": "marlin", "dtype": "bfloat16"}, {"engine": "vllm"}])
@pytest.mark.parametrize("scales", [ONES, BY_GROUP], ids=["ones", "by group"])
def test_packed_output_absorbs_them_where_that_is_exact(gptq, scales, request_):
    out = converted(with_scales(gptq, "awq", scales), **request_)
    assert SCALES not in load(out)
    if request_ == {"to": "gptq"}:
        assert np.array_equal(dequantize(load(out), DOWN), dequantize(load(gptq), DOWN) / scales[:, None])


@pytest.mark.parametrize("request_", [{"to": "gptq"}, {"to": "compressed-tensors"}, {"engine": "vllm"}])
@pytest.mark.parametrize("scales", [BY_CHANNEL, 3 * ONES], ids=["by channel", "inexact"])
def test_packed_output_is_refused_elsewhere(gptq, scales, request_):
    assert refused_tensors(with_scales(gptq, "awq", scales), **request_) == {SCALES}


@pytest.mark.parametrize(("engine", "status"), [("vllm", "refused"), ("vllm@0.6.3", "unknown")])
def test_only_transformers_is_known_to_apply_them(gptq, engine, status):
    (checkpoint,) = gptqkit.validate(with_scales(gptq, "awq", BY_CHANNEL), engine=engine).checkpoints
    assert checkpoint.verdicts[0].status == status
    assert SCALES in {finding.tensor for finding in checkpoint.findings}


def test_zeros_cannot_be_absorbed(gptq):
    assert refused_tensors(with_scales(gptq, "awq", 0 * ONES), to="dense") == {SCALES}


@pytest.mark.parametrize("request_", [{"to": "awq"}, {"engine": "transformers"}])
def test_awq_keeps_them(gptq, request_):
    out = converted(with_scales(gptq, "awq", BY_CHANNEL), **request_)
    assert np.array_equal(load(out)[SCALES], BY_CHANNEL)


@pytest.mark.parametrize("layout", ["gptq", "dense"])
@pytest.mark.parametrize("scales", [BY_CHANNEL, BY_GROUP, ONES], ids=["by channel", "by group", "ones"])
def test_to_carry_them_is_not_to_apply_them(gptq, layout, scales):
    awq = with_scales(gptq, "awq", scales)
    for other in (with_scales(gptq, layout, scales), gptq):
        assert gptqkit.verify(awq, other).ok == gptqkit.verify(other, awq).ok == (scales is ONES)


def test_carried_scales_do_not_come_to_life_in_awq(gptq):
    assert refused_tensors(with_scales(gptq, "gptq", BY_GROUP), to="awq") == {SCALES}


UNKNOWN = [f"{UP}.lora_B.weight", f"{Q_PROJ}.input_scale", f"{Q_PROJ}.pre_quant_scale", "model.layers.0.mlp.act.scales"]


@pytest.mark.parametrize("name", UNKNOWN)
def test_unknown_tensor_stays_with_its_method(tmp_path, name):
    source = make_checkpoint(tmp_path / "source")
    carrier = tmp_path / "carrier"
    assert gptqkit.convert(source, carrier, to="awq").ok
    (carrier / "gptqkit.json").unlink()
    for folder in (source, carrier):
        damage.add(name, np.full(512, 2, np.float16))(folder)
    assert refused_tensors(source, to="dense") == refused_tensors(source, to="awq") == {name}
    assert rules(gptqkit.verify(source, carrier), "error") == {"tensor-unaccounted"}
    assert name in load(converted(source, to="gptq-v2"))


def test_cache_scales_go_anywhere(tmp_path):
    source = make_checkpoint(tmp_path / "source")
    name = "model.layers.0.self_attn.k_proj.k_scale"
    damage.add(name, np.ones(1, np.float32))(source)
    assert name in load(converted(source, to="awq"))


def test_mlp_with_an_unknown_tensor_keeps_its_channels(tmp_path):
    source = make_checkpoint(tmp_path / "source", LLAMA | {"num_hidden_layers": 1})
    only_downs_shuffled(source)
    folded = shutil.move(converted(source, engine="vllm"), tmp_path / "folded")
    (folded / "gptqkit.json").unlink()
    for folder in (source, folded):
        damage.add(f"{UP}.lora_B.weight", np.arange(1024, dtype=np.float16).reshape(512, 2))(folder)
    assert "weights-differ" in rules(gptqkit.verify(source, folded), "error")
    report = gptqkit.convert(source, tmp_path / "out", engine="vllm", dry_run=True)
    assert "fold" not in {rewrite.kind for rewrite in report.rewrites}


def test_validate_warns_only_where_nothing_applies_them(gptq):
    assert "tensor-unexpected" not in rules(gptqkit.validate(with_scales(gptq, "awq", BY_CHANNEL)))
    assert "tensor-unexpected" in rules(gptqkit.validate(with_scales(gptq, "gptq", BY_CHANNEL)))


def test_unknown_tensor_does_not_follow_its_module_into_dense_storage(tmp_path):
    source = make_checkpoint(tmp_path / "source", act_order=True)
    damage.add(f"{Q_PROJ}.input_scale", np.full(1, 2, np.float16))(source)
    assert "tensor-unexpected" in rules(gptqkit.validate(source))
    assert refused_tensors(source, engine="vllm", act_order="dense") == {f"{Q_PROJ}.input_scale"}
