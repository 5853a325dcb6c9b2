"""`convert --for` puts its plan to the engine first. The engine is a fake."""

import re

import pytest
from fake_engine import FakeEngine
from support import make_checkpoint, read_json

import gptqkit
from gptqkit.cli import run


@pytest.fixture
def model(tmp_path):
    return make_checkpoint(tmp_path / "model")


def test_the_written_output_is_not_asked_about_again(tmp_path):
    source = make_checkpoint(tmp_path / "model", act_order=True)
    fake = FakeEngine(tmp_path)
    options = {"engine": "vllm", "engine_python": fake.python, "max_shard_size": "100KB", "dtype": "float16"}
    planned = gptqkit.convert(source, tmp_path / "out", dry_run=True, act_order="dense", **options)
    for_the_plan = len(fake.questions)
    written = gptqkit.convert(source, tmp_path / "out", act_order="dense", **options)
    assert (planned.verdict.evidence, written.verdict.evidence, written.written) == ("engine", "engine", True)
    assert len(fake.questions) == 2 * for_the_plan
    assert len(fake.starts) == 2


def test_a_refusal_leads_to_the_next_plan(model, tmp_path):
    fake = FakeEngine(tmp_path, "{'refusal': 'no'} if method == 'gptq' else LOADED")
    report = gptqkit.convert(model, tmp_path / "out", engine="vllm", engine_python=fake.python)
    assert (report.written, report.already_served, report.verdict.evidence) == (True, False, "engine")
    assert read_json(tmp_path / "out" / "config.json")["quantization_config"]["quant_method"] != "gptq"


def test_nothing_is_written_if_the_engine_refuses_every_plan(model, tmp_path):
    fake = FakeEngine(tmp_path, "{'refusal': 'the-culprit'}")
    report = gptqkit.convert(model, tmp_path / "out", engine="vllm", engine_python=fake.python)
    assert not report.ok
    assert not (tmp_path / "out").exists()
    assert any("the-culprit" in finding.message for finding in report.findings)


def test_a_broken_dry_load_is_one_warning(model, tmp_path):
    fake = FakeEngine(tmp_path, start="sys.exit(1)")
    report = gptqkit.convert(model, tmp_path / "out", engine="vllm", engine_python=fake.python)
    assert report.written
    assert [finding.rule for finding in report.findings] == ["dry-load-failed"]


@pytest.mark.parametrize("format_name", ["text", "markdown"])
def test_an_unknown_verdict_is_written_with_one_warning_and_never_called_served(model, tmp_path, capsys, format_name):
    assert run(["convert", str(model), str(tmp_path / "out"), "--for", "vllm@99", "--format", format_name]) == 0
    printed = capsys.readouterr().out
    assert (tmp_path / "out" / "config.json").exists()
    assert printed.count("engine-version-unknown") == 1
    assert not re.search(r"\bserve[ds]\b", printed, re.IGNORECASE)
