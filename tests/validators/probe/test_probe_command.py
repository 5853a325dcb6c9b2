"""The command line: its JSON, its progress bar, and what it never runs or imports."""

import json
import subprocess
import sys

import pytest
import tqdm
from probe_support import OLD_VLLM_FLAGS, command, probed
from support import set_config


@pytest.fixture
def marker(patient, tmp_path):
    """A file that appears if the code that comes with `patient` is run."""
    path = tmp_path / "ran"
    (patient / "own.py").write_text(f"open({str(path)!r}, 'w')")
    return path


def test_the_keys_of_the_json(sound, base, capsys):
    result = command(capsys, "probe", sound, "--length", 50, *OLD_VLLM_FLAGS, "--against", base, "--format", "json")
    report = json.loads(result.stdout)
    assert result.exit_code == 0
    assert " ".join(report) == (
        "schema_version ok findings source verdict zero_rule base kl_divergence top1_agreement engine prompts modules"
        " rescale"
    )
    assert " ".join(report["prompts"][0]) == (
        "text tokens perplexity repetition first_non_finite peak_activation kl_divergence top1_agreement server_check"
        " server_gap server_agrees"
    )
    assert " ".join(report["modules"][0]) == "module error expected_error headroom emulated"


def test_a_terminal_sees_progress_with_an_estimate(sound, capsys, monkeypatch):
    bar = tqdm.tqdm
    monkeypatch.setattr(tqdm, "tqdm", lambda **options: bar(**options | {"mininterval": 0, "delay": 0}))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    _, _, of_the_run = command(capsys, "probe", sound, "--length", 8).stderr.partition("running")
    assert "1/2 [00:00<00:00" in of_the_run
    assert command(capsys, "probe", sound, "--length", 8, "--quiet").stderr == ""


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "made_up", "auto_map": {"AutoConfig": "own.Config"}},
        {"architectures": ["OwnModel"], "auto_map": {"AutoModelForCausalLM": "own.OwnModel"}},
    ],
)
def test_a_model_that_needs_its_own_code_is_not_run(config, patient, marker, capsys):
    set_config(patient, **config)
    result = command(capsys, "probe", patient)
    assert result.exit_code == 2
    assert result.stdout == ""
    assert not marker.exists()


def test_code_that_comes_with_a_known_model_is_not_run_and_that_is_said(patient, marker):
    set_config(patient, auto_map={"AutoModelForCausalLM": "own.OwnModel", "AutoConfig": "own.Config"})
    run = probed(patient, length=50)
    assert run.report.ok
    assert run.fault("check-skipped").cause == "remote code not run"
    assert not marker.exists()


def test_help_and_a_bad_flag_import_neither_torch_nor_transformers():
    script = """
import sys
from gptqkit.cli import run
assert run(["probe", "--help"]) == 0
assert "httpx2" not in sys.modules
assert run(["probe", ".", "--length", "0"]) == 2
assert not {"torch", "transformers", "numba"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
