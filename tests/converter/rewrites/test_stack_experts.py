"""Experts are stacked as transformers holds them, and the proof compares a stack with experts that are apart."""

import re

import numpy as np
import pytest
from family_cases.stacked import GEMMA4, GEMMA4_EXPERTS, GPT_OSS, LLAMA4
from family_cases.tiny import Tiny
from support import copy_of, dequantize, edit_tensors, kinds, load, read_json, rules, set_label, write_checkpoint
from tiny_models import quantized_folder

import gptqkit
from gptqkit.formats import tensor

CASES = [Tiny(GPT_OSS), Tiny(LLAMA4), Tiny(GEMMA4 | GEMMA4_EXPERTS)]
each_family = pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
EXPERTS = "model.layers.1.mlp.experts"


def dense_of(source, destination):
    report = gptqkit.convert(source, destination, to="dense")
    assert report.ok, report.findings
    assert "stack-experts" in kinds(report)
    return destination


def without_receipt(folder):
    (folder / "gptqkit.json").unlink()
    return folder


def dense_with_experts_apart(source, path):
    """The folder that earlier releases wrote for `--to dense`."""
    stored = load(source)
    tensors = {name: values for name, values in stored.items() if not re.search(r"\.(qzeros|scales|g_idx)$", name)}
    for module in [name.removesuffix(".qweight") for name in stored if name.endswith(".qweight")]:
        del tensors[f"{module}.qweight"]
        tensors[f"{module}.weight"] = dequantize(stored, module).T.astype(np.float16)
    config = read_json(source / "config.json")
    del config["quantization_config"]
    return write_checkpoint(path, tensors, config)


def assert_same_tensors(first, second):
    ours = load(first)
    theirs = load(second)
    assert ours.keys() == theirs.keys()
    for name, values in ours.items():
        np.testing.assert_array_equal(values, theirs[name], err_msg=name)


def assert_proved_in_both_orders(first, second):
    for report in (gptqkit.verify(first, second), gptqkit.verify(second, first)):
        assert report.ok, report.findings
        assert report.proof.verdict.startswith("equal")


@each_family
def test_packed_and_dense_experts_give_the_same_stacks(case, tmp_path):
    source = quantized_folder(case, act_order=True)
    apart = dense_with_experts_apart(source, tmp_path / "apart")
    from_packed = dense_of(source, tmp_path / "from packed")
    from_dense = dense_of(apart, tmp_path / "from dense")
    assert_same_tensors(from_packed, from_dense)
    assert_proved_in_both_orders(source, apart)
    assert_proved_in_both_orders(source, from_packed)
    assert_proved_in_both_orders(apart, from_dense)


def test_experts_larger_than_a_block_are_stacked_alike(tmp_path, monkeypatch):
    source = quantized_folder(Tiny(GPT_OSS))
    at_once = dense_of(source, tmp_path / "at once")
    monkeypatch.setattr(tensor, "BLOCK_ELEMENTS", 5000)
    assert_same_tensors(at_once, dense_of(source, tmp_path / "one by one"))


@pytest.mark.parametrize(
    ("stack", "index", "module", "place"),
    [
        ("gate_up_proj", (2, 5, 7), "2.up_proj", (5, 3)),
        ("gate_up_proj", (0, 5, 6), "0.gate_proj", (5, 3)),
        ("down_proj", (1, 9, 4), "1.down_proj", (9, 4)),
        ("gate_up_proj_bias", (2, 7), "2.up_proj.bias", (3,)),
        ("down_proj_bias", (1, 4), "1.down_proj.bias", (4,)),
    ],
)
def test_one_changed_value_is_traced_to_its_expert(stack, index, module, place, tmp_path):
    source = quantized_folder(Tiny(GPT_OSS))
    dense = without_receipt(dense_of(source, tmp_path / "dense"))
    with edit_tensors(dense) as tensors:
        tensors[f"{EXPERTS}.{stack}"][index] += 1
    for report in (gptqkit.verify(source, dense), gptqkit.verify(dense, source)):
        (mismatch,) = report.proof.mismatches
        assert (mismatch.module, mismatch.index, mismatch.count) == (f"{EXPERTS}.{module}", place, 1)
        assert not report.ok


@pytest.mark.parametrize(
    "change",
    [
        lambda stack: stack[:-1],
        lambda stack: np.concatenate([stack, stack[:1]]),
        lambda stack: stack[:, :, :-1],
        lambda stack: stack.swapaxes(1, 2),
        lambda stack: stack[0],
    ],
    ids=["an expert fewer", "an expert more", "an output fewer", "transposed", "not a stack"],
)
def test_stack_of_another_shape_is_different(change, tmp_path):
    source = quantized_folder(Tiny(GPT_OSS))
    dense = without_receipt(dense_of(source, tmp_path / "dense"))
    with edit_tensors(dense) as tensors:
        tensors[f"{EXPERTS}.gate_up_proj"] = change(tensors[f"{EXPERTS}.gate_up_proj"])
    assert gptqkit.verify(source, dense).proof.verdict == "different"
    assert gptqkit.verify(dense, source).proof.verdict == "different"


def test_stack_beside_the_same_experts_apart_is_unaccounted(tmp_path):
    source = quantized_folder(Tiny(GPT_OSS))
    both = copy_of(source, tmp_path / "both")
    with edit_tensors(both) as tensors:
        tensors[f"{EXPERTS}.down_proj"] = np.zeros((3, 192, 128), np.float16)
    assert "tensor-unaccounted" in rules(gptqkit.verify(source, both), "error")


def _as_llm_compressor(tensors):
    return {name.replace(".experts.", ".experts.experts."): values for name, values in tensors.items()}


def _with_gate_and_up_joined(tensors, gate_up, down):
    """One module for each expert's gate and up, whose outputs alternate as they do in the stack."""
    joined = {}
    for name, values in tensors.items():
        if ".gate_proj." in name:
            pairs = np.stack([values, tensors[name.replace("gate_proj", "up_proj")]], axis=1)
            joined[re.sub(r"(\d+)\.gate_proj", rf"{gate_up}.\1", name)] = pairs.reshape(-1, *values.shape[1:])
        elif ".up_proj." not in name:
            joined[re.sub(r"(\d+)\.down_proj", rf"{down}.\1", name)] = values
    return joined


def _as_early_gptqmodel(tensors):
    return _with_gate_and_up_joined(tensors, "gate_up", "down")


def _as_unsloth(tensors):
    joined = _with_gate_and_up_joined(tensors, "gate_up_projs", "down_projs")
    return {name.replace(".router.", ".router.linear."): values for name, values in joined.items()}


@pytest.mark.parametrize("rename", [_as_llm_compressor, _as_early_gptqmodel, _as_unsloth])
def test_every_producers_names_give_the_same_stacks(rename, tmp_path):
    usual = dense_with_experts_apart(quantized_folder(Tiny(GPT_OSS)), tmp_path / "usual")
    source = write_checkpoint(tmp_path / "source", rename(load(usual)), read_json(usual / "config.json"))
    dense = dense_of(source, tmp_path / "dense")
    assert_same_tensors(dense, dense_of(usual, tmp_path / "expected"))
    assert_proved_in_both_orders(source, dense)


def from_gptqmodel(path):
    source = copy_of(quantized_folder(Tiny(GPT_OSS)), path)
    set_label(source, meta={"quantizer": ["gptqmodel:7.7.0"]})
    return source


@pytest.mark.parametrize("by_way_of", ["gptq", "gptq-v2", "awq", "compressed-tensors", "exllama"])
def test_gptqmodels_modules_are_the_halves_of_the_stack(by_way_of, tmp_path):
    """Real GPTQModel agrees, in tests/engines/test_dense_agreement.py."""
    source = from_gptqmodel(tmp_path / "source")
    assert gptqkit.convert(source, tmp_path / "first", to=by_way_of).ok
    assert gptqkit.convert(tmp_path / "first", tmp_path / "second", to=by_way_of).ok
    dense = dense_of(tmp_path / "second", tmp_path / "dense")
    halves = [dequantize(load(source), f"{EXPERTS}.2.{name}") for name in ("gate_proj", "up_proj")]
    np.testing.assert_array_equal(load(dense)[f"{EXPERTS}.gate_up_proj"][2], np.hstack(halves).astype(np.float16))
    assert_proved_in_both_orders(source, dense)


def test_halves_of_a_stack_are_not_folded(tmp_path):
    source = copy_of(quantized_folder(Tiny(GPT_OSS)), tmp_path / "source")
    with edit_tensors(source) as tensors:
        np.random.default_rng(0).shuffle(tensors[f"{EXPERTS}.0.down_proj.g_idx"])
    set_label(source, desc_act=True)
    assert "fold" in kinds(gptqkit.convert(source, tmp_path / "folded", to="awq"))

    set_label(source, meta={"quantizer": ["gptqmodel:7.7.0"]})
    assert "layout-unsupported" in rules(gptqkit.convert(source, tmp_path / "refused", to="awq"), "error")
    assert gptqkit.verify(source, without_receipt(tmp_path / "folded")).proof.verdict == "different"


def test_expert_of_another_float_type_takes_the_models(tmp_path):
    source = dense_with_experts_apart(quantized_folder(Tiny(GPT_OSS)), tmp_path / "source")
    with edit_tensors(source) as tensors:
        tensors[f"{EXPERTS}.0.gate_proj.weight"] = tensors[f"{EXPERTS}.0.gate_proj.weight"].astype(np.float32)
    assert load(dense_of(source, tmp_path / "dense"))[f"{EXPERTS}.gate_up_proj"].dtype == np.float16


@each_family
def test_a_missing_expert_is_an_error(case, tmp_path):
    source = copy_of(quantized_folder(case), tmp_path / "source")
    assert gptqkit.validate(source).ok
    with edit_tensors(source) as tensors:
        for name in [name for name in tensors if re.search(r"layers\.1\..*experts\.2\.", name)]:
            del tensors[name]
    assert not gptqkit.validate(source).ok
    assert not gptqkit.convert(source, tmp_path / "dense", to="dense").written
