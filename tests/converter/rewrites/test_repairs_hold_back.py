"""Fold, pad and rescale leave alone whatever they cannot account for, and the proof accepts no more than they do."""

import damage
import numpy as np
import pytest
from repairing import MULTIPLE, is_in_order, repair, width_of
from support import DOWN, LLAMA, copy_of, edit_tensors, kinds, load, make_checkpoint, quantize, read_json, set_config

import gptqkit

WIDTH = 192
NARROW = LLAMA | {"hidden_size": 128, "intermediate_size": WIDTH}
OWN_CODE = {"AutoModelForCausalLM": "modeling_custom.LlamaForCausalLM"}
OTHER_CODE = {"AutoModelForCausalLM": "maker/model--modeling_custom.RotatedForCausalLM"}
NORM = np.linspace(0.5, 2, WIDTH).astype(np.float16)
SECOND_DOWN = DOWN.replace("layers.0", "layers.1")
QWEN2_MOE = NARROW | {"model_type": "qwen2_moe", "architectures": ["Qwen2MoeForCausalLM"], "num_hidden_layers": 1}
QWEN2_MOE |= {"num_experts": 2, "moe_intermediate_size": 96, "shared_expert_intermediate_size": 160}


def packed_between(tensors):
    weight = np.random.default_rng(0).standard_normal((WIDTH, WIDTH))
    for part, values in quantize(weight, group_size=32).items():
        tensors[f"model.layers.0.mlp.mid_proj.{part}"] = values


UNKNOWN = {
    "norm inside the MLP": damage.add("model.layers.0.mlp.ffn_layernorm.weight", NORM),
    "norm beside the MLP": damage.add("model.layers.0.ffn_sub_norm.weight", NORM),
    "packed module inside the MLP": damage.tensors(packed_between),
}


def make_source(tmp_path, config):
    return make_checkpoint(tmp_path / "source", config, group_size=32, act_order=True)


@pytest.mark.parametrize("name", UNKNOWN)
def test_something_unknown_fixes_its_own_mlp_and_the_width_of_all(name, tmp_path, monkeypatch):
    source = make_source(tmp_path, NARROW | {"auto_map": OWN_CODE})
    UNKNOWN[name](source)
    report = repair(monkeypatch, source, tmp_path / "out")
    assert report.ok, report.findings
    after = load(tmp_path / "out")
    assert not is_in_order(after, DOWN)
    assert is_in_order(after, SECOND_DOWN)
    assert width_of(after, SECOND_DOWN) == WIDTH
    assert not repair(monkeypatch, source, tmp_path / "rescaled", [DOWN]).ok


@pytest.mark.parametrize("name", UNKNOWN)
def test_a_repair_that_passed_over_something_unknown_is_not_proved(name, tmp_path, monkeypatch):
    source = make_source(tmp_path, NARROW | {"auto_map": OWN_CODE})
    monkeypatch.setattr("repairing.MULTIPLE", WIDTH)  # so that it only folds
    assert kinds(repair(monkeypatch, source, tmp_path / "out")) >= {"fold"}
    UNKNOWN[name](source)
    UNKNOWN[name](tmp_path / "out")
    assert gptqkit.verify(source, tmp_path / "out").proof.verdict == "different"


def test_an_unknown_tensor_of_another_size_stops_nothing(tmp_path, monkeypatch):
    source = make_source(tmp_path, NARROW | {"auto_map": OWN_CODE})
    damage.add("model.layers.0.extra_norm.weight", NORM[:128])(source)
    assert kinds(repair(monkeypatch, source, tmp_path / "out", [DOWN])) >= {"fold", "pad", "rescale"}


def test_remote_code_of_another_class_is_not_taken_for_the_family(tmp_path, monkeypatch):
    report = repair(monkeypatch, make_source(tmp_path, NARROW | {"auto_map": OTHER_CODE}), tmp_path / "out")
    assert report.ok
    assert not kinds(report) & {"fold", "pad"}


def test_a_width_that_sizes_an_unknown_stack_stays(tmp_path, monkeypatch):
    source = make_source(tmp_path, NARROW)
    damage.add("medusa.0.mlp.gate_up_proj.weight", np.full((2 * WIDTH, 128), 0.01, np.float16))(source)
    assert kinds(repair(monkeypatch, source, tmp_path / "out")) & {"fold", "pad"} == {"fold"}


def test_stacked_experts_keep_their_width_while_another_key_grows(tmp_path, monkeypatch):
    source = make_source(tmp_path, QWEN2_MOE)
    with edit_tensors(source) as tensors:
        for name in [name for name in tensors if ".experts." in name]:
            del tensors[name]
        tensors["model.layers.0.mlp.experts.gate_up_proj"] = np.full((2, 192, 128), 0.01, np.float16)
        tensors["model.layers.0.mlp.experts.down_proj"] = np.full((2, 128, 96), 0.01, np.float16)
    report = repair(monkeypatch, source, tmp_path / "out")
    assert report.ok, report.findings
    config = read_json(tmp_path / "out" / "config.json")
    assert (config["moe_intermediate_size"], config["shared_expert_intermediate_size"]) == (96, MULTIPLE)


def test_a_width_left_to_its_default_is_stated_once_padded(tmp_path, monkeypatch):
    config = {key: value for key, value in QWEN2_MOE.items() if key != "moe_intermediate_size"}
    source = make_source(tmp_path, config)
    report = repair(monkeypatch, source, tmp_path / "out")
    assert report.ok, report.findings
    assert read_json(tmp_path / "out" / "config.json")["moe_intermediate_size"] == 7 * MULTIPLE  # from 1,408
    assert gptqkit.verify(tmp_path / "out", source).proof.verdict == "equal"


def test_padded_tensors_under_the_old_width_are_not_proved(tmp_path, monkeypatch):
    source = make_source(tmp_path, NARROW)
    assert "pad" in kinds(repair(monkeypatch, source, tmp_path / "out"))
    stale = copy_of(tmp_path / "out", tmp_path / "stale")
    set_config(stale, intermediate_size=WIDTH)
    assert not gptqkit.verify(source, stale).ok
