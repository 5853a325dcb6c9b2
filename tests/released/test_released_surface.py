"""Today's code has every name, parameter, flag, rule, exit code and JSON key that a release had."""

import copy
import re
from dataclasses import replace

import pytest
from released_cases import REPORTING

pytestmark = [pytest.mark.released, pytest.mark.xdist_group("released")]

JSON_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}


def key_facts(path, value):
    """The keys of a JSON value at every depth, and the type of each that is not null."""
    if value is not None:
        yield f"key {path} holds {JSON_TYPES[type(value)]}"
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"key {path}.{key}"
            yield from key_facts(f"{path}.{key}", item)
    if isinstance(value, list):
        for item in value:
            yield from key_facts(path, item)


def facts(recording):
    """The surface, with the exit code of each command line and the keys that each command printed."""
    found = set(recording.surface)
    for name, line in REPORTING.items():
        outcome = recording.outcomes[name]
        found.add(f"exit code for {name} is {outcome['exit_code']}")
        found.update(key_facts(line.split()[0], outcome["report"]))
        # A report of failure has few keys, which the command's other reports would hide.
        found.update(f"key {key} is printed for {name}" for key in outcome["report"] or ())
    for verdict in recording.outcomes["a description"]["report"]["verdicts"]:
        found.add(f"engine {verdict['engine']}")
    return found


def lost(released, today):
    """The facts of a release that no longer hold."""
    return sorted(facts(released) - facts(today))


def test_nothing_released_is_lost(released, today):
    assert lost(released, today) == []


def test_the_commands_reach_every_command_and_exit_code(released):
    commands = {fact.split()[1] for fact in released.surface if fact.startswith("command ")}
    assert {line.split()[0] for line in REPORTING.values()} == commands - {"gptqkit"}
    assert {released.outcomes[name]["exit_code"] for name in REPORTING} == {0, 1, 2, 130}


def test_the_commands_print_the_records_of_every_report(released):
    """An empty list would hide its records' keys. Each kind of record must be printed by some command."""
    printed = {last_two_names(fact) for fact in facts(released) if re.fullmatch(r"key \S+", fact)}
    inner_fields = {last_two_names(fact) for fact in released.surface if re.fullmatch(r"field \w+(\.\w+){2,}", fact)}
    unprinted = {record for record, _ in inner_fields - printed}
    # Only the HTML format asks for statistics. Their fields are in the surface all the same.
    assert unprinted == {"statistics"}


def last_two_names(fact):
    return tuple(fact.split(".")[-2:])


@pytest.mark.parametrize(
    "fact",
    [
        "name verify",
        "parameter convert(jobs) is keyword-only",
        "parameter validate(strict) defaults to False",
        "field ConvertReport.proof.mismatches.index",
        "attribute ProbeReport.verdicts",
        "attribute CannotRunError.fix",
        "command demo",
        "flag convert --overwrite",
        "flag validate -j",
        "flag convert --to takes the choice marlin",
        "rule bad-scales",
        "rule bad-scales has severity error",
    ],
)
def test_a_loss_from_the_surface_is_noticed(released, fact):
    assert lost(released, replace(released, surface=released.surface - {fact})) == [fact]


def test_a_changed_exit_code_is_noticed(released):
    changed = copy.deepcopy(released)
    changed.outcomes["a missing path"]["exit_code"] = 1
    assert lost(released, changed) == ["exit code for a missing path is 2"]


def test_a_lost_key_is_noticed_at_any_depth(released):
    changed = copy.deepcopy(released)
    for name in ("different checkpoints", "a lossy copy"):
        for mismatch in changed.outcomes[name]["report"]["proof"]["mismatches"]:
            del mismatch["left"]
    assert "key verify.proof.mismatches.left" in lost(released, changed)


def test_an_addition_is_no_loss(released):
    grown = replace(copy.deepcopy(released), surface=released.surface | {"flag convert --new"})
    grown.outcomes["a conversion"]["report"]["new"] = 1
    assert lost(released, grown) == []
