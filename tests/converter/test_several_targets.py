"""`convert` for several engines, cards and TP sizes writes one output, and `validate` finds it served on all."""

import json
import shlex
from pathlib import Path

import pytest
from command_line import run_line
from support import LLAMA, kinds, make_checkpoint, read_json

import gptqkit

VLLM = "vllm@0.35"
ONE_LAYER = LLAMA | {"num_hidden_layers": 1}
# Six heads divide among two ranks and among three, and neither size is a multiple of the other.
SIX_HEADS = ONE_LAYER | {
    "hidden_size": 768,
    "num_attention_heads": 6,
    "num_key_value_heads": 6,
    "intermediate_size": 640,
}

# The source's settings, and targets of which at least one does not serve it.
CASES = {
    "TP sizes": ({"config": ONE_LAYER | {"intermediate_size": 384}}, {"engine": VLLM, "tp": [1, 2, 4]}),
    "coprime TP sizes": ({"config": SIX_HEADS}, {"engine": VLLM, "tp": [2, 3]}),
    "cards": ({"config": ONE_LAYER, "sym": False}, {"engine": VLLM, "gpu": ["t4", "h100", "mi300x"]}),
    "releases": ({"config": ONE_LAYER, "bits": 3}, {"engine": ["vllm@0.10", VLLM]}),
    "engines": ({"config": ONE_LAYER, "v2": True}, {"engine": [VLLM, "sglang", "lmdeploy"], "tp": [1, 2]}),
}


def statuses(verdicts):
    return [(verdict.engine, verdict.version, verdict.gpu, verdict.tp, verdict.status) for verdict in verdicts]


def validated(folder, **targets):
    return gptqkit.validate(folder, **targets).checkpoints[0].verdicts


def all_serve(verdicts):
    return {verdict.status for verdict in verdicts} == {"served"}


@pytest.mark.parametrize(("settings", "targets"), CASES.values(), ids=CASES)
def test_one_output_serves_on_all(tmp_path, settings, targets):
    source = make_checkpoint(tmp_path / "source", **settings)
    assert not all_serve(validated(source, **targets))
    report = gptqkit.convert(source, tmp_path / "out", **targets)
    assert report.ok, report.findings
    verdicts = validated(tmp_path / "out", **targets)
    assert all_serve(verdicts)
    assert statuses(report.verdicts) == statuses(verdicts)
    assert gptqkit.verify(source, tmp_path / "out").ok


def test_act_order_goes_if_one_engine_minds_it(tmp_path):
    source = make_checkpoint(tmp_path / "source", ONE_LAYER, act_order=True)
    targets = {"engine": ["vllm@0.29", VLLM]}
    undecided = gptqkit.convert(source, tmp_path / "out", **targets)
    assert (undecided.ok, "dense" in {choice.act_order for choice in undecided.choices}) == (False, True)
    assert gptqkit.convert(source, tmp_path / "out", act_order="dense", **targets).ok
    assert all_serve(validated(tmp_path / "out", **targets))


def test_source_that_all_serve_stays_as_it_is(tmp_path):
    source = make_checkpoint(tmp_path / "source", ONE_LAYER)
    report = gptqkit.convert(source, tmp_path / "out", engine=VLLM, gpu=["a100", "h100"], tp=[1, 2])
    assert (report.already_served, kinds(report), len(report.verdicts)) == (True, set(), 4)


def test_one_target_that_nothing_cures_refuses_the_whole(tmp_path):
    source = make_checkpoint(tmp_path / "source", ONE_LAYER)
    report = gptqkit.convert(source, tmp_path / "out", engine=VLLM, tp=[1, 3])
    assert (report.ok, (tmp_path / "out").exists()) == (False, False)


@pytest.fixture
def project():
    """The current folder, with two targets and a source that the second does not serve."""
    Path("gptqkit.toml").write_text(f'targets = ["{VLLM}", {{ engine = "{VLLM}", gpu = "h100", tp = 4 }}]')
    make_checkpoint(Path("source"), ONE_LAYER)


@pytest.mark.usefixtures("project")
def test_projects_targets_are_the_default():
    assert run_line("validate source").exit_code == 1
    report = json.loads(run_line("convert source out --format json").stdout)
    assert [target["tp"] for target in read_json(Path("out/gptqkit.json"))["targets"]] == [1, 4]
    assert ["4" in shlex.split(command) for command in report["commands"]] == [False, True]
    assert run_line("validate out").exit_code == 0


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(("flags", "tp_sizes"), [(f"--for {VLLM} --tp 2", [2]), ("--to gptq", [])])
def test_flags_replace_the_projects_targets(flags, tp_sizes):
    report = json.loads(run_line(f"convert source out {flags} --dry-run --format json").stdout)
    assert (report["ok"], [verdict["tp"] for verdict in report["verdicts"]]) == (True, tp_sizes)


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("flags", ["--to gptq --tp 2 --tp 4", "--gpu t4 --gpu h100"])
def test_several_settings_need_an_engine(flags):
    assert run_line(f"convert source out {flags}").exit_code == 2
