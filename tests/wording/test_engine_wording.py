"""What the engines' verdicts and the plugin's errors tell the user."""

import re
import shlex

import pytest
from support import make_checkpoint

import gptqkit
from gptqkit.formats.rule import Rule
from gptqkit.serving.errors import FOR_PLUGIN, Errors
from gptqkit.validators.engines import rules
from gptqkit.validators.engines.registry import ENGINES

PLACEHOLDER = re.compile(r"\b(SRC|DST|ENGINE|VERSION|URL|N|G)\b")
BARE_IT = re.compile(r"\b[Ii]ts?\b")
ENGINE_RULES = {rule.name for rule in vars(rules).values() if isinstance(rule, Rule)}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("wording") / "my model")


def finding(report, rule):
    return next(finding for finding in report.findings if finding.rule == rule)


def command_in(text):
    return shlex.split(re.search(r"`(gptqkit [^`]*)`", text)[1])


@pytest.mark.parametrize("scheme", [{"bits": 3, "act_order": True}, {"sym": False, "v2": True}], ids=str)
def test_every_engine_names_its_subject_and_leaves_no_placeholder(tmp_path, scheme):
    source = make_checkpoint(tmp_path / "source", **scheme)
    report = gptqkit.validate(source, engine=[*ENGINES, "vllm@0.6.4"], gpu="t4", tp=2, dry_load=False)
    findings = [finding for finding in report.findings if finding.rule in ENGINE_RULES]
    assert len(findings) >= 5
    for found in findings:
        assert not BARE_IT.search(found.message), found.message
        assert not PLACEHOLDER.search(f"{found.message} {found.fix}"), found.fix


def test_fix_for_overflow_probes_the_same_target(source):
    report = gptqkit.validate(source, engine="vllm@0.6.4", gpu="v100", dry_load=False)
    command = command_in(finding(report, "fp16-overflow").fix)
    assert command == ["gptqkit", "probe", str(source), "--for", "vllm@0.6.4", "--gpu", "v100"]


@pytest.mark.parametrize(("engine", "port"), [("vllm", 8000), ("sglang", 30000), ("lmdeploy", 23333)])
def test_fix_for_a_doubt_names_the_engines_own_port(source, engine, port):
    report = gptqkit.validate(source, engine=f"{engine}@99", dry_load=False)
    command = command_in(finding(report, "engine-version-unknown").fix)
    assert command == ["gptqkit", "probe", str(source), "--endpoint", f"http://127.0.0.1:{port}/v1"]


def test_an_old_library_is_sent_neither_to_a_server_nor_to_a_later_gptqkit(source):
    report = gptqkit.validate(source, engine="exllamav2@0.0.1", dry_load=False)
    fix = finding(report, "engine-version-unknown").fix
    assert "--endpoint" not in fix
    assert "later gptqkit" not in fix


def test_each_gpu_and_tp_size_keeps_its_own_fix(source):
    report = gptqkit.validate(source, engine="vllm@0.6.4", gpu=["v100", "t4"], tp=[1, 2], dry_load=False)
    overflows = [finding for finding in report.findings if finding.rule == "fp16-overflow"]
    assert len({finding.fix for finding in overflows}) == 4
    assert "on t4 at TP 2" in overflows[-1].message
    assert command_in(overflows[-1].fix)[-4:] == ["--gpu", "t4", "--tp", "2"]


def test_one_fix_for_several_gpus_is_one_finding(source):
    report = gptqkit.validate(source, engine="vllm@99", gpu=["a100", "h100"], dry_load=False)
    assert [finding.count for finding in report.findings if finding.rule == "engine-version-unknown"] == [1]


def test_plugins_error_names_real_paths(source):
    message = str(Errors(str(source)).refusal("lm_head", "No kernel takes the module.", FOR_PLUGIN))
    assert command_in(message) == ["gptqkit", "convert", str(source), f"{source}-fixed", "--for", "vllm+gptqkit"]


def test_plugins_error_prints_no_command_before_the_path_is_known():
    message = str(Errors().unknown_keys("config.json", ["rotation"]))
    assert FOR_PLUGIN in message
    assert "`gptqkit " not in message
    assert not PLACEHOLDER.search(message)
