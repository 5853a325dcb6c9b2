"""The words of a probe: its verdict, its findings, and its reasons for not running."""

import math
import socket

import numpy as np
import pytest
from probe_fixtures import *  # noqa: F403
from probe_server import Reply, scored
from probe_support import (
    DOWN,
    OLD_VLLM,
    OLD_VLLM_FLAGS,
    UP,
    command,
    finding,
    fresh_model,
    multiply,
    save_dense,
    scramble,
    tighten,
)
from support import Q_PROJ, copy_of, edit_tensors, set_config

from gptqkit import CannotRunError, probe


def test_text_gives_the_evidence_and_ends_with_the_verdict(patient, base, capsys):
    result = command(capsys, "probe", patient, "--length", 50)
    assert result.exit_code == 0
    assert result.stdout.splitlines()[-1] == "Verdict: the checkpoint is sound."
    scramble(patient, f"{DOWN}.qweight")
    result = command(capsys, "probe", patient, "--length", 50, *OLD_VLLM_FLAGS, "--against", base)
    assert result.exit_code == 1
    assert result.stdout.splitlines()[-1].startswith("Verdict: the checkpoint is at fault (")
    for words in (f"error[weight-error] model.safetensors: {DOWN}", "perplexity", "top-1 agreement", "headroom"):
        assert words in result.stdout


def test_html_has_the_engine_and_both_heat_maps(sound, base, capsys):
    result = command(capsys, "probe", sound, "--length", 50, *OLD_VLLM_FLAGS, "--against", base, "--format", "html")
    for words in ("Exllama", "Weight error", "fp16 headroom", DOWN):
        assert words in result.stdout


def test_short_prompts_cannot_vouch(sound):
    assert probe(sound, length=8).verdict == "the checkpoint runs, but the run cannot vouch for it"


def test_a_fault_and_an_ignored_one(patient):
    scramble(patient, "lm_head.weight", axis=0)
    report = probe(patient, length=[8, 50])
    assert report.verdict == "the checkpoint is at fault (probe-perplexity)"
    assert "at 50 tokens" in finding(report, "probe-perplexity").message
    ignored = probe(patient, length=50, ignore=["probe-perplexity"])
    assert ignored.verdict == "the checkpoint has only the faults that were ignored"


def test_several_faults(patient, base):
    with edit_tensors(patient) as tensors:
        tensors[f"{UP}.scales"][0, 0] = np.nan
    report = probe(patient, length=8, against=base, **OLD_VLLM)
    assert report.verdict == "the checkpoint is at fault (bad-scales, probe-non-finite, weight-error)"
    assert finding(report, "weight-error").message == f"{UP} has weights that are not finite."


def test_a_weight_error_says_what_the_codes_explain(patient, base):
    multiply(patient, {f"{Q_PROJ}.scales": 2})
    assert "4-bit codes explain" in finding(probe(patient, length=8, against=base), "weight-error").message


def test_activations_beyond_float16(patient):
    multiply(patient, {f"{UP}.scales": 2**11, f"{DOWN}.scales": 2**-6, "model.layers.1.mlp.gate_proj.scales": 2**8})
    assert probe(patient, length=50).verdict.endswith("its activations do not fit float16")


def test_code_that_was_not_run(patient):
    set_config(patient, auto_map={"AutoModelForCausalLM": "own.OwnModel"})
    assert (
        "The model's own code (`auto_map`) was not run" in finding(probe(patient, length=50), "check-skipped").message
    )


def test_the_clause_on_the_kernel(patient):
    assert probe(patient, length=50, **OLD_VLLM).verdict.endswith("does not overflow on these prompts")
    tighten(patient, 0.4)
    report = probe(patient, length=[50, 51], **OLD_VLLM)
    assert report.verdict == "the checkpoint is sound; the exllama kernel of vllm 0.6.4 overflows at 50 tokens"
    assert f"overflows in {DOWN} at 50 tokens:" in finding(report, "kernel-overflow").message
    assert probe(patient, length=50, engine="vllm@0.6.4", gpu="a100").verdict.endswith("nothing was emulated")


@pytest.mark.parametrize(
    ("factors", "words"),
    [({"v_proj": 2**15, "o_proj": 2**-6}, "No exact rescale"), ({"v_proj": 2**7, "o_proj": 2**15}, "in bfloat16")],
)
def test_the_fix_for_an_overflow_that_no_rescale_cures(factors, words, patient):
    multiply(patient, {f"model.layers.1.self_attn.{name}.scales": factor for name, factor in factors.items()})
    assert words in finding(probe(patient, length=50, **OLD_VLLM), "kernel-overflow").fix


@pytest.mark.parametrize(
    ("wrong_lengths", "clause"),
    [
        ([], "agrees with it at 8, 50 and 51 tokens"),
        ([51], "departs from it at 51 tokens and agrees up to 50"),
        ([8, 50], "departs from it at 8 and 50 tokens and agrees from 51"),
        ([50], "departs from it at 50 tokens and agrees at 8 and 51"),
        ([8, 50, 51], "departs from it at 8, 50 and 51 tokens"),
    ],
)
def test_the_clause_on_the_server(wrong_lengths, clause, sound, server):
    server.is_wrong_at = lambda length: length in wrong_lengths
    report = probe(sound, endpoint=server.url, length=[8, 50, 51])
    assert report.verdict == f"the checkpoint is sound; the server {clause}"


def test_log_probabilities_that_are_not_finite(sound, server):
    server.intercept = lambda body: scored([None, *[math.nan] * 8])
    assert "not finite" in finding(probe(sound, endpoint=server.url, length=8), "server-departs").message


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "made_up"}, "does not know the model_type 'made_up'"),
        ({"model_type": "made_up", "auto_map": {"AutoConfig": "own.Config"}}, "needs its own code"),
        ({"architectures": ["OwnModel"], "auto_map": {"AutoModelForCausalLM": "own.OwnModel"}}, "needs its own code"),
        ({"hidden_act": "made_up"}, "transformers cannot build"),
    ],
)
def test_a_model_that_transformers_cannot_run(config, words, patient, capsys):
    set_config(patient, **config)
    result = command(capsys, "probe", patient)
    assert result.exit_code == 2
    assert result.stdout == ""
    assert words in result.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--length", "1"], "--length is 1"),
        (["--gpu", "a100"], "`--for vllm`"),
        (["--max-kl", "0.1"], "Add `--against`"),
        (["--served-model", "a"], "`--endpoint http"),
        (["--max-perplexity", "nan"], "--max-perplexity is nan"),
        (["--prompt", ""], "fewer than 2 tokens"),
        (["--text-file", "absent.txt"], "absent.txt"),
        (["--against", "absent"], "absent"),
    ],
)
def test_bad_arguments(arguments, words, sound, capsys):
    result = command(capsys, "probe", sound, *arguments)
    assert result.exit_code == 2
    assert words in result.stderr
    assert "Internal error" not in result.stderr


def test_a_text_file_that_is_not_utf8(sound, tmp_path, capsys):
    (tmp_path / "text").write_bytes("月亮本身并不发光".encode("gbk"))
    assert "is not UTF-8" in command(capsys, "probe", sound, "--text-file", tmp_path / "text").stderr


@pytest.mark.parametrize("arguments", [{"prompt": "Hello there"}, {"max_perplexity": 20}])
def test_what_needs_a_tokenizer(arguments, patient):
    for file in patient.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(CannotRunError, match="no tokenizer"):
        probe(patient, **arguments)


@pytest.mark.parametrize("change", [{"num_hidden_layers": 1}, {"hidden_size": 64}])
def test_another_architecture_is_no_base(change, sound, tokenizer, tmp_path):
    other = save_dense(fresh_model("llama", **change), tokenizer, tmp_path / "other")
    with pytest.raises(CannotRunError, match="is not the architecture of"):
        probe(sound, against=other)


def test_a_fault_of_the_base_is_not_laid_on_the_checkpoint(sound, base, tmp_path):
    multiply(copy_of(base, tmp_path / "base"), {f"{UP}.weight": np.nan})
    with pytest.raises(CannotRunError, match="has a fault of its own"):
        probe(sound, against=tmp_path / "base")


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (Reply(429), "429 to 4 attempts"),
        (Reply(400, "too long"), "400: too long"),
        (Reply(307, headers={"Location": "/elsewhere"}), "redirects"),
        (Reply(302, headers={"Location": "/elsewhere"}), "redirects"),
        (Reply(body="<html>"), "not a JSON object"),
        (Reply(body=[]), "not a JSON object"),
        (Reply(body='{"cho', headers={"Content-Length": 99}), "cannot be reached"),
        (Reply(body={"choices": []}), "has no `choices"),
        (scored([None, -1, -1]), "one number for"),
        (scored(["x"] * 9), "one number for"),
        (Reply(body={"choices": [{"text": ""}], "usage": {"prompt_tokens": 9}}), "counts 9 tokens in a prompt of 8"),
    ],
)
def test_a_useless_reply_is_no_verdict(reply, words, sound, server, waits):
    server.intercept = lambda body: reply if isinstance(body["prompt"], list) or reply.status == 400 else None
    with pytest.raises(CannotRunError, match=words):
        probe(sound, endpoint=server.url, length=8)
    assert {request.path for request in server.requests} == {"/v1/models", "/v1/completions"}


def test_text_that_splits_a_character_is_no_agreement(sound, server, tokenizer):
    server.gives_logprobs = False
    text = "月亮本身并不发光，我们在夜晚看到的月光"
    ids = tokenizer.encode(text)
    cut = next(length for length in range(8, 20) if tokenizer.decode(ids[:length]).endswith("\ufffd"))
    with pytest.raises(CannotRunError, match="splits a character"):
        probe(sound, endpoint=server.url, prompt=text, length=cut)


def test_a_silent_server(sound, server):
    server.intercept = lambda body: server.closing.wait() and Reply()
    with pytest.raises(CannotRunError, match="no answer in 0.2 s. Raise --timeout"):
        probe(sound, endpoint=server.url, length=8, timeout=0.2)


def test_a_server_that_is_not_listening(sound):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        _, port = held.getsockname()
        with pytest.raises(CannotRunError, match="cannot be reached"):
            probe(sound, endpoint=f"http://127.0.0.1:{port}/v1", length=8)
