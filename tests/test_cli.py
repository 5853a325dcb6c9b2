"""The command line's contract: exit codes, JSON, and which stream says what."""

import hashlib
import json
import shlex
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from command_line import COMMAND_LINES, make_checkpoints, run_line
from support import ROOT, read_json, run_process

REPORT_SCHEMA = read_json(ROOT / "docs" / "schemas" / "report.schema.json")
RECEIPT_SCHEMA = read_json(ROOT / "docs" / "schemas" / "receipt.schema.json")


@pytest.fixture(autouse=True)
def checkpoints(away_from_user_settings):
    make_checkpoints()


def check_receipt(folder):
    """The receipt fits its schema, and has the checksum of every other file."""
    receipt = read_json(folder / "gptqkit.json")
    jsonschema.validate(receipt, RECEIPT_SCHEMA)
    listed = {name: entry["sha256"] for name, entry in receipt["files"].items()}
    files = [path for path in folder.iterdir() if path.name != "gptqkit.json"]
    assert listed == {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def raise_in_validate(monkeypatch, error):
    def fail(**_):
        raise error

    monkeypatch.setattr("gptqkit.converter.advised.validate", fail)


@pytest.mark.parametrize("case", COMMAND_LINES, ids=lambda case: case.line)
def test_exit_code_and_json(case):
    result = run_line(f"{case.line} --format json")
    assert result.exit_code == case.exit_code, result.stdout + result.stderr
    report = json.loads(result.stdout)
    jsonschema.validate(report, REPORT_SCHEMA)
    assert list(report)[:3] == ["schema_version", "ok", "findings"]
    assert report["ok"] == (case.exit_code == 0)
    if case.exit_code == 2:
        assert [finding["rule"] for finding in report["findings"]] == ["cannot-run"]
    if report.get("written"):
        check_receipt(Path("out"))


def test_schema_rejects_a_report_that_lacks_a_key():
    report = json.loads(run_line("validate broken --format json").stdout)
    del report["checkpoints"]
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(report, REPORT_SCHEMA)


@pytest.mark.parametrize(
    ("line", "traced"), [("validate sound", False), ("validate sound --debug", True), ("--debug validate sound", True)]
)
def test_traceback_only_with_debug(monkeypatch, line, traced):
    raise_in_validate(monkeypatch, ZeroDivisionError())
    result = run_line(line)
    assert result.exit_code == 2
    assert result.stdout == ""
    assert ("Traceback" in result.stderr) == traced


def test_interruption_still_prints_json(monkeypatch):
    raise_in_validate(monkeypatch, KeyboardInterrupt())
    result = run_line("validate sound --format=json")
    assert result.exit_code == 130
    assert not json.loads(result.stdout)["ok"]


def test_weights_file_as_the_source():
    assert run_line("convert sound/model.safetensors out --to exllama").exit_code == 0
    assert run_line("verify sound out").exit_code == 0


def test_printed_command_quotes_the_path():
    report = json.loads(run_line("convert sound 'a b; $(x)' --for vllm --format json").stdout)
    assert shlex.split(report["command"]) == ["vllm", "serve", "a b; $(x)"]


def test_output_flag_writes_the_file_and_prints_text():
    result = run_line("validate broken --format json --output report.json")
    assert result.exit_code == 1
    assert read_json(Path("report.json"))["ok"] is False
    assert "bad-scales" in result.stdout
    assert result.stdout == run_line("validate broken").stdout


def test_html_asks_for_the_figures_of_its_heat_maps():
    assert 'class="map"' in run_line("validate sound --format html").stdout


@pytest.mark.parametrize(("file", "heading"), [("gptqkit.toml", ""), ("pyproject.toml", "[tool.gptqkit]\n")])
def test_project_settings(file, heading):
    Path(file).write_text(heading + 'targets = ["lmdeploy", {engine = "vllm", tp = 2}]\nignore = ["bad-scales"]\n')
    result = run_line("validate broken shuffled --format json")
    broken, shuffled = json.loads(result.stdout)["checkpoints"]
    assert result.exit_code == 1
    assert broken["ok"]
    assert not shuffled["ok"]
    assert [(verdict["engine"], verdict["tp"]) for verdict in broken["verdicts"]] == [("lmdeploy", 1), ("vllm", 2)]

    Path(file).write_text(heading + "ignored = []\n")
    assert run_line("validate sound").exit_code == 2


def test_help_names_every_command():
    _, _, commands = run_process("--help").stdout.partition("Commands:")
    assert {"convert", "verify", "validate", "inspect", "probe", "upload", "explain", "demo"} <= set(commands.split())


@pytest.mark.parametrize(("format_name", "imported"), [("text", False), ("html", True)])
def test_only_html_imports_jinja(format_name, imported):
    script = "import sys; from gptqkit import cli; cli.run(sys.argv[1:]); print('jinja2' in sys.modules)"
    command = [sys.executable, "-c", script, "validate", "sound", "--headers-only", "--format", format_name]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert process.stdout.splitlines()[-1] == str(imported)
