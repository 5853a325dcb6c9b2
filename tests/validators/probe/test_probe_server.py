"""`--endpoint`: a mock server's answers against the reference run."""

import math

import pytest
from probe_server import Reply, scored
from probe_support import fresh_model, from_pretrained, probed, save_dense, scramble, server_agrees_at
from support import rules

from gptqkit import probe


@pytest.mark.parametrize("check", ["logprobs", "greedy"])
def test_a_healthy_server_agrees(check, sound, server):
    server.gives_logprobs = check == "logprobs"
    run = probed(sound, endpoint=server.url, length=[8, 50, 51, 200])
    assert run.is_sound
    assert run.report.findings == ()
    assert server_agrees_at(run.report) == {8, 50, 51, 200}
    for result in run.report.prompts:
        if check == "greedy" and result.text == "chinese" and result.server_check is None:
            continue  # its text may split a character
        assert result.server_check == check
        assert result.server_gap < 1e-3


@pytest.mark.parametrize(("check", "longest"), [("logprobs", 1024), ("greedy", 200)])
def test_a_server_that_is_wrong_only_on_long_prompts(check, longest, sound, server):
    server.gives_logprobs = check == "logprobs"
    server.is_wrong_at = lambda length: length > 100
    run = probed(sound, endpoint=server.url, length=[8, 50, 51, longest])
    assert run.is_sound
    assert not run.report.ok
    assert rules(run.report) == {"server-departs"}
    assert run.fault("server-departs").cause == check
    assert run.fault("server-departs").data["lengths"] == [longest]
    assert server_agrees_at(run.report) == {8, 50, 51}


def test_a_server_that_answers_exclamation_marks_on_short_prompts(sound, server):
    def overflow(body):
        if len(body["prompt"]) > 50:
            return None
        if body.get("echo"):
            return Reply(500, "NaN is not JSON")
        return Reply(body={"choices": [{"text": "!" * 8}]})

    server.intercept = overflow
    run = probed(sound, endpoint=server.url, length=[8, 50, 51])
    assert run.fault("server-departs").data["lengths"] == [8, 50]
    assert server_agrees_at(run.report) == {51}


@pytest.mark.parametrize("score", [None, math.nan, -math.inf])
def test_log_probabilities_that_are_not_finite(score, sound, server):
    server.intercept = lambda body: scored([None, -1.0, score, *[-1.0] * 6])
    departure = probed(sound, endpoint=server.url, length=8).fault("server-departs")
    assert departure.cause == "logprobs"
    assert not math.isfinite(departure.data["gap"])


def test_a_fault_near_the_end_of_a_long_prompt_is_not_averaged_away(sound, server):
    def wrong_at_the_end(body):
        reply = server.complete(body)
        scores = reply["choices"][0]["logprobs"]["token_logprobs"]
        scores[-20:] = [score - 1 for score in scores[-20:]]
        return Reply(body=reply)

    server.intercept = wrong_at_the_end
    assert not probe(sound, endpoint=server.url, length=400).ok
    assert probe(sound, endpoint=server.url, length=400, server_tolerance=1).ok


def test_the_tolerance_tightens_for_a_model_with_flat_logits(server, tokenizer, tmp_path):
    untrained = save_dense(fresh_model("llama"), tokenizer, tmp_path / "untrained")
    server.model = from_pretrained(untrained)
    assert probe(untrained, endpoint=server.url, length=50).ok
    scramble(untrained, "model.layers.0.mlp.down_proj.weight")
    report = probe(untrained, endpoint=server.url, length=50)
    assert not report.ok
    assert max(result.server_gap for result in report.prompts) < 0.3


def test_a_broken_checkpoint_that_is_served_faithfully_is_the_checkpoints_fault(base, server, tokenizer, tmp_path):
    broken = save_dense(from_pretrained(base), tokenizer, tmp_path / "broken")
    scramble(broken, "lm_head.weight", axis=0)
    server.model = from_pretrained(broken)
    run = probed(broken, endpoint=server.url, length=50)
    assert not run.is_sound
    assert rules(run.report, "error") == {"probe-perplexity"}
    assert server_agrees_at(run.report) == {50}


def test_a_server_that_takes_only_text(sound, server):
    server.intercept = lambda body: None if isinstance(body["prompt"], str) else Reply(422, "not a string")
    report = probe(sound, endpoint=server.url, length=[8, 50])
    assert report.ok
    assert all(result.server_gap < 1e-3 for result in report.prompts)
    server.is_wrong_at = lambda length: True
    assert not probe(sound, endpoint=server.url, length=[8, 50]).ok


def test_prompts_stay_within_the_servers_limit(sound, server):
    server.listing = Reply(body={"data": [{"id": "toy", "max_model_len": 128}]})
    assert {result.tokens for result in probe(sound, endpoint=server.url).prompts} == {8, 50, 51, 120}
