"""Every command that is printed can be pasted, and every conversion that is suggested cures its finding."""

import json
import re
import shlex
import shutil
from pathlib import Path

import click
import damage as d
import pytest
from command_line import COMMAND_LINES, make_checkpoints, run_line
from rule_cases import publishing
from rule_cases.case import UP, Checkpoints, Damage
from rule_cases.every_topic import DAMAGE
from rule_cases.packed_values import FIVE_SMEARED_FIELDS
from support import make_checkpoint

import gptqkit
from gptqkit import cli
from gptqkit.formats.layouts.registry import LAYOUTS

PLACEHOLDER = re.compile(r"\b(SRC|DST|ENGINE|VERSION|BASE|URL|NAME|ORG|DIR|LAYOUT|YOUR_\w+)\b|--[a-z-]+ [A-Z]\b")
COMMAND = re.compile(r"`(gptqkit [^`]*)`")
BARE_COMMAND = re.compile(r"\w[.:,]? gptqkit (convert|validate|verify|inspect|probe|upload|explain) ")
RENAMED = d.move(d.FILE, "4bit.safetensors")


def in_layout(layout, edit):
    return d.together(d.converted(layout), d.remove("gptqkit.json"), edit)


STALE_INDEX = DAMAGE["another model's index"].edit
# Faults whose usual fix is written for a GPTQ checkpoint that has no other.
UNUSUAL = {
    "a custom name in AWQ": Damage(in_layout("awq", RENAMED), "file-layout"),
    "a custom name without quantization": Damage(in_layout("dense", RENAMED), "file-layout"),
    "a stale index in compressed-tensors": Damage(in_layout("compressed-tensors", STALE_INDEX), "index-stale"),
    "a stale index without quantization": Damage(in_layout("dense", STALE_INDEX), "index-stale"),
    "a dense part in an act-order layer": Damage(
        d.together(d.unpacked(UP), d.label(dynamic={f"-:{UP}": {}})), "fused-mixed", base="act-order"
    ),
}
SMEARED_AND_RENAMED = Damage(d.together(FIVE_SMEARED_FIELDS, RENAMED), "file-layout", base="asymmetric")


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return Checkpoints(tmp_path_factory.mktemp("bases"))


def assert_can_be_pasted(text):
    """No placeholder is left, and each command is in backticks and has all the arguments that it needs."""
    assert not PLACEHOLDER.search(text), text
    assert not BARE_COMMAND.search(text), text
    for command in COMMAND.findall(text):
        assert_parses(command)


def assert_parses(command):
    _, *arguments = shlex.split(command)
    if "--help" not in arguments:
        cli.gptqkit.commands[arguments[0]].make_context(arguments[0], arguments[1:])


def conversions_in(finding):
    return [command for command in COMMAND.findall(finding.fix) if command.startswith("gptqkit convert")]


def assert_conversions_cure(findings):
    """Run each suggested conversion as it is printed. Returns the rules that had one."""
    rules_by_command = {}
    for finding in findings:
        for command in conversions_in(finding):
            rules_by_command.setdefault(command, set()).add(finding.rule)
    for command, rules in rules_by_command.items():
        result = run_line(command.removeprefix("gptqkit ") + " --format json")
        assert result.exit_code == 0, command + result.stdout
        output = json.loads(result.stdout)["destination"]
        assert not rules & {finding.rule for finding in gptqkit.validate(output).findings}, command
        shutil.rmtree(output)
    return set().union(*rules_by_command.values())


@pytest.mark.parametrize("name", DAMAGE)
def test_fixes_of_a_damaged_checkpoint_can_be_pasted_and_work(checkpoints, tmp_path, name):
    findings = gptqkit.validate(checkpoints.edited(DAMAGE[name], tmp_path)).findings
    for finding in findings:
        assert_can_be_pasted(f"{finding.message} {finding.fix}")
    assert_conversions_cure(findings)


@pytest.mark.parametrize("name", UNUSUAL)
def test_a_conversion_is_fitted_to_the_checkpoint(checkpoints, tmp_path, name):
    case = UNUSUAL[name]
    assert case.rule in assert_conversions_cure(gptqkit.validate(checkpoints.edited(case, tmp_path)).findings)


def test_a_repair_keeps_the_layout(checkpoints, tmp_path):
    (finding,) = gptqkit.validate(checkpoints.edited(UNUSUAL["a custom name in AWQ"], tmp_path)).findings
    assert "--to awq`" in finding.fix


def test_no_conversion_is_suggested_while_another_error_would_stop_it(checkpoints, tmp_path):
    folder = checkpoints.edited(SMEARED_AND_RENAMED, tmp_path)
    for report in (gptqkit.validate(folder, select=["file-layout"]), gptqkit.inspect(folder)):
        (finding,) = (finding for finding in report.findings if finding.rule == "file-layout")
        assert not conversions_in(finding)
        assert "`zero-wrap`" in finding.fix


def test_a_conversion_has_the_flags_that_the_checkpoint_was_read_with(checkpoints, tmp_path):
    folder = checkpoints.edited(SMEARED_AND_RENAMED, tmp_path)
    report = gptqkit.validate(folder, zero_rule="wrap", ignore=["zero-wrap"])
    assert assert_conversions_cure(report.findings) == {"file-layout"}


def test_a_copy_that_was_requantized_is_not_called_damaged(tmp_path):
    source = make_checkpoint(tmp_path / "model", act_order=True)
    assert gptqkit.convert(source, tmp_path / "out", engine="vllm@0.35", act_order="requantize").ok
    report = gptqkit.verify(source, tmp_path / "out")
    assert not report.ok
    assert all("requantized" in finding.fix for finding in report.findings)


@pytest.mark.parametrize("name", publishing.DAMAGE)
def test_fixes_before_an_upload_can_be_pasted(checkpoints, tmp_path, name):
    folder = checkpoints.edited(publishing.DAMAGE[name], tmp_path)
    findings = gptqkit.upload(folder, "org/model", dry_run=True).findings
    assert findings
    for finding in findings:
        assert_can_be_pasted(f"{finding.message} {finding.fix}")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_ways_to_load_an_output_can_be_pasted(tmp_path, layout):
    report = gptqkit.convert(make_checkpoint(tmp_path / "model"), tmp_path / "out", to=layout, dry_run=True)
    assert report.loaded_by
    assert_can_be_pasted(" ".join(report.loaded_by))


def test_every_lesson_can_be_pasted():
    for rule in gptqkit.explain().rules:
        assert_can_be_pasted(" ".join((rule.explanation, rule.why, rule.example, rule.fix)))


def test_the_examples_in_the_help_can_be_pasted():
    commands = [cli.gptqkit, *cli.gptqkit.commands.values()]
    examples = [line for command in commands for line in re.findall(r"^ +(gptqkit .*)", command.help, re.MULTILINE)]
    assert len(examples) >= len(commands)
    for example in examples:
        assert_can_be_pasted(f"`{example}`")


def test_what_the_commands_print_can_be_pasted():
    make_checkpoints()
    mistakes = ["probe sound --gpu a100", "probe sound --max-kl 1", "probe sound --served-model toy"]
    for line in [*(case.line for case in COMMAND_LINES), *mistakes]:
        result = run_line(line)
        assert_can_be_pasted(result.stdout + result.stderr)
        shutil.rmtree(Path("out"), ignore_errors=True)


@pytest.mark.parametrize("text", ["`gptqkit probe SRC`", "Next: gptqkit inspect a", "`gptqkit probe`", "Add --tp N."])
def test_the_check_refuses_what_cannot_be_pasted(text):
    with pytest.raises((AssertionError, click.UsageError)):
        assert_can_be_pasted(text)
