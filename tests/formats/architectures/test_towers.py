"""Multimodal checkpoints pass whole, and fail with anything of a tower gone."""

import importlib.util

import pytest
from support import copy_of, edit_tensors, faults_of, load, quantize, read_json

from gptqkit.formats.architectures import roles
from gptqkit.formats.rule import Topic

PRODUCED = ["gemma3", "llama4", "mistral3", "qwen3_5-asym", "qwen3_5-mtp", "qwen3_vl", "qwen3_vl-actorder"]
PUBLISHED = [
    "gemma-3-27b-it-GPTQ-4b-128g",
    "Qwen2-VL-2B-Instruct-AWQ",
    "Qwen2-VL-7B-Instruct-int4-sym-inc",
    "Qwen3.5-35B-A3B-GPTQ-Int4",
]
TOWER_WORDS = ("visual", "vision", "projector")


def architecture_faults(folder):
    """The faults about the architecture, without the note that only headers were read."""
    faults = [fault for fault in faults_of(folder, headers_only=True) if fault.rule.topic is Topic.ARCHITECTURE]
    return [fault for fault in faults if "codes" not in fault.data.get("checks", ())]


def has_an_error(folder):
    return any(fault.rule.severity == "error" for fault in architecture_faults(folder))


def tower_tensors(tensors):
    return [name for name in sorted(tensors) if any(word in name for word in TOWER_WORDS)]


@pytest.mark.parametrize("name", PRODUCED)
def test_a_produced_model_is_whole(shared, name):
    assert architecture_faults(shared / "families" / f"gptqmodel-{name}") == []


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_is_whole(shared, tmp_path, name):
    spec = importlib.util.spec_from_file_location("skeleton", shared / "cases" / "skeleton.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    assert architecture_faults(module.skeleton(shared / "published" / name, tmp_path / name, layers=4)) == []


@pytest.mark.parametrize("name", ["gemma3", "llama4", "mistral3", "qwen3_5-asym", "qwen3_vl"])
def test_each_kind_of_tower_tensor_is_missed(shared, tmp_path, name):
    folder = copy_of(shared / "families" / f"gptqmodel-{name}", tmp_path / name)
    one_of_each_kind = {roles.wildcard(tensor): tensor for tensor in tower_tensors(load(folder))}
    assert one_of_each_kind
    for gone in one_of_each_kind.values():
        with edit_tensors(folder) as tensors:
            values = tensors.pop(gone)
        assert has_an_error(folder), gone
        with edit_tensors(folder) as tensors:
            tensors[gone] = values


@pytest.mark.parametrize("name", PRODUCED)
def test_a_block_of_a_tower_is_missed(shared, tmp_path, name):
    folder = copy_of(shared / "families" / f"gptqmodel-{name}", tmp_path / name)
    with edit_tensors(folder) as tensors:
        for tensor in tower_tensors(tensors):
            if "layers.0." in tensor or "blocks.0." in tensor:
                del tensors[tensor]
    assert has_an_error(folder)


def test_a_tower_may_be_packed(shared, tmp_path):
    folder = copy_of(shared / "families" / "gptqmodel-mistral3", tmp_path / "model")
    settings = read_json(folder / "config.json")["quantization_config"]
    with edit_tensors(folder) as tensors:
        for tensor in tower_tensors(tensors):
            if tensor.endswith("_proj.weight"):
                weight = tensors.pop(tensor).astype("float32").T
                for part, values in quantize(weight, settings["bits"], settings["group_size"]).items():
                    tensors[f"{tensor.removesuffix('.weight')}.{part}"] = values
    assert architecture_faults(folder) == []
