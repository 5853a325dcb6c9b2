"""A rule is one new file and one line in catalogue.py, and then every command knows it."""

import os
import subprocess
import sys
from pathlib import Path

import damage as d
import pytest
from extension import extended_package, run_commands
from safetensors.numpy import save_file
from support import copy_of, load, make_checkpoint

TOY_RULE = Path(__file__).with_name("toy_rule.py").read_text()
NAME = "draft-weights"
COMMANDS = ("validate", "inspect", "convert", "verify", "probe", "upload")


def package_with(content, tmp_path):
    return extended_package(
        tmp_path,
        "validators/rules/drafts.py",
        content,
        registry_file="validators/rules/catalogue.py",
        after_line='"validators.rules.tokenizer",',
        new_line='"validators.rules.drafts",',
    )


def arguments_for(command, folder, finished, destination):
    rest = {
        "convert": [destination, "--to", "marlin"],
        "verify": [finished],
        "probe": ["--length", "8"],
        "upload": ["org/model", "--dry-run"],
    }
    return [command, folder, *rest.get(command, [])]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """The outcome of every run on the extended package, by the run's name."""
    root = tmp_path_factory.mktemp("toy")
    finished = make_checkpoint(root / "finished")
    d.write("README.md", d.CARD)(finished)
    d.write("vocab.txt", b"a\n")(finished)
    draft = copy_of(finished, root / "draft")
    save_file(load(draft), draft / d.FILE, {"format": "pt", "status": "draft"})

    runs = {
        "explain": ["explain", NAME],
        "explain all": ["explain"],
        "selected": ["validate", draft, "--select", "draft"],
        "another selected": ["validate", draft, "--select", "bad-scales"],
    }
    for command in COMMANDS:
        runs[f"{command} draft"] = arguments_for(command, draft, finished, root / "refused")
        runs[f"{command} finished"] = arguments_for(command, finished, finished, root / "sound")
        runs[f"{command} ignored"] = [*arguments_for(command, draft, finished, root / "ignored"), "--ignore", NAME]
    commands = [[*arguments, "--format", "json"] for arguments in runs.values()]
    return dict(zip(runs, run_commands(package_with(TOY_RULE, root), commands), strict=True))


def toy_findings(outcome):
    return [finding for finding in outcome.output["findings"] if finding["rule"] == NAME]


@pytest.mark.parametrize("command", COMMANDS)
def test_it_fails_the_command(outcomes, command):
    outcome = outcomes[f"{command} draft"]
    (finding,) = toy_findings(outcome)
    assert outcome.exit_code == 1
    assert finding["severity"] == "error"
    assert Path(finding["file"]).name == d.FILE


@pytest.mark.parametrize("run", ["finished", "ignored"])
@pytest.mark.parametrize("command", COMMANDS)
def test_it_is_silent_on_a_sound_checkpoint_and_when_ignored(outcomes, command, run):
    outcome = outcomes[f"{command} {run}"]
    assert toy_findings(outcome) == []
    assert outcome.exit_code == 0, outcome.output


def test_it_obeys_select(outcomes):
    assert outcomes["selected"].exit_code == 1
    assert len(toy_findings(outcomes["selected"])) == 1
    assert outcomes["another selected"].exit_code == 0


def test_it_is_explained(outcomes):
    (described,) = outcomes["explain"].output["rules"]
    (finding,) = toy_findings(outcomes["validate draft"])
    assert described["name"] == NAME
    assert described["fix"] == finding["fix"]
    assert described in outcomes["explain all"].output["rules"]


def test_its_effect_on_engines_is_the_one_it_declares(outcomes):
    verdicts = outcomes["inspect draft"].output["verdicts"]
    assert {verdict["status"] for verdict in verdicts} == {"served"}


def import_error(content, tmp_path):
    """The last line that Python prints on importing the catalogue with this file in it."""
    package = package_with(content, tmp_path)
    done = subprocess.run(
        [sys.executable, "-c", "import gptqkit.validators.rules.catalogue"],
        cwd=package.parent,
        env=os.environ | {"PYTHONPATH": str(package.parent)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    return done.stderr.splitlines()[-1]


def test_a_misspelt_rule_fails_on_import(tmp_path):
    error = import_error("from gptqkit.validators.rules.groups import BAD_SCALEZ\n", tmp_path)
    assert error.startswith("ImportError")
    assert "BAD_SCALEZ" in error


def test_two_rules_cannot_share_a_name(tmp_path):
    error = import_error(TOY_RULE.replace(f'"{NAME}"', '"bad-scales"'), tmp_path)
    assert error.startswith("ImportError")
    assert "bad-scales" in error
