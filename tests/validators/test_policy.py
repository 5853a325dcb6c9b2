"""--select and --ignore mean the same in every command."""

import damage as d
import numpy as np
import pytest
from support import Q_PROJ, make_checkpoint, read_json, rules

import gptqkit
from gptqkit.formats.faults import Fault
from gptqkit.validators.findings import Policy, rules_named
from gptqkit.validators.rules.catalogue import RULES

# Each runs on a checkpoint, with the rules to ignore.
COMMANDS = {
    "validate": lambda folder, ignore: gptqkit.validate(folder, ignore=ignore),
    "inspect": lambda folder, ignore: gptqkit.inspect(folder, ignore=ignore),
    "verify": lambda folder, ignore: gptqkit.verify(folder, folder, ignore=ignore),
    "convert": lambda folder, ignore: gptqkit.convert(folder, folder.with_name("out"), to="marlin", ignore=ignore),
    "probe": lambda folder, ignore: gptqkit.probe(folder, length=8, ignore=ignore),
    "upload": lambda folder, ignore: gptqkit.upload(folder, "org/model", dry_run=True, ignore=ignore),
}
NAN_IN_A_NORM = d.assign("model.norm.weight", 3, np.nan)


def checkpoint(tmp_path, *edits):
    folder = make_checkpoint(tmp_path / "model")
    d.together(d.write("README.md", d.CARD), d.write("vocab.txt", b"a\n"), *edits)(folder)
    return folder


@pytest.mark.parametrize(
    ("select", "ignore", "counted"),
    [
        ("", "", True),
        ("bad-scales", "", True),
        ("bad-payload", "", False),
        ("", "bad-scales", False),
        ("", "bad-payload", True),
        ("bad", "bad-scales", False),
    ],
)
def test_which_faults_count(select, ignore, counted):
    policy = Policy(rules_named(select), rules_named(ignore))
    assert policy.counts(Fault(RULES["bad-scales"], "")) == counted
    assert policy.counts(Fault(RULES["bad-scales"], "", fatal=True))


def test_rules_are_named_whole_by_prefix_or_in_lists():
    both = {RULES["bad-scales"], RULES["bad-payload"]}
    assert rules_named("bad-") == both
    assert rules_named("bad-scales, bad-payload") == both
    assert rules_named(["bad-scales", "bad-payload"]) == both


@pytest.mark.parametrize("command", COMMANDS)
def test_an_error_fails_the_command_until_it_is_ignored(tmp_path, command):
    folder = checkpoint(tmp_path, d.label(bits=8))
    refused = COMMANDS[command](folder, ["bad-scales"])
    assert not refused.ok
    assert rules(refused, "error") == {"config-tensor-mismatch"}

    passed = COMMANDS[command](folder, ["config-tensor"])
    assert passed.ok, passed.findings
    assert "config-tensor-mismatch" not in rules(passed)


@pytest.mark.parametrize(
    ("rule", "edit"),
    [
        ("packing-mismatch", d.replace(f"{Q_PROJ}.scales", lambda scales: scales[:, :-8])),
        ("config-invalid", d.write("config.json", b"{")),
    ],
    ids=["a module", "the whole checkpoint"],
)
@pytest.mark.parametrize("command", COMMANDS)
def test_what_could_not_be_read_cannot_be_ignored(tmp_path, command, rule, edit):
    report = COMMANDS[command](checkpoint(tmp_path, edit), [rule])
    assert not report.ok
    assert rule in rules(report, "error")


@pytest.mark.parametrize("command", COMMANDS)
def test_an_unknown_rule_is_a_bad_argument(tmp_path, command):
    folder = checkpoint(tmp_path)
    with pytest.raises(gptqkit.CannotRunError, match="bad-scalez"):
        COMMANDS[command](folder, ["bad-scalez"])


def test_select_and_strict(tmp_path):
    folder = checkpoint(tmp_path, NAN_IN_A_NORM, d.label(desc_act=True))
    assert rules(gptqkit.validate(folder, select=["desc"])) == {"desc-act-needless"}
    assert gptqkit.validate(folder, ignore=["non-finite-weight"]).ok
    assert not gptqkit.validate(folder, ignore=["non-finite-weight"], strict=True).ok


def test_convert_records_the_rule_that_it_passed_over(tmp_path):
    folder = checkpoint(tmp_path, NAN_IN_A_NORM)
    assert COMMANDS["convert"](folder, ["non-finite-weight"]).ok
    assert read_json(tmp_path / "out" / "gptqkit.json")["ignore"] == ["non-finite-weight"]
