"""How a dry load is started, and how its answer is weighed. The engine is a fake."""

import json
import os
from pathlib import Path

import pytest
from fake_engine import FakeEngine
from support import MIXTRAL, make_checkpoint, rules, set_label

import gptqkit
from gptqkit.cli import run
from gptqkit.validators.engines.vllm.dry_load import process


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("asked") / "model")


def ask(model, fake, engine="vllm", **options):
    report = gptqkit.validate(model, engine=engine, engine_python=fake.python, **options)
    return report, report.checkpoints[0].verdicts[0]


def test_a_clean_load_gives_the_engines_own_kernels_and_float_type(model, tmp_path):
    report, verdict = ask(model, FakeEngine(tmp_path))
    assert (verdict.status, verdict.evidence, verdict.version_from) == ("served", "engine", "installed")
    assert (verdict.kernels, verdict.float_type) == (("Machete", "New"), "float16")
    assert not report.findings


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        ({"refusal": "KeyError: the-culprit"}, "refused"),
        ({"unfilled": ["the-culprit"]}, "silently wrong"),
        ({"partly_read": ["the-culprit", "another"]}, "silently wrong"),
    ],
)
def test_what_the_engine_finds_fails_a_checkpoint_that_the_tables_pass(model, tmp_path, answer, status):
    report, verdict = ask(model, FakeEngine(tmp_path, repr(answer)))
    assert (report.ok, verdict.status, verdict.evidence, verdict.working_tp) == (False, status, "engine", ())
    assert "the-culprit" in verdict.reason


def test_other_tp_sizes_are_asked_about_when_the_tables_missed_a_refusal(model, tmp_path):
    fake = FakeEngine(tmp_path, "{'refusal': 'no'} if '2' in flags else LOADED")
    _, verdict = ask(model, fake, tp=2)
    assert 1 in verdict.working_tp
    assert 2 not in verdict.working_tp


def test_a_clean_load_overrules_a_refusal_of_the_tables(model, tmp_path):
    fake = FakeEngine(tmp_path)
    assert ask(model, fake, tp=3, dry_load=False)[1].status == "refused"
    assert not fake.starts
    report, verdict = ask(model, fake, tp=3)
    assert (report.ok, verdict.status) == (True, "served")
    assert 3 in verdict.working_tp


def test_a_foreseen_refusal_keeps_its_rule(model, tmp_path):
    report, verdict = ask(model, FakeEngine(tmp_path, "{'refusal': 'no'}"), tp=3)
    assert (verdict.evidence, rules(report, "error")) == ("engine", {"tp-misaligned"})


def test_a_silent_misread_stands_after_a_clean_load(tmp_path):
    model = make_checkpoint(tmp_path / "model")
    set_label(model, rotation="hadamard")
    report, verdict = ask(model, FakeEngine(tmp_path))
    assert (report.ok, verdict.status, verdict.evidence) == (False, "silently wrong", "engine")


def test_a_draft_that_fails_is_a_warning(model, tmp_path):
    report, verdict = ask(model, FakeEngine(tmp_path, "LOADED | {'draft_loads': False, 'draft_problem': 'no'}"))
    assert (report.ok, verdict.status, verdict.draft_loads) == (True, "served", False)
    assert rules(report) == {"draft-cannot-load"}


BROKEN = {
    "crash at the start": {"start": "os.abort()"},
    "crash on a model": {"answer": "sys.exit('dying')"},
    "garbage": {"start": "print('Segmentation \\xff', flush=True)"},
    "JSON of another kind": {"answer": "[1]"},
    "other internals": {"start": "print(json.dumps({'failure': 'ImportError'}), flush=True)"},
    "absent package": {"answer": "{'failure': 'ModuleNotFoundError: torchvision'}"},
    "silence": {"start": "time.sleep(600)"},
}


@pytest.mark.parametrize("way", BROKEN)
@pytest.mark.parametrize(("tp", "status"), [(1, "served"), (3, "refused")])
def test_a_broken_dry_load_leaves_the_verdict_to_the_tables(model, tmp_path, monkeypatch, way, tp, status):
    if way == "silence":
        monkeypatch.setattr(process, "START_SECONDS", 0.2)
    report, verdict = ask(model, FakeEngine(tmp_path, **BROKEN[way]), tp=tp)
    assert verdict.status == status
    assert verdict.evidence != "engine"
    assert rules(report, "warning") == {"dry-load-failed"}


def test_one_process_serves_a_whole_command_and_ends_with_it(model, tmp_path):
    fake = FakeEngine(tmp_path)
    ask([model, model], fake, gpu=["a100", "mi300x"])
    (start,) = fake.starts
    assert [question["gpu"] for question in fake.questions] == ["sm80", "gfx942"]
    assert not Path(start["cwd"]).exists()
    with pytest.raises(ProcessLookupError):
        os.kill(start["pid"], 0)


def test_the_engine_is_stock_and_offline_and_sees_no_code(tmp_path, monkeypatch):
    model = make_checkpoint(tmp_path / "model")
    (model / "modeling_llama.py").write_text("")
    monkeypatch.setenv("VLLM_DISABLED_KERNELS", "MarlinLinearKernel")
    fake = FakeEngine(tmp_path)
    ask(model, fake)
    environment = fake.starts[0]["environment"]
    assert "VLLM_DISABLED_KERNELS" not in environment
    assert [environment[name] for name in ("VLLM_PLUGINS", "CUDA_VISIBLE_DEVICES", "HF_HUB_OFFLINE")] == ["", "", "1"]
    assert {Path(name).suffix for name in fake.questions[0]["files"]} == {".json", ".safetensors"}


def test_the_plugin_leaves_only_some_checkpoints_to_stock_vllm(model, tmp_path):
    fake = FakeEngine(tmp_path)
    claimed = make_checkpoint(tmp_path / "claimed", act_order=True)
    assert ask(claimed, fake, "vllm+gptqkit")[1].evidence != "engine"
    assert not fake.starts
    assert ask(model, fake, "vllm+gptqkit")[1].evidence == "engine"


@pytest.mark.parametrize(("engine", "asked"), [("vllm@0.35", True), ("vllm@0.29", False), ("sglang", False)])
def test_only_the_installed_release_is_asked(model, tmp_path, engine, asked):
    _, verdict = ask(model, FakeEngine(tmp_path), engine)
    assert (verdict.evidence == "engine") == asked


def test_a_newer_release_is_settled_by_its_own_load(model, tmp_path):
    report, verdict = ask(model, FakeEngine(tmp_path, version="99.0.0"))
    assert (verdict.status, rules(report)) == ("served", {"engine-version-unknown"})


@pytest.mark.parametrize("version", [None, ""], ids=["no such file", "no vllm"])
def test_a_python_without_vllm_cannot_run(model, tmp_path, capsys, version):
    if version is not None:
        FakeEngine(tmp_path, version=version)
    assert run(["validate", str(model), "--for", "vllm", "--engine-python", str(tmp_path / "python")]) == 2
    assert str(tmp_path / "python") in capsys.readouterr().err


def test_settings_may_ask_for_expert_parallel_but_never_name_a_python(tmp_path):
    model = make_checkpoint(tmp_path / "model", MIXTRAL)
    fake = FakeEngine(tmp_path)
    settings = tmp_path / "gptqkit.toml"
    settings.write_text('targets = [{engine = "vllm", tp = 2, expert_parallel = true}]')
    assert ask(model, fake, None, settings=settings)[1].expert_parallel
    assert "--enable-expert-parallel" in fake.questions[0]["flags"]

    settings.write_text(f'targets = [{{engine = "vllm", engine_python = {json.dumps(str(fake.python))}}}]')
    with pytest.raises(gptqkit.CannotRunError):
        gptqkit.validate(model, settings=settings)
