"""The command line's contract: exit codes, JSON, and what a newcomer reads."""

import hashlib
import json
import shlex
from pathlib import Path

import damage as d
import jsonschema
import numpy as np
import pytest
from support import Q_PROJ, ROOT, make_checkpoint, read_json, run_process

from gptqkit import cli
from gptqkit.validators import validate as checks

REPORT, RECEIPT = (read_json(ROOT / "docs" / "schemas" / f"{name}.schema.json") for name in ("report", "receipt"))


@pytest.fixture(autouse=True)
def models(away_from_user_settings):
    make_checkpoint(Path("sound"))
    make_checkpoint(Path("shuffled"), act_order=True)
    d.assign(f"{Q_PROJ}.scales", (0, 0), np.nan)(make_checkpoint(Path("broken")))


@pytest.fixture
def run(capsys):
    def invoke(line):
        code = cli.run(shlex.split(line))
        return code, *capsys.readouterr()

    return invoke


CONTRACT = [
    ("convert sound out --to marlin", 0, "Proved equal: compared 14 modules (1,179,648 weights)"),
    ("convert sound out --for vllm --tp 2", 0, "vllm serve out --tensor-parallel-size 2"),
    ("convert sound out --to rocm --dry-run", 0, "nothing was written"),
    ("convert shuffled out --for vllm --act-order requantize", 0, "Lossy: 12 modules"),
    ("convert shuffled out --for vllm", 1, "--act-order dense"),
    (
        "convert broken out --to marlin",
        1,
        "error[bad-scales] model.safetensors: model.layers.0.self_attn.q_proj.scales",
    ),
    ("convert sound broken --to marlin", 2, "broken exists"),
    ("convert sound out", 2, "--to and --for"),
    ("convert sound out --to gguf", 2, "marlin"),
    ("convert sound out --to marlin --max-shard-size big", 2, "not a size"),
    ("verify sound sound", 0, "Proved equal"),
    ("verify sound broken", 1, "first at [k, n] = [0, 0]"),
    ("validate sound --for vllm --for lmdeploy --tp 1 --tp 2", 0, "sound: passed"),
    ("validate sound broken", 1, "broken: failed (1 error)"),
    ("validate sound --for vllm@0.6.4 --gpu v100 --strict", 1, "warning[fp16-overflow]"),
    ("validate nowhere", 2, "does not exist"),
    ("validate sound --for tgi", 2, "no engine"),
    ("validate sound --for vllm --gpu tpu", 2, "unknown"),
    ("validate sound --no-such-flag", 2, "--help"),
    ("inspect shuffled", 0, "act-order"),
    ("upload sound org/model --dry-run", 1, "Nothing was uploaded"),
    ("explain zero-convention", 0, "fix:"),
    ("explain nonsense", 2, "no rule"),
    ("demo", 0, "The damage was caught"),
]


@pytest.mark.parametrize(("line", "code", "words"), CONTRACT, ids=[case[0] for case in CONTRACT])
def test_exit_code_text_and_json(run, line, code, words):
    found, out, err = run(line)
    assert (found, words in (err if code == 2 else out)) == (code, True), out + err
    found, out, _ = run(f"{line.replace(' out', ' out2')} --format json")
    report = json.loads(out)
    jsonschema.validate(report, REPORT)
    assert (found, report["ok"], list(report)[:3]) == (code, code == 0, ["schema_version", "ok", "findings"])
    if report.get("written"):
        receipt = read_json(Path("out2/gptqkit.json"))
        jsonschema.validate(receipt, RECEIPT)
        files = [path for path in Path("out2").iterdir() if path.name != "gptqkit.json"]
        assert {name: entry["sha256"] for name, entry in receipt["files"].items()} == {
            path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files
        }


def test_schema_rejects_a_report_that_lacks_a_key(run):
    report = json.loads(run("validate broken --format json")[1])
    del report["checkpoints"]
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(report, REPORT)


def test_traceback_only_with_debug(run, monkeypatch):
    monkeypatch.setattr(checks, "resolve", lambda *_: 1 / 0)
    for flag, traced in (("", False), ("--debug", True)):
        code, _, err = run(f"validate sound {flag}")
        assert (code, "Traceback" in err) == (2, traced)


def test_weights_file_as_the_source(run):
    assert run("convert sound/model.safetensors out --to exllama")[0] == 0
    assert run("verify sound out")[0] == 0


def test_printed_command_quotes_the_path(run):
    command = json.loads(run("convert sound 'a b; $(x)' --for vllm --format json")[1])["command"]
    assert shlex.split(command) == ["vllm", "serve", "a b; $(x)"]


def test_output_flag_writes_the_file_and_prints_text(run):
    code, out, _ = run("validate broken --format json --output report.json")
    assert (code, read_json(Path("report.json"))["ok"], "failed" in out) == (1, False, True)


@pytest.mark.parametrize(("file", "head"), [("gptqkit.toml", ""), ("pyproject.toml", "[tool.gptqkit]\n")])
def test_project_settings(run, file, head):
    Path(file).write_text(f'{head}targets = ["lmdeploy", {{engine = "vllm", tp = 2}}]\nignore = ["bad-scales"]\n')
    code, out, _ = run("validate broken shuffled --format json")
    broken, shuffled = json.loads(out)["checkpoints"]
    assert (code, broken["ok"], shuffled["ok"]) == (1, True, False)
    assert [(verdict["engine"], verdict["tp"]) for verdict in broken["verdicts"]] == [("lmdeploy", 1), ("vllm", 2)]
    Path(file).write_text(f"{head}ignored = []\n")
    assert run("validate sound")[0] == 2


def test_help_names_every_command():
    listed = run_process("--help").stdout.partition("Commands:")[2].split()
    assert {"convert", "verify", "validate", "inspect", "probe", "upload", "explain", "demo"} <= set(listed)
