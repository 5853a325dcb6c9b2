"""The GitHub Action's script, run as the runner runs it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import damage
import numpy as np
import pytest
import yaml
from support import Q_PROJ, ROOT, make_checkpoint

from gptqkit.cli import validate_command


def run_action(checkpoints, tp="1, 2", **inputs):
    environment = {
        "INPUT_CHECKPOINTS": checkpoints,
        "INPUT_FOR": "vllm lmdeploy",
        "INPUT_TP": tp,
        "INPUT_SARIF": "out.sarif",
        "GITHUB_STEP_SUMMARY": "summary.md",
    } | {f"INPUT_{name.upper()}": value for name, value in inputs.items()}
    command = [sys.executable, ROOT / "scripts" / "github_action.py"]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def error_annotations(process):
    return [line for line in process.stdout.splitlines() if line.startswith("::error")]


@pytest.mark.parametrize(("checkpoints", "exit_code"), [("sound", 0), ("sound\nodd, one\n", 1)])
def test_action_writes_annotations_summary_and_sarif(checkpoints, exit_code):
    make_checkpoint(Path("sound"))
    damage.assign(f"{Q_PROJ}.scales", (0, 0), np.nan)(make_checkpoint(Path("odd, one")))
    process = run_action(checkpoints)
    failed = exit_code == 1
    assert process.returncode == exit_code
    assert bool(error_annotations(process)) == failed
    assert Path("summary.md").read_text().count("| served |") >= 4
    (run,) = json.loads(Path("out.sarif").read_text())["runs"]
    assert bool(run["results"]) == failed


@pytest.mark.parametrize(("checkpoints", "tp"), [("nowhere", "1"), ("sound", "two")])
def test_action_annotates_an_input_that_it_cannot_use(checkpoints, tp):
    make_checkpoint(Path("sound"))
    process = run_action(checkpoints, tp)
    assert process.returncode == 2
    (annotation,) = error_annotations(process)
    assert annotation.startswith("::error title=cannot-run::")


def test_action_takes_every_flag_that_bears_on_the_result():
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    flags = {name.removeprefix("--") for each in validate_command.params for name in each.opts if name[:2] == "--"}
    assert flags - action["inputs"].keys() == {"format", "output", "quiet", "debug", "jobs"}
    passed = {f"INPUT_{name.upper().replace('-', '_')}": f"${{{{ inputs.{name} }}}}" for name in action["inputs"]}
    assert action["runs"]["steps"][-1]["env"] == passed


def test_action_compares_with_a_baseline():
    make_checkpoint(Path("old"))
    make_checkpoint(Path("new"), bits=3)
    run_action("new", baseline="old", select="baseline", no_dry_load="true")
    (run,) = json.loads(Path("out.sarif").read_text())["runs"]
    assert any(result["ruleId"].startswith("baseline") for result in run["results"])
