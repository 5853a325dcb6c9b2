"""A piece of a model under a wrong prefix is found from the blueprint, reported once, and repaired."""

import re

import damage
import numpy as np
import pytest
from support import (
    DOWN,
    LLAMA,
    MIXTRAL,
    audit_of,
    copy_of,
    edit_tensors,
    kinds,
    load,
    make_checkpoint,
    rules,
    set_label,
)

import gptqkit
from gptqkit.formats.architectures.standard_names import standard_names, wrong_prefixes

# A pattern in the sound names, what replaces it, and the prefixes that are then found and expected.
LEFTOVERS = {
    "peft": ("^", "base_model.model.", [("base_model.model.model.", "model.")]),
    "compiled": ("^", "_orig_mod.", [("_orig_mod.model.", "model.")]),
    "compiled body": (r"^model\.", "model._orig_mod.", [("model._orig_mod.", "model.")]),
    "repeated": (r"^model\.", "model.model.", [("model.model.", "model.")]),
    "out of a wrapper": (r"^model\.", "model.language_model.", [("model.language_model.", "model.")]),
    "another family's": (r"^model\.", "transformer.", [("transformer.", "model.")]),
    "head in the body": ("^lm_head", "model.lm_head", [("model.", "")]),
    "both in a wrapper": (
        r"^(model\.)?",
        "model.language_model.",
        [("model.language_model.", "model."), ("model.language_model.", "")],
    ),
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefixes") / "llama"
    make_checkpoint(folder)
    return folder


def renamed(source, path, pattern, replacement):
    folder = copy_of(source, path)
    with edit_tensors(folder) as tensors:
        for name in list(tensors):
            tensors[re.sub(pattern, replacement, name)] = tensors.pop(name)
    return folder


def moves_of(folder):
    return [(move.found, move.expected) for move in wrong_prefixes(audit_of(folder, headers_only=True).model)]


def assert_same_tensors(folder, expected_folder):
    tensors = load(folder)
    expected = load(expected_folder)
    assert tensors.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(tensors[name], values, name)


@pytest.mark.parametrize("case", LEFTOVERS)
def test_a_leftover_prefix_is_reported_and_repaired(case, llama, tmp_path):
    pattern, replacement, moves = LEFTOVERS[case]
    source = renamed(llama, tmp_path / "source", pattern, replacement)
    assert moves_of(source) == moves
    assert rules(gptqkit.validate(source), "error") == {"prefix-wrong"}

    report = gptqkit.convert(source, tmp_path / "out", to="gptq")
    assert report.ok, report.findings
    assert "rename" in kinds(report)
    assert_same_tensors(tmp_path / "out", llama)
    assert gptqkit.verify(source, tmp_path / "out").ok


@pytest.mark.parametrize("goal", [{"to": "dense"}, {"to": "marlin"}, {"to": "turbomind"}, {"engine": "vllm"}])
def test_every_conversion_writes_what_it_would_for_the_sound_model(goal, llama, tmp_path):
    source = renamed(llama, tmp_path / "source", "^", "module.")
    report = gptqkit.convert(source, tmp_path / "out", **goal)
    assert report.ok, report.findings
    assert gptqkit.validate(tmp_path / "out").ok
    assert gptqkit.verify(llama, tmp_path / "out").ok
    assert gptqkit.verify(source, tmp_path / "out").ok


def test_a_wrong_prefix_and_gptqmodels_names_are_both_undone(tmp_path):
    make_checkpoint(tmp_path / "sound", MIXTRAL)
    source = renamed(tmp_path / "sound", tmp_path / "moe", "block_sparse_moe", "mlp")
    damage.rename((".w1.", ".gate_proj."), (".w2.", ".down_proj."), (".w3.", ".up_proj."))(source)
    source = renamed(source, tmp_path / "source", "^", "module.")
    assert gptqkit.convert(source, tmp_path / "out", engine="vllm").ok
    assert load(tmp_path / "out").keys() == load(tmp_path / "sound").keys()


def test_two_copies_have_no_one_reading(llama, tmp_path):
    source = renamed(llama, tmp_path / "source", r"^model\.", "student.")
    with edit_tensors(source) as tensors:
        tensors |= {name.replace("student.", "teacher."): values for name, values in tensors.items()}
    assert moves_of(source) == []
    assert not gptqkit.convert(source, tmp_path / "out", to="gptq").ok


def test_a_piece_of_another_shape_stays(llama, tmp_path):
    source = renamed(llama, tmp_path / "source", "^", "module.")
    with edit_tensors(source) as tensors:
        tensors["module.model.norm.weight"] = np.ones(LLAMA["hidden_size"] + 1, np.float16)
    assert moves_of(source) == []


def test_names_that_would_collide_stay(llama, tmp_path):
    source = renamed(llama, tmp_path / "source", "^", "module.")
    with edit_tensors(source) as tensors:
        tensors["model.norm.weight"] = tensors["module.model.norm.weight"] * 2
    assert moves_of(source) == []


def test_one_missing_tensor_is_not_taken_from_elsewhere(llama, tmp_path):
    source = renamed(llama, tmp_path / "source", r"^model\.norm", "mtp.norm")
    assert standard_names(audit_of(source).model) == {}
    assert "missing-tensor" in rules(gptqkit.validate(source), "error")


@pytest.mark.parametrize("rule_prefix", ["", r"module\."], ids=["standard", "as stored"])
def test_rules_are_read_under_the_names_that_they_were_written_for(rule_prefix, llama, tmp_path):
    sound = copy_of(llama, tmp_path / "sound")
    damage.unpacked(DOWN)(sound)
    source = renamed(sound, tmp_path / "source", "^", "module.")
    set_label(source, dynamic={f"-:{rule_prefix}{re.escape(DOWN)}$": {}})
    assert rules(gptqkit.validate(source), "error") == {"prefix-wrong"}
    assert gptqkit.convert(source, tmp_path / "out", to="gptq").ok
    assert gptqkit.validate(tmp_path / "out").ok


@pytest.mark.parametrize(
    ("family", "pattern", "replacement"),
    [
        ("gptqmodel-qwen3_5-mtp", r"language_model\.", "language_model." * 3),
        ("gptqmodel-qwen3_5-mtp", r"^model\.visual", "model.language_model.visual"),
        ("gptqmodel-qwen3_5-mtp", r"^model\.visual", "vision_encoder"),
        ("gptqmodel-qwen3_5-mtp", r"^mtp", "model.mtp"),
        ("gptqmodel-qwen3_5-mtp", r"^(model\.(language_model\.)?)?", "model.language_model.language_model."),
        ("gptqmodel-gemma3", "^", "base_model.model."),
        ("gptqmodel-gemma3", r"vision_tower\.", "vision_tower." * 2),
        ("gptqmodel-mistral3", r"^model\.multi_modal", "model.language_model.multi_modal"),
        ("gptqmodel-llama4", r"^language_model\.", "language_model." * 2),
        ("rounded-glm4_moe-mtp", "^", "_orig_mod."),
    ],
)
def test_a_real_model_gets_its_names_back(family, pattern, replacement, shared, tmp_path):
    sound = shared / "families" / family
    source = renamed(sound, tmp_path / "source", pattern, replacement)
    assert moves_of(sound) == []
    report = gptqkit.validate(source, engine="vllm")
    assert "prefix-wrong" in rules(report, "error")
    assert [verdict.status for verdict in report.checkpoints[0].verdicts] == ["refused"]

    report = gptqkit.convert(source, tmp_path / "out", to="gptq")
    assert report.ok, report.findings
    assert load(tmp_path / "out").keys() == load(sound).keys()
    assert gptqkit.verify(source, tmp_path / "out").ok
    assert gptqkit.verify(sound, tmp_path / "out").ok
