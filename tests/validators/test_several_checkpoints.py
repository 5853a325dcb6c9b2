"""In `validate`, one bad path or failed model hides no other result."""

import json

import pytest
from command_line import make_checkpoints, run_line
from support import rules

import gptqkit
from gptqkit.formats.faults import CannotRunError
from gptqkit.validators.reports.formats import FORMATS
from gptqkit.validators.scan import scan


@pytest.fixture(autouse=True)
def checkpoints(away_from_user_settings):
    make_checkpoints()


@pytest.mark.parametrize("format_name", FORMATS)
def test_every_format_shows_what_follows_a_bad_path(format_name):
    done = run_line(f"validate nowhere broken --format {format_name}")
    assert done.exit_code == 2
    assert all(name in done.stdout for name in ("nowhere", "cannot-run", "broken", "bad-scales"))


@pytest.mark.parametrize(
    ("sources", "exit_code", "passed"),
    [
        ("broken sound", 1, [False, True]),
        ("sound nowhere sound", 2, [True, False, True]),
        ("org/offline sound", 2, [False, True]),
        ("nowhere elsewhere", 2, [False, False]),
    ],
)
def test_each_source_has_its_result_and_the_worst_sets_the_exit_code(sources, exit_code, passed):
    done = run_line(f"validate {sources} --format json")
    results = json.loads(done.stdout)["checkpoints"]
    assert (done.exit_code, [result["ok"] for result in results]) == (exit_code, passed)
    assert [result["source"] for result in results] == sources.split()


def test_no_selection_of_rules_passes_a_bad_path():
    assert run_line("validate nowhere sound --select bad-scales --ignore cannot-run").exit_code == 2


def test_internal_error_is_one_checkpoints_own(monkeypatch):
    def scan_all_but_one(audit, *arguments):
        if audit.model.folder.title == "shuffled":
            raise ZeroDivisionError
        return scan(audit, *arguments)

    monkeypatch.setattr("gptqkit.validators.validate.scan", scan_all_but_one)
    report = gptqkit.validate(["shuffled", "sound"])
    assert [rules(result) for result in report.checkpoints] == [{"cannot-run"}, set()]


def test_only_source_still_raises():
    with pytest.raises(CannotRunError):
        gptqkit.validate("nowhere")
