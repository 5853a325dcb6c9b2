"""`--against`: weight error, KL divergence and agreement."""

import numpy as np
import pytest
from probe_support import (
    DOWN,
    OLD_VLLM,
    UP,
    fresh_model,
    from_pretrained,
    log_probabilities,
    multiply,
    probed,
    quantized,
    save_dense,
    scramble,
)
from support import Q_PROJ, copy_of, dequantize, edit_tensors, kinds, load, pack, rules, set_config, unpack

from gptqkit import convert, probe

TEXT = "When an old tree falls, sunlight reaches the ground for the first time in a century, and seeds begin to grow."


def blamed(report):
    """The tensor of each weight error. One that stands for several is repeated, so that no comparison misses them."""
    tensors = []
    for found in report.findings:
        if found.rule == "weight-error":
            tensors += [found.tensor] * found.count
    return tensors


def test_figures_match_a_plain_computation(sound, base, whole, tokenizer):
    report = probe(sound, prompt=TEXT, length=40, against=base)
    ids = tokenizer.encode(TEXT)[:40]
    ours = log_probabilities(whole, ids)
    theirs = log_probabilities(from_pretrained(base), ids)
    assert report.kl_divergence == pytest.approx(float((theirs.exp() * (theirs - ours)).sum(-1).mean()), rel=1e-2)
    assert report.top1_agreement == pytest.approx(float((ours.argmax(-1) == theirs.argmax(-1)).double().mean()))
    packed = load(sound)
    dense = load(base)
    assert len(report.modules) == 14
    for module in report.modules:
        weight = dense[f"{module.module}.weight"].astype(np.float32).T
        error = np.linalg.norm(dequantize(packed, module.module) - weight) / np.linalg.norm(weight)
        assert module.error == pytest.approx(error, rel=1e-4)
        assert module.expected_error == pytest.approx(error, rel=0.1)
    assert report.findings == ()


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_only_the_scrambled_module_is_named_at_any_width(bits, base, tmp_path):
    packed = quantized(base, tmp_path / "packed", bits)
    assert blamed(probe(packed, length=8, against=base)) == []
    scramble(packed, f"{DOWN}.qweight")
    assert blamed(probe(packed, length=8, against=base)) == [f"{DOWN}.qweight"]


def test_a_twice_shuffled_module_looks_normal_alone_and_is_named(patient, base):
    with edit_tensors(patient) as tensors:
        codes = unpack(tensors[f"{Q_PROJ}.qweight"], 4)
        tensors[f"{Q_PROJ}.qweight"] = pack(codes.reshape(-1, 4, 2, 128).swapaxes(1, 2).reshape(codes.shape), 4)
    assert probe(patient, length=50).ok
    report = probe(patient, length=50, against=base)
    assert not report.ok
    assert blamed(report) == [f"{Q_PROJ}.qweight"]


@pytest.mark.parametrize("name", ["model.embed_tokens", "lm_head", "model.layers.0.input_layernorm"])
def test_damage_to_a_tensor_that_is_not_quantized_is_named(name, patient, base):
    multiply(patient, {f"{name}.weight": 2})
    assert blamed(probe(patient, length=8, against=base)) == [name]


def test_a_nan_scale_is_named_by_every_check(patient, base):
    with edit_tensors(patient) as tensors:
        tensors[f"{UP}.scales"][0, 0] = np.nan
    run = probed(patient, length=8, against=base, **OLD_VLLM)
    assert rules(run.report, "error") == {"bad-scales", "probe-non-finite", "weight-error"}
    assert run.fault("weight-error").tensor == f"{UP}.qweight"
    assert run.fault("weight-error").cause == "not finite"
    assert run.fault("probe-non-finite").tensor == UP
    assert run.report.kl_divergence is None


def test_half_a_rescale_is_blamed_and_a_whole_one_is_not(patient, base):
    multiply(patient, {f"{UP}.scales": 8})
    assert blamed(probe(patient, length=8, against=base)) == [f"{UP}.qweight"]
    multiply(patient, {f"{DOWN}.scales": 1 / 8})
    assert blamed(probe(patient, length=8, against=base)) == []


def test_a_folded_act_order_is_no_error(base, tmp_path):
    packed = quantized(base, tmp_path / "packed", act_order=True)
    converted = convert(packed, tmp_path / "folded", engine="vllm@0.35", act_order="dense")
    assert any("fold" in kind for kind in kinds(converted))
    assert probe(tmp_path / "folded", length=50, against=base).findings == ()
    scramble(tmp_path / "folded", f"{UP}.weight", axis=0)
    assert blamed(probe(tmp_path / "folded", length=8, against=base)) == [UP]


def test_factors_moved_into_a_norm_are_no_error(base, tmp_path):
    factors = np.exp2(np.random.default_rng(0).uniform(-1.5, 1.5, 128))
    smoothed = copy_of(base, tmp_path / "smoothed")
    projections = {f"model.layers.0.self_attn.{letter}_proj.weight": factors for letter in "qkv"}
    multiply(smoothed, {"model.layers.0.input_layernorm.weight": 1 / factors} | projections)
    packed = quantized(smoothed, tmp_path / "packed")
    assert probe(packed, length=50, against=base).findings == ()
    scramble(packed, f"{Q_PROJ}.qweight")
    assert blamed(probe(packed, length=8, against=base)) == [f"{Q_PROJ}.qweight"]


@pytest.mark.parametrize(("activation", "forgiven"), [("relu", True), ("silu", False)])
def test_zeroed_inputs_are_forgiven_only_where_they_can_be_dead(activation, forgiven, tokenizer, tmp_path):
    dense = save_dense(fresh_model("llama", hidden_act=activation), tokenizer, tmp_path / "dense")
    multiply(copy_of(dense, tmp_path / "pruned"), {f"{DOWN}.weight": np.arange(256) % 4 > 0})
    report = probe(quantized(tmp_path / "pruned", tmp_path / "packed", bits=8), length=8, against=dense)
    assert blamed(report) == ([] if forgiven else [f"{DOWN}.qweight"])


def test_the_thresholds_decide(sound, base):
    report = probe(sound, length=50, against=base)
    kl = report.kl_divergence
    agreement = report.top1_agreement
    assert probe(sound, length=50, against=base, max_kl=kl * 1.1, min_agreement=agreement).ok
    for limit in ({"max_kl": kl * 0.9}, {"min_agreement": 1}):
        assert rules(probe(sound, length=50, against=base, **limit), "error") == {"base-divergence"}


def test_max_error_ratio_decides(patient, base):
    multiply(patient, {f"{Q_PROJ}.scales": 1.25})
    assert probe(patient, length=8, against=base).ok
    fault = probed(patient, length=8, against=base, max_error_ratio=2).fault("weight-error")
    assert fault.cause == "beyond rounding"
    assert 2 < fault.data["error"] / fault.data["expected"] < 4


def test_a_changed_setting_shows_in_the_divergence_and_blames_no_module(patient, base):
    set_config(patient, rms_norm_eps=0.3)
    report = probe(patient, length=50, against=base, max_kl=0.1)
    assert "base-divergence" in rules(report)
    assert blamed(report) == []
