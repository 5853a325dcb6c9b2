"""`--for`: headroom, overflow, and the rescale that cures it."""

import json

import pytest
from probe_support import (
    AROUND_THE_KERNELS_LIMIT,
    DOWN,
    OLD_VLLM,
    UP,
    finding,
    fresh_model,
    module_result,
    multiply,
    probed,
    quantized,
    save_dense,
    tighten,
)
from support import BFLOAT16, edit_tensors, kinds, rules

from gptqkit import CannotRunError, convert, probe, verify
from gptqkit.validators.probe import headroom


def saved(report, path):
    path.write_text(json.dumps(report.to_json()))
    return path


def test_a_sound_model_has_headroom_and_needs_no_emulation(sound, monkeypatch):
    monkeypatch.delattr(headroom, "emulate")
    report = probe(sound, length=AROUND_THE_KERNELS_LIMIT, **OLD_VLLM)
    assert report.findings == ()
    assert report.rescale == ()
    assert len(report.modules) == 14
    assert all(result.headroom > 8 and not result.emulated for result in report.modules)


def test_overflow_is_found_cured_and_proved(patient, tmp_path):
    tighten(patient, 0.4)
    run = probed(patient, length=AROUND_THE_KERNELS_LIMIT, **OLD_VLLM)
    report = run.report
    overflow = run.fault("kernel-overflow")
    assert run.is_sound
    assert not report.ok
    assert overflow.tensor == f"{DOWN}.qweight"
    assert overflow.cause == "unscaled sums"
    assert max(overflow.data["lengths"]) == 50
    assert [result.module for result in report.modules if result.emulated] == [DOWN]
    assert module_result(report, DOWN).headroom < 1

    cured = convert(patient, tmp_path / "cured", **OLD_VLLM, rescale_from=saved(report, tmp_path / "probe.json"))
    assert (cured.ok, cured.proof.verdict) == (True, "equal")
    assert "rescale" in kinds(cured)
    assert verify(patient, tmp_path / "cured").ok
    after = probe(tmp_path / "cured", length=AROUND_THE_KERNELS_LIMIT, **OLD_VLLM)
    assert (after.ok, after.findings) == (True, ())
    assert module_result(after, DOWN).headroom >= 4
    assert [result.perplexity for result in after.prompts] == [result.perplexity for result in report.prompts]


@pytest.mark.parametrize("mlp", ["fused", "bias", "expert"])
def test_the_cure_fits_other_mlps(mlp, tokenizer, tmp_path):
    block = "model.layers.1.block_sparse_moe.experts.1"
    model_type, changes, place = {
        "fused": ("phi3", {}, {"up": UP.replace("up_", "gate_up_"), "down": DOWN, "rows": slice(256, None)}),
        "bias": ("llama", {"mlp_bias": True}, {"up": UP, "down": DOWN}),
        "expert": ("mixtral", {"num_local_experts": 3}, {"up": f"{block}.w3", "down": f"{block}.w2"}),
    }[mlp]
    dense = save_dense(fresh_model(model_type, initializer_range=0.1, **changes), tokenizer, tmp_path / "dense")
    packed = quantized(dense, tmp_path / "packed", act_order=True)
    tighten(packed, 0.4, **place)
    if mlp == "bias":
        with edit_tensors(packed) as tensors:
            tensors[f"{UP}.bias"][:] = 3
    report = probe(packed, length=AROUND_THE_KERNELS_LIMIT, **OLD_VLLM)
    assert finding(report, "kernel-overflow").tensor == f"{place['down']}.qweight"
    assert convert(packed, tmp_path / "cured", **OLD_VLLM, rescale_from=saved(report, tmp_path / "probe.json")).ok
    after = probe(tmp_path / "cured", length=AROUND_THE_KERNELS_LIMIT, **OLD_VLLM)
    assert rules(after) == {"probe-untrained"}
    assert [result.perplexity for result in after.prompts] == [result.perplexity for result in report.prompts]


def test_little_headroom_is_a_warning(patient):
    tighten(patient, 1.05)
    report = probe(patient, length=AROUND_THE_KERNELS_LIMIT, **OLD_VLLM)
    assert report.ok
    assert rules(report) == {"kernel-headroom"}
    assert 1 < module_result(report, DOWN).headroom < 2


def test_only_the_kernels_that_sum_in_float16_overflow(patient):
    tighten(patient, 0.2)
    marlin = probe(patient, length=AROUND_THE_KERNELS_LIMIT, engine="vllm@0.6.4", gpu="a100")
    assert marlin.ok
    assert all(result.headroom is None for result in marlin.modules)
    exllamav2 = probed(patient, length=[32, 33], engine="exllamav2")
    overflows = [fault for fault in exllamav2.evidence.engine_faults() if fault.rule.name == "kernel-overflow"]
    assert {length for fault in overflows for length in fault.data["lengths"]} == {32}


def test_an_act_order_layer_split_by_rows_takes_another_kernel(base, tmp_path):
    packed = quantized(base, tmp_path / "packed", act_order=True)
    tighten(packed, 0.4)
    assert rules(probe(packed, length=50, **OLD_VLLM), "error") == {"kernel-overflow"}
    assert probe(packed, length=50, **OLD_VLLM, tp=2).ok


def test_prompts_that_never_reach_the_kernel_are_refused(sound):
    with pytest.raises(CannotRunError, match="--length 50"):
        probe(sound, length=51, **OLD_VLLM)


@pytest.mark.parametrize(
    ("factors", "cause"),
    [
        ({"v_proj": 2**15, "o_proj": 2**-6}, "unscaled sums"),
        ({"v_proj": 2**7, "o_proj": 2**15}, "output"),
    ],
)
def test_an_overflow_that_no_rescale_cures_says_so(factors, cause, patient, tmp_path):
    multiply(patient, {f"model.layers.1.self_attn.{name}.scales": factor for name, factor in factors.items()})
    run = probed(patient, length=50, **OLD_VLLM)
    report = run.report
    assert run.fault("kernel-overflow").cause == cause
    assert report.rescale == ()
    with pytest.raises(CannotRunError, match="probe.json"):
        convert(patient, tmp_path / "cured", **OLD_VLLM, rescale_from=saved(report, tmp_path / "probe.json"))


@pytest.mark.parametrize(
    ("name", "group", "exponent", "blamed"),
    [(DOWN, 0, 12, f"{UP}.scales"), (DOWN, 0, 30, f"{DOWN}.scales"), (UP, 0, 1, UP), (DOWN, 99, 1, DOWN)],
)
def test_a_rescale_that_is_not_exact_or_does_not_fit_is_refused(name, group, exponent, blamed, sound, tmp_path):
    (tmp_path / "probe.json").write_text(
        json.dumps({"rescale": [{"module": name, "group": group, "exponent": exponent}]})
    )
    report = convert(sound, tmp_path / "cured", **OLD_VLLM, rescale_from=tmp_path / "probe.json")
    assert not report.ok
    assert finding(report, "layout-unsupported").tensor == blamed
    assert not (tmp_path / "cured").exists()


def test_bfloat16_scales_are_measured_and_rescaled(patient, base, tmp_path):
    tighten(patient, 0.4)
    with edit_tensors(patient) as tensors:
        tensors |= {name: values.astype(BFLOAT16) for name, values in tensors.items() if name.endswith(".scales")}
    report = probe(patient, length=50, against=base, **OLD_VLLM)
    assert "kernel-overflow" in rules(report)
    assert convert(patient, tmp_path / "cured", to="gptq", rescale_from=saved(report, tmp_path / "probe.json")).ok
    assert "kernel-overflow" not in rules(probe(tmp_path / "cured", length=50, **OLD_VLLM))
    (tmp_path / "probe.json").write_text(json.dumps({"rescale": [{"module": DOWN, "group": 0, "exponent": 40}]}))
    multiply(patient, {f"{DOWN}.scales": 2.0**110})
    refused = convert(
        patient, tmp_path / "refused", to="gptq", rescale_from=tmp_path / "probe.json", ignore=["bad-scales"]
    )
    assert finding(refused, "layout-unsupported").tensor == f"{DOWN}.scales"
    assert "bfloat16" in finding(refused, "layout-unsupported").message


@pytest.mark.parametrize("content", ["", "[]", "{}", '{"rescale": [{"module": "a", "group": 0, "exponent": 1.5}]}'])
def test_a_file_that_is_no_probe_report_is_refused(content, sound, tmp_path):
    (tmp_path / "probe.json").write_text(content)
    with pytest.raises(CannotRunError, match="probe.json"):
        convert(sound, tmp_path / "cured", **OLD_VLLM, rescale_from=tmp_path / "probe.json")
