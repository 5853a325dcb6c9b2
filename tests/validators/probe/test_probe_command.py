"""The command line: output, exit codes and refusals."""

import json
import subprocess
import sys
from functools import partial

import pytest
import tqdm
from probe_support import DOWN, command, scramble
from support import set_config

BOTH = ("--length", 50, "--for", "vllm@0.6.4", "--gpu", "v100", "--against")


def test_text_gives_the_evidence_and_ends_with_the_verdict(patient, base, capsys):
    code, out, _ = command(capsys, "probe", patient, "--length", 50)
    assert (code, out.splitlines()[-1]) == (0, "Verdict: the checkpoint is sound.")
    scramble(patient, f"{DOWN}.qweight")
    code, out, _ = command(capsys, "probe", patient, *BOTH, base)
    assert code == 1 and out.splitlines()[-1].startswith("Verdict: the checkpoint is at fault (")
    for words in (f"error[weight-error] model.safetensors: {DOWN}", "perplexity", "top-1 agreement", "headroom"):
        assert words in out


def test_the_keys_of_the_json(sound, base, capsys):
    code, out, _ = command(capsys, "probe", sound, *BOTH, base, "--format", "json")
    report = json.loads(out)
    assert code == 0
    assert " ".join(report) == (
        "schema_version ok findings source verdict zero_rule base kl_divergence top1_agreement engine prompts modules"
        " rescale"
    )
    assert " ".join(report["prompts"][0]) == (
        "text tokens perplexity repetition first_non_finite peak_activation kl_divergence top1_agreement server_check"
        " server_gap server_agrees"
    )
    assert " ".join(report["modules"][0]) == "module error expected_error headroom emulated"


def test_html_has_the_engine_and_both_heat_maps(sound, base, capsys):
    _, out, _ = command(capsys, "probe", sound, *BOTH, base, "--format", "html")
    assert all(words in out for words in ("Exllama", "Weight error", "fp16 headroom", DOWN))


def test_a_terminal_sees_progress_with_an_estimate(sound, capsys, monkeypatch):
    eager = partial(tqdm.tqdm, mininterval=0)
    monkeypatch.setattr(tqdm, "tqdm", lambda **options: eager(**options | {"delay": 0}))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "1/2 [00:00<00:00" in command(capsys, "probe", sound, "--length", 8)[2].partition("running")[2]
    assert command(capsys, "probe", sound, "--length", 8, "--quiet")[2] == ""


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "made_up"}, "does not know the model_type 'made_up'"),
        ({"model_type": "made_up", "auto_map": {"AutoConfig": "own.Config"}}, "needs its own code"),
        ({"architectures": ["OwnModel"], "auto_map": {"AutoModelForCausalLM": "own.OwnModel"}}, "needs its own code"),
        ({"hidden_act": "made_up"}, "transformers cannot build"),
    ],
)
def test_a_model_that_transformers_cannot_run_is_exit_2(config, words, patient, tmp_path, capsys):
    (patient / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    set_config(patient, **config)
    code, out, err = command(capsys, "probe", patient)
    assert (code, out) == (2, "") and words in err
    assert not (tmp_path / "ran").exists()


def test_code_that_comes_with_a_known_model_is_not_run_and_that_is_said(patient, tmp_path, capsys):
    (patient / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    set_config(patient, auto_map={"AutoModelForCausalLM": "own.OwnModel", "AutoConfig": "own.Config"})
    code, out, _ = command(capsys, "probe", patient, "--length", 50)
    assert code == 0 and "Its own code (`auto_map`) was not run" in out
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--length", "1"], "--length is 1"),
        (["--gpu", "a100"], "Add --for"),
        (["--max-kl", "0.1"], "Add --against"),
        (["--served-model", "a"], "Add --endpoint"),
        (["--max-perplexity", "nan"], "--max-perplexity is nan"),
        (["--prompt", ""], "fewer than 2 tokens"),
        (["--text-file", "absent.txt"], "absent.txt"),
        (["--against", "absent"], "absent"),
    ],
)
def test_bad_arguments_are_exit_2(arguments, words, sound, capsys):
    code, _, err = command(capsys, "probe", sound, *arguments)
    assert code == 2 and words in err and "Internal error" not in err


def test_a_text_file_that_is_not_utf8(sound, tmp_path, capsys):
    (tmp_path / "text").write_bytes("月亮本身并不发光".encode("gbk"))
    assert "is not UTF-8" in command(capsys, "probe", sound, "--text-file", tmp_path / "text")[2]


def test_help_and_a_bad_flag_import_neither_torch_nor_transformers():
    script = """
import sys
from gptqkit.cli import run
assert (run(["probe", "--help"]), run(["probe", ".", "--length", "0"])) == (0, 2)
assert not {"torch", "transformers", "numba"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).returncode == 0
