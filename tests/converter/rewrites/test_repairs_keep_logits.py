"""Fold, pad and rescale on every family that transformers has, judged by its logits and our tests' own dequantizer."""

import re

import numpy as np
import pytest
from family_cases.tiny import every_case
from repairing import MULTIPLE, is_in_order, repair, width_of
from support import copy_of, kinds, load, rules, set_config
from tiny_models import logits, quantized_folder

import gptqkit

DOWN = re.compile(r"(.*\.(?:down_proj|w2|fc2|mlp\.c_proj|dense_4h_to_h|output_linear))\.qweight")
UNGATED = {"phi", "opt", "gpt2", "gpt_bigcode", "starcoder2", "gpt_neox", "falcon"}
CLAMPED = {"gpt_oss"}
# vLLM makes Falcon's MLP four times the hidden size, whatever the config says.
NEVER_PADDED = {"falcon"}
# The sums run in another order, in float32.
TOLERANCE = 1e-4


def downs_of(tensors):
    return [match[1] for match in map(DOWN.fullmatch, tensors) if match]


@pytest.mark.parametrize("case", every_case(), ids=lambda case: case.id)
def test_repairs_keep_the_logits(case, tmp_path, monkeypatch):
    model_type = case.config["model_type"]
    source = quantized_folder(case, act_order=True)
    if model_type == "internlm3":  # transformers saves it with Llama's class and keys, unlike its maker
        source = copy_of(source, tmp_path / "source")
        set_config(source, architectures=None, **case.config)
    before = load(source)
    downs = downs_of(before)
    assert downs
    expected = {"fold", "pad", "rescale"}
    if model_type in UNGATED | CLAMPED:
        expected.remove("rescale")
    if model_type in NEVER_PADDED:
        expected.remove("pad")

    output = tmp_path / "out"
    report = repair(monkeypatch, source, output, downs if "rescale" in expected else ())
    assert report.ok, report.findings
    assert kinds(report) & {"fold", "pad", "rescale"} == expected
    after = load(output)
    for down in downs:
        assert not is_in_order(before, down)
        assert is_in_order(after, down), down
        assert (width_of(after, down) % MULTIPLE == 0) == ("pad" in expected), down

    reference = logits(source)
    assert np.abs(logits(output) - reference).max() < TOLERANCE * np.abs(reference).max()
    proof = gptqkit.verify(source, output, jobs=1).proof
    assert proof.verdict == "equal"
    assert proof.rewrites == dict.fromkeys(expected, len(downs))


CANNOT_RESCALE = [case for case in every_case() if case.config["model_type"] in UNGATED | CLAMPED and not case.variant]


@pytest.mark.parametrize("case", CANNOT_RESCALE, ids=lambda case: case.id)
def test_no_factor_passes_an_activation_or_a_clamp(case, tmp_path, monkeypatch):
    source = quantized_folder(case, act_order=True)
    report = repair(monkeypatch, source, tmp_path / "out", downs_of(load(source)))
    assert rules(report, "error") == {"layout-unsupported"}
    assert not (tmp_path / "out").exists()
