"""Which quantization keys are unknown, at every depth and in every copy."""

import pytest
from support import edit_json, make_checkpoint, rules, set_config, set_label

import gptqkit
from gptqkit.formats.config_files import read_config
from gptqkit.formats.quantization_unknown import find_unknown_keys
from gptqkit.formats.sources.folder import open_folder


def names(settings):
    return [key.name for key in find_unknown_keys([("config.json", settings)])]


@pytest.mark.parametrize(
    "settings",
    [
        {"rotation": None, "adapter": {}, "transform_config": {}, "awq_gemm_checkpoint": False, "never_seen": None},
        {"W_Bit": 4, "damp_percent": 0.1, "dataset": ["some text"], "meta": {"next_release": 1, "rotation": None}},
        {"act_bits": 16, "act_dynamic": True, "act_data_type": "float", "static_kv_granularity": "tensor"},
        {"data_type": "int", "extra_config": {"lm_head": {"bits": 16, "data_type": "float", "act_bits": 32}}},
        {"dynamic": {"+:.*": {"bits": 8, "mse": 2.4}, "-:.*gate": {}, ".*up": False}},
        {"pack_method": "reorder", "export": {"kv_cache_group": [], "min_kv_scale": 0.0, "pack_method": "reorder"}},
        {"sparsity_config": {"format": "dense", "sparsity_structure": "2:4"}},
    ],
)
def test_harmless_keys_are_not_listed(settings):
    assert names(settings) == []


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"rotation": "random"}, ["rotation"]),
        ({"never_seen": False}, ["never_seen"]),
        ({"activation": {"mode": "w4a_nvfp4"}}, ["activation"]),
        ({"act_bits": 8, "act_sym": False}, ["act_bits", "act_sym"]),
        ({"data_type": "mx_fp", "bits": 4}, ["data_type"]),
        ({"quant_method": "gptq", "pack_method": "order"}, ["pack_method"]),
        ({"meta": {"rotation": "hadamard"}}, ["meta.rotation"]),
        ({"export": {"kv_cache_group": ["*k_proj"]}}, ["export.kv_cache_group"]),
        ({"extra_config": {"up": {"act_bits": 4}}}, ["extra_config.up.act_bits"]),
        ({"adapter": {"rank": 8}, "dynamic": {"up": {"adapter": {}}}}, ["adapter", "dynamic.up.adapter"]),
        ({"config_groups": {"a": {"weights": {"dynamic": True}}, "b": {}}}, ["config_groups.a.weights.dynamic"]),
        ({"config_groups": {"a": {"new": 1}, "b": {"new": 1}}}, ["config_groups.*.new"]),
    ],
)
def test_any_other_key_is_listed_by_its_path(settings, expected):
    assert names(settings) == expected


def test_a_copy_that_another_outranks_is_searched_too(tmp_path):
    folder = make_checkpoint(tmp_path / "model")
    set_config(folder, text_config={"quantization_config": {"rotation": "hadamard"}})
    (folder / "quant_config.json").write_text('{"adapter": {"rank": 8}}')
    found = read_config(open_folder(folder)).quantization.unknown_keys
    assert {key.name: key.file for key in found} == {"rotation": "config.json", "adapter": "quant_config.json"}


def test_two_values_for_one_key_stop_even_a_repair(tmp_path):
    folder = make_checkpoint(tmp_path / "model")
    (folder / "quantize_config.json").write_text("{}")
    set_label(folder, rotation="hadamard")
    with edit_json(folder / "quantize_config.json") as settings:
        settings["rotation"] = "random"
    assert rules(gptqkit.convert(folder, tmp_path / "out", to="gptq"), "error") == {"config-conflict"}


def test_of_the_real_checkpoints_only_the_rotated_one_has_any(shared):
    configs = [
        path for kind in ("checkpoints", "families", "published") for path in shared.glob(f"{kind}/**/*config.json")
    ]
    found = {}
    for folder in {path.parent for path in configs}:
        if keys := read_config(open_folder(folder)).quantization.unknown_keys:
            found[folder.name] = [key.name for key in keys]
    assert found == {"gptqmodel-llama-hadamard": ["rotation"]}
