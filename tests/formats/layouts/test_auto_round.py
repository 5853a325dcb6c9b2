"""AutoRound's own labels. What each means is taken from its exporters, 0.2 to 0.16, and from vLLM's loader."""

import json

import pytest
from support import DOWN, edit_json, edit_tensors, faults_of, make_checkpoint, quantize, read_json

import gptqkit

V1_LABELS = [
    {"quant_method": "auto-round"},
    {"quant_method": "auto-round", "backend": "marlin"},
    {"quant_method": "auto-round", "packing_format": "auto_round:gptq"},
    {"quant_method": "auto-round", "packing_format": "auto_round:gptq_marlin"},
    {"quant_method": "intel/auto-round", "backend": "gptq:exllamav2"},
    {"quant_method": "intel/auto-round", "backend": "auto_round:gptq:exllamav2"},
    {"quant_method": "intel/auto-round", "backend": "auto_gptq:cuda"},
]
V2_LABELS = [
    {"quant_method": "auto-round", "packing_format": "auto_round"},
    {"quant_method": "auto-round", "packing_format": "auto_round:gptqmodel", "autoround_version": "0.7.1"},
    {"quant_method": "intel/auto-round", "backend": "auto_round:exllamav2"},
    {"quant_method": "intel/auto-round", "backend": "autoround:tritonv2"},
]
KEYS_FOR_DOWN = [
    DOWN,
    "0.mlp.down_proj",
    "model.language_model.layers.0.mlp.down_proj",
    r".*layers\.0\.mlp\.down_proj.*",
    r"0\.mlp\.(down|none)",
]
UNSURE = {"packing_format": "auto_round:gptqmodel", "autoround_version": "0.5.1"}


def relabelled(folder, **label):
    (folder / "quantize_config.json").unlink(missing_ok=True)
    with edit_json(folder / "config.json") as config:
        kept = {key: config["quantization_config"][key] for key in ("bits", "group_size", "sym")}
        config["quantization_config"] = {"quant_method": "auto-round"} | kept | label
    return folder


def with_dense(folder, beginning):
    """The checkpoint, with the modules whose names begin so stored dense."""
    assert gptqkit.convert(folder, folder.with_name("dense"), to="dense").ok
    with edit_tensors(folder.with_name("dense")) as dense, edit_tensors(folder) as tensors:
        for name in [name for name in tensors if name.startswith(beginning)]:
            del tensors[name]
        tensors.update({name: values.copy() for name, values in dense.items() if name.startswith(beginning)})
    return folder


@pytest.mark.parametrize("label", V1_LABELS + V2_LABELS, ids=str)
def test_asymmetric_zero_points_are_read_as_the_exporter_wrote_them(tmp_path, label):
    source = relabelled(make_checkpoint(tmp_path / "source", sym=False, v2=label in V2_LABELS), **label)
    assert gptqkit.validate(source).ok
    assert gptqkit.verify(make_checkpoint(tmp_path / "plain", sym=False), source).ok


@pytest.mark.parametrize("v2", [False, True])
def test_only_symmetric_tensors_settle_a_label_with_two_meanings(tmp_path, v2):
    symmetric = relabelled(make_checkpoint(tmp_path / "symmetric", v2=v2), **UNSURE)
    assert gptqkit.verify(make_checkpoint(tmp_path / "plain"), symmetric).ok
    asymmetric = relabelled(make_checkpoint(tmp_path / "asymmetric", sym=False, v2=v2), **UNSURE)
    assert ("zero-convention", "either format") in {(fault.rule.name, fault.cause) for fault in faults_of(asymmetric)}
    assert gptqkit.validate(asymmetric, zero_format="v2" if v2 else "v1").ok


def test_the_two_names_in_the_earliest_gptq_export_are_no_conflict(tmp_path):
    source = make_checkpoint(tmp_path / "source")
    settings = read_json(source / "config.json")["quantization_config"] | {"quant_method": "intel/auto-round"}
    (source / "quantize_config.json").write_text(json.dumps(settings))
    assert gptqkit.validate(source).ok


@pytest.mark.parametrize("key", KEYS_FOR_DOWN)
def test_extra_config_names_a_module_in_any_of_its_ways(tmp_path, key):
    source = with_dense(make_checkpoint(tmp_path / "source"), DOWN)
    assert not gptqkit.validate(relabelled(source)).ok
    assert not gptqkit.validate(relabelled(source, extra_config={key: {"bits": 16}})).findings


def test_a_name_outranks_a_pattern(tmp_path):
    source = with_dense(make_checkpoint(tmp_path / "source"), DOWN)
    assert gptqkit.validate(relabelled(source, extra_config={".*down.*": {"bits": 4}, DOWN: {"bits": 16}})).ok
    assert not gptqkit.validate(relabelled(source, extra_config={".*down.*": {"bits": 8}, DOWN: {"bits": 16}})).ok


def test_the_head_is_declared_in_extra_config(tmp_path):
    source = relabelled(make_checkpoint(tmp_path / "source"), extra_config={"lm_head": {"bits": 8}})
    assert ("lm-head-tie", "declared but not packed") in {(fault.rule.name, fault.cause) for fault in faults_of(source)}
    with edit_tensors(source) as tensors:
        packed = quantize(tensors.pop("lm_head.weight").astype("f4").T, bits=8)
        tensors.update({f"lm_head.{suffix}": values for suffix, values in packed.items()})
    assert gptqkit.validate(source).ok
    assert gptqkit.convert(source, tmp_path / "out", to="gptq").ok
    assert read_json(tmp_path / "out/config.json")["quantization_config"]["lm_head"] is True


@pytest.mark.parametrize(
    "blocks", [{"block_name_to_quantize": "model.layers.0"}, {"to_quant_block_names": [["model.layers.0"]]}]
)
def test_what_lies_outside_the_blocks_is_dense(tmp_path, blocks):
    all_packed = relabelled(make_checkpoint(tmp_path / "packed"), **blocks)
    assert ("module-list-mismatch", "not in the module list") in {
        (fault.rule.name, fault.cause) for fault in faults_of(all_packed)
    }
    source = with_dense(make_checkpoint(tmp_path / "source"), "model.layers.1.")
    assert not gptqkit.validate(relabelled(source, **blocks)).findings


def test_blocks_under_the_names_in_memory_are_no_fault(tmp_path):
    source = relabelled(make_checkpoint(tmp_path / "source"), block_name_to_quantize="model.language_model.layers")
    assert gptqkit.validate(source).ok
