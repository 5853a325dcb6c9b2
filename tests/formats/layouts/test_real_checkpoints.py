"""Checkpoints from GPTQModel, AutoGPTQ, AutoRound and llm-compressor, against their producers' own dequantizers."""

import hashlib

import numpy as np
import pytest
from support import DAMAGED, load, read_json, rules, shared_names

import gptqkit
from gptqkit.formats.architectures.roles import standard_name

NAMES = shared_names("checkpoints")
SOUND = [name for name in NAMES if name not in DAMAGED]


def reading_options(name):
    if name not in DAMAGED:
        return {}
    return {"ignore": ["zero-wrap"], "zero_rule": "plain" if "actorder" in name else "wrap"}


@pytest.mark.parametrize("name", NAMES)
def test_dense_form_has_the_producers_weights_and_loads_in_transformers(shared, tmp_path, name):
    from transformers import AutoModelForCausalLM

    source, out = shared / "checkpoints" / name, tmp_path / "dense"
    dtype = "bfloat16" if name == "llmcompressor-llama-w4a16-g128-sym" else "float16"
    report = gptqkit.convert(source, out, to="dense", dtype=dtype, **reading_options(name))
    assert report.ok, report.findings
    tensors, expected = load(out), read_json(source / "expected.json")
    for module, facts in expected["modules"].items():
        weight = tensors[f"{standard_name(expected['architecture'], module)}.weight"]
        assert hashlib.sha256(weight.T.astype(np.float16).tobytes()).hexdigest() == facts["sha256"], module
    _, loading = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(loading.values()), loading


@pytest.mark.parametrize("name", NAMES)
def test_only_the_damaged_ones_fail_validation(shared, name):
    source = shared / "checkpoints" / name
    assert rules(gptqkit.validate(source), "error") == ({"zero-wrap", "zero-rule-needed"} if name in DAMAGED else set())
    assert gptqkit.validate(source, headers_only=True).ok


@pytest.mark.parametrize("name", SOUND)
def test_every_layout_is_proved_and_sound_or_names_its_limit(shared, tmp_path, name):
    source = shared / "checkpoints" / name
    always = ("marlin", "exllama", "rocm", "gptq", "gptq-v2", "compressed-tensors")
    for layout in (*always, "turbomind", "rocm-rdna3", "rocm-hybrid", "awq"):
        report = gptqkit.convert(source, tmp_path / layout, to=layout)
        if report.ok:
            assert gptqkit.verify(source, tmp_path / layout).ok, layout
            assert gptqkit.validate(tmp_path / layout).ok, layout
        else:
            assert layout not in always, report.findings
            assert rules(report, "error") == {"layout-unsupported"}


@pytest.mark.parametrize("name", DAMAGED)
def test_damaged_zero_points_need_a_rule_even_when_ignored(shared, tmp_path, name):
    report = gptqkit.convert(shared / "checkpoints" / name, tmp_path / "out", to="dense", ignore=["zero-wrap"])
    assert rules(report, "error") == {"zero-rule-needed"}
