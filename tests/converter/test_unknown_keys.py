"""An unknown quantization key is carried over, or it stops the command."""

import re

import pytest
from support import DOWN, LLAMA, copy_of, edit_json, kinds, make_checkpoint, read_json, rules, set_label

import gptqkit

LOST = "quantization-key-lost"
UNKNOWN = "quantization-key-unknown"


def checkpoint(path, keys, **options):
    folder = make_checkpoint(path, **options)
    set_label(folder, **keys)
    return folder


def settings_of(folder):
    return read_json(folder / "config.json")["quantization_config"]


@pytest.fixture
def rotated(tmp_path):
    return checkpoint(tmp_path / "rotated", {"rotation": "hadamard"})


def test_validate_warns(rotated):
    report = gptqkit.validate(rotated)
    assert report.ok
    assert rules(report, "warning") == {UNKNOWN}


@pytest.mark.parametrize("engine", ["vllm@0.35", "vllm+gptqkit", "sglang", "lmdeploy", "exllamav2", "transformers"])
def test_no_engine_serves_a_rotation(rotated, engine):
    report = gptqkit.validate(rotated, engine=engine)
    assert rules(report, "error") == {LOST}
    assert report.checkpoints[0].verdicts[0].status == "silently wrong"


def test_the_plugin_is_said_to_refuse_what_it_claims(tmp_path):
    source = checkpoint(tmp_path / "source", {"rotation": "hadamard"}, act_order=True)
    assert gptqkit.validate(source, engine="vllm+gptqkit@0.35").checkpoints[0].verdicts[0].status == "refused"


@pytest.mark.parametrize("layout", ["gptq", "gptq-v2"])
def test_the_same_method_keeps_the_key_in_both_copies(rotated, tmp_path, layout):
    out = tmp_path / "out"
    assert gptqkit.convert(rotated, out, to=layout).proof.verdict == "equal"
    assert settings_of(out)["rotation"] == read_json(out / "quantize_config.json")["rotation"] == "hadamard"
    assert read_json(out / "gptqkit.json")["dropped_keys"] == {}
    assert gptqkit.verify(rotated, out).proof.verdict == "equal"


@pytest.mark.parametrize(
    "goal",
    [
        *({"to": layout} for layout in ("dense", "awq", "marlin", "exllama", "compressed-tensors", "turbomind")),
        {"engine": "vllm@0.35"},
        {"engine": "transformers"},
    ],
    ids=str,
)
def test_any_other_conversion_stops_until_one_rule_is_ignored(rotated, tmp_path, goal):
    out = tmp_path / "out"
    assert rules(gptqkit.convert(rotated, out, **goal), "error") == {LOST}
    assert not out.exists()

    report = gptqkit.convert(rotated, out, ignore=[LOST], **goal)
    assert report.ok
    assert report.proof.verdict == "tensors equal"
    assert report.proof.unsettled == ("rotation",)
    assert "rotation" not in (out / "config.json").read_text()
    receipt = read_json(out / "gptqkit.json")
    assert receipt["ignore"] == [LOST]
    assert receipt["dropped_keys"] == {"rotation": "hadamard"}
    assert not gptqkit.verify(rotated, out).ok


def test_auto_rounds_own_method_is_not_kept_by_gptq(tmp_path):
    keys = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "rotation_config": {"size": 32}}
    source = checkpoint(tmp_path / "source", keys)
    assert gptqkit.validate(source, engine="transformers").ok
    assert rules(gptqkit.convert(source, tmp_path / "out", to="gptq"), "error") == {LOST}


def test_groups_are_split_where_padding_would_break_the_key(tmp_path):
    config = LLAMA | {"intermediate_size": 128 * 63}
    plain = make_checkpoint(tmp_path / "plain", config)
    assert "pad" in kinds(gptqkit.convert(plain, tmp_path / "out", to="gptq", tp=4, dry_run=True))
    set_label(plain, rotation="hadamard")
    report = gptqkit.convert(plain, tmp_path / "out", to="gptq", tp=4)
    assert report.ok
    assert kinds(report) == {"split-groups"}


def test_a_rescale_under_a_key_stops(rotated, tmp_path):
    probe = tmp_path / "probe.json"
    probe.write_text(f'{{"rescale": [{{"module": "{DOWN}", "group": 0, "exponent": 1}}]}}')
    assert rules(gptqkit.convert(rotated, tmp_path / "out", to="gptq", rescale_from=probe), "error") == {LOST}


def test_a_dynamic_rules_key_reaches_the_same_modules(tmp_path):
    dynamic = {r"+:.*\.0\.mlp": {"mse": 2.0}, r"+:.*(down|o)_proj": {"new": 3}}
    source = checkpoint(tmp_path / "source", {"dynamic": dynamic})
    out = tmp_path / "out"
    assert gptqkit.convert(source, out, to="gptq").proof.verdict == "equal"
    patterns = [key.removeprefix("+:") for key, rule in settings_of(out)["dynamic"].items() if rule["new"] == 3]
    assert any(re.match(pattern, "model.layers.0.self_attn.o_proj") for pattern in patterns)
    assert not any(re.match(pattern, "model.layers.0.mlp.down_proj") for pattern in patterns)

    other = copy_of(source, tmp_path / "other")
    set_label(other, dynamic=dict(reversed(dynamic.items())))
    assert rules(gptqkit.verify(source, other), "error") == {LOST}


def test_a_config_groups_key_is_carried_over(tmp_path):
    source = tmp_path / "source"
    gptqkit.convert(make_checkpoint(tmp_path / "plain"), source, to="compressed-tensors")
    (source / "gptqkit.json").unlink()
    with edit_json(source / "config.json") as config:
        config["quantization_config"]["config_groups"]["group_0"]["weights"]["new"] = 3
    assert gptqkit.convert(source, tmp_path / "out", to="compressed-tensors").proof.verdict == "equal"
    assert settings_of(tmp_path / "out")["config_groups"]["group_0"]["weights"]["new"] == 3


@pytest.mark.parametrize(
    ("keys", "equal"),
    [({"rotation": None}, False), ({"rotation": "random"}, False), ({"adapter": None, "dataset": "c4"}, True)],
)
def test_verify_compares_keys_in_both_directions(rotated, tmp_path, keys, equal):
    other = copy_of(rotated, tmp_path / "other")
    set_label(other, **keys)
    assert gptqkit.verify(rotated, other).ok is equal
    assert gptqkit.verify(other, rotated).ok is equal


def test_verify_takes_no_fold_for_equal_under_a_rotation(tmp_path):
    source = make_checkpoint(tmp_path / "source", act_order=True)
    folded = tmp_path / "folded"
    assert "fold" in kinds(gptqkit.convert(source, folded, engine="vllm@0.35", act_order="dense"))
    (folded / "gptqkit.json").unlink()
    for folder in (source, folded):
        set_label(folder, rotation="hadamard")
    assert rules(gptqkit.verify(source, folded), "error") == {LOST}
