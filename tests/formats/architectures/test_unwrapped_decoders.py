"""Decoders as people save them outside their wrappers."""

import numpy as np
import pytest
from family_cases.tiny import every_case
from support import copy_of, edit_tensors, rules
from tiny_models import dense_folder

import gptqkit

CASES = {case.config["model_type"]: case for case in reversed(list(every_case()))}


@pytest.mark.parametrize(
    ("model_type", "renaming", "errors"),
    [
        ("llama4_text", ("", "language_model."), set()),
        ("gemma4_text", ("model.", "model.language_model."), {"prefix-wrong"}),
    ],
)
def test_a_decoder_may_keep_its_wrappers_names_if_transformers_strips_them(model_type, renaming, errors, tmp_path):
    folder = copy_of(dense_folder(CASES[model_type]), tmp_path / "model")
    with edit_tensors(folder) as tensors:
        for name in list(tensors):
            tensors[name.replace(*renaming, 1)] = tensors.pop(name)
    assert rules(gptqkit.validate(folder), "error") == errors


@pytest.mark.parametrize(("leaf", "is_sound"), [("input_max", True), ("input_gain", False)])
def test_only_a_clipping_bound_may_be_infinite(leaf, is_sound, tmp_path):
    folder = copy_of(dense_folder(CASES["gemma4_text"]), tmp_path / "model")
    with edit_tensors(folder) as tensors:
        tensors[f"model.vision_tower.proj.{leaf}"] = np.full(1, np.inf, np.float16)
    assert ("non-finite-weight" not in rules(gptqkit.validate(folder))) == is_sound
