"""`--for`: headroom, overflow, and the rescale that cures it."""

import json

import numpy as np
import pytest
from probe_support import DOWN, OLD_VLLM, UP, finding, fresh_model, multiply, quantized, save_dense
from support import BFLOAT16, edit_tensors, kinds, load, rules

from gptqkit import CannotRunError, convert, probe, verify
from gptqkit.validators.probe import headroom

LENGTHS = [8, 50, 51]


def module(report, name):
    (found,) = (x for x in report.modules if x.module == name)
    return found


def tighten(folder, to, up=UP, down=DOWN, rows=slice(None)):
    """Grow the activations into `down` until the bound on its headroom is `to`. The function stays about the same."""
    factor = module(probe(folder, length=LENGTHS, **OLD_VLLM), down).headroom / to
    tensors = load(folder)
    factors = np.ones(tensors[f"{up}.scales"].shape[1])
    factors[rows] = factor
    # The norms undo a larger residual stream, and it keeps the scales of `down` from vanishing.
    writers = ("embed_tokens.weight", "o_proj.scales", "down_proj.scales", "w2.scales")
    multiply(folder, {name: factor / 64 for name in tensors if name.endswith(writers)})
    multiply(folder, {f"{up}.scales": factors, f"{down}.scales": 1 / factor})


def saved(report, path):
    path.write_text(json.dumps(report.to_json()))
    return path


def test_a_sound_model_has_headroom_and_needs_no_emulation(sound, monkeypatch):
    monkeypatch.delattr(headroom, "emulate")
    report = probe(sound, length=LENGTHS, **OLD_VLLM)
    assert (report.findings, report.rescale, len(report.modules)) == ((), (), 14)
    assert all(x.headroom > 8 and not x.emulated for x in report.modules)
    assert report.verdict.endswith("does not overflow on these prompts")


def test_overflow_is_found_cured_and_proved(patient, tmp_path):
    tighten(patient, 0.4)
    report = probe(patient, length=LENGTHS, **OLD_VLLM)
    overflow = finding(report, "kernel-overflow")
    assert (report.ok, overflow.tensor) == (False, f"{DOWN}.qweight")
    assert " 50 tokens:" in overflow.message and "51" not in overflow.message.partition(":")[0]
    assert report.verdict.startswith("the checkpoint is sound; the exllama kernel of vllm 0.6.4 overflows at")
    assert [x.module for x in report.modules if x.emulated] == [DOWN] and module(report, DOWN).headroom < 1

    cured = convert(patient, tmp_path / "cured", **OLD_VLLM, rescale_from=saved(report, tmp_path / "probe.json"))
    assert (cured.ok, cured.proof.verdict) == (True, "equal") and "rescale" in kinds(cured)
    assert verify(patient, tmp_path / "cured").ok
    after = probe(tmp_path / "cured", length=LENGTHS, **OLD_VLLM)
    assert (after.ok, after.findings) == (True, ()) and module(after, DOWN).headroom >= 4
    assert [x.perplexity for x in after.prompts] == [x.perplexity for x in report.prompts]


@pytest.mark.parametrize("case", ["fused", "bias", "expert"])
def test_the_cure_fits_other_mlps(case, tokenizer, tmp_path):
    block = "model.layers.1.block_sparse_moe.experts.1"
    kind, changes, place = {
        "fused": ("phi3", {}, {"up": UP.replace("up_", "gate_up_"), "down": DOWN, "rows": slice(256, None)}),
        "bias": ("llama", {"mlp_bias": True}, {"up": UP, "down": DOWN}),
        "expert": ("mixtral", {"num_local_experts": 3}, {"up": f"{block}.w3", "down": f"{block}.w2"}),
    }[case]
    dense = save_dense(fresh_model(kind, initializer_range=0.1, **changes), tokenizer, tmp_path / "dense")
    packed = quantized(dense, tmp_path / "packed", act_order=True)
    tighten(packed, 0.4, **place)
    if case == "bias":
        with edit_tensors(packed) as tensors:
            tensors[f"{UP}.bias"][:] = 3
    report = probe(packed, length=LENGTHS, **OLD_VLLM)
    assert finding(report, "kernel-overflow").tensor == f"{place['down']}.qweight"
    assert convert(packed, tmp_path / "cured", **OLD_VLLM, rescale_from=saved(report, tmp_path / "probe.json")).ok
    after = probe(tmp_path / "cured", length=LENGTHS, **OLD_VLLM)
    assert rules(after) == {"probe-untrained"}
    assert [x.perplexity for x in after.prompts] == [x.perplexity for x in report.prompts]


def test_little_headroom_is_a_warning(patient):
    tighten(patient, 1.05)
    report = probe(patient, length=LENGTHS, **OLD_VLLM)
    assert (report.ok, rules(report)) == (True, {"kernel-headroom"})
    assert 1 < module(report, DOWN).headroom < 2


def test_only_the_kernels_that_sum_in_float16_overflow(patient):
    tighten(patient, 0.2)
    marlin = probe(patient, length=LENGTHS, engine="vllm@0.6.4", gpu="a100")
    assert marlin.ok and marlin.verdict.endswith("nothing was emulated")
    assert all(x.headroom is None for x in marlin.modules)
    assert probe(patient, length=[32, 33], engine="exllamav2").verdict.endswith("overflows at 32 tokens")


def test_an_act_order_layer_split_by_rows_takes_another_kernel(base, tmp_path):
    packed = quantized(base, tmp_path / "packed", act_order=True)
    tighten(packed, 0.4)
    assert rules(probe(packed, length=50, **OLD_VLLM), "error") == {"kernel-overflow"}
    assert probe(packed, length=50, **OLD_VLLM, tp=2).ok


def test_prompts_that_never_reach_the_kernel_are_refused(sound):
    with pytest.raises(CannotRunError, match="Add --length 50"):
        probe(sound, length=51, **OLD_VLLM)


@pytest.mark.parametrize(
    ("factors", "words"),
    [
        ({"v_proj": 2**15, "o_proj": 2**-6}, "No exact rescale"),
        ({"v_proj": 2**7, "o_proj": 2**15}, "in bfloat16"),
    ],
)
def test_an_overflow_that_no_rescale_cures_says_so(factors, words, patient, tmp_path):
    multiply(patient, {f"model.layers.1.self_attn.{name}.scales": factor for name, factor in factors.items()})
    report = probe(patient, length=50, **OLD_VLLM)
    assert words in finding(report, "kernel-overflow").fix
    with pytest.raises(CannotRunError, match="no rescale cures"):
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
    assert (report.ok, finding(report, "layout-unsupported").tensor) == (False, blamed)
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
    assert "its bfloat16 scales" in finding(refused, "layout-unsupported").message


@pytest.mark.parametrize("content", ["", "[]", "{}", '{"rescale": [{"module": "a", "group": 0, "exponent": 1.5}]}'])
def test_a_file_that_is_no_probe_report_is_refused(content, sound, tmp_path):
    (tmp_path / "probe.json").write_text(content)
    with pytest.raises(CannotRunError, match="Give the output of `gptqkit probe"):
        convert(sound, tmp_path / "cured", **OLD_VLLM, rescale_from=tmp_path / "probe.json")
