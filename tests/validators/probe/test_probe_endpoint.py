"""`--endpoint`, against a mock on loopback."""

import json
import socket
import threading

import pytest
from probe_server import MockServer, Reply
from probe_support import command, finding, fresh_model, from_pretrained, save_dense, scramble
from support import rules

from gptqkit import CannotRunError, probe
from gptqkit.validators.probe import endpoint

KEY = "made-up-key-4711"


@pytest.fixture
def server(whole, tokenizer, monkeypatch):
    monkeypatch.delenv("GPTQKIT_API_KEY", raising=False)
    with MockServer(whole, tokenizer) as mock:
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        yield mock
        mock.closing.set()
        mock.shutdown()


@pytest.fixture
def waits(monkeypatch):
    seconds = []
    monkeypatch.setattr(endpoint, "sleep", seconds.append)
    return seconds


@pytest.mark.parametrize("check", ["logprobs", "greedy"])
def test_a_healthy_server_agrees(check, sound, server):
    server.gives_logprobs = check == "logprobs"
    report = probe(sound, endpoint=server.url, length=[8, 50, 51, 200])
    assert report.verdict == "the checkpoint is sound; the server agrees with it at 8, 50, 51 and 200 tokens"
    compared = [x for x in report.prompts if x.server_check or x.text == "english" or check == "logprobs"]
    assert (report.findings, {x.server_check for x in compared}) == ((), {check})
    assert max(x.server_gap for x in compared) < 1e-3


def test_text_that_splits_a_character_is_no_agreement(sound, server, tokenizer):
    server.gives_logprobs, text = False, "月亮本身并不发光，我们在夜晚看到的月光"
    cut = next(n for n in range(8, 20) if tokenizer.decode(tokenizer.encode(text)[:n]).endswith("\ufffd"))
    with pytest.raises(CannotRunError, match="splits a character"):
        probe(sound, endpoint=server.url, prompt=text, length=cut)


@pytest.mark.parametrize(("check", "longest"), [("logprobs", 1024), ("greedy", 200)])
def test_a_server_that_is_wrong_only_on_long_prompts(check, longest, sound, server):
    server.gives_logprobs, server.is_wrong_at = check == "logprobs", lambda length: length > 100
    report = probe(sound, endpoint=server.url, length=[8, 50, 51, longest])
    expected = f"the checkpoint is sound; the server departs from it at {longest} tokens and agrees up to 51"
    assert (report.ok, report.verdict, rules(report)) == (False, expected, {"server-departs"})


def test_a_server_that_answers_exclamation_marks_on_short_prompts(sound, server):
    def overflow(body):
        if len(body["prompt"]) <= 50:
            return Reply(500, "NaN is not JSON") if body.get("echo") else Reply(body={"choices": [{"text": "!" * 8}]})
        return None

    server.intercept = overflow
    report = probe(sound, endpoint=server.url, length=[8, 50, 51])
    assert report.verdict.endswith("the server departs from it at 8 and 50 tokens and agrees from 51")


@pytest.mark.parametrize("score", [None, float("nan"), float("-inf")])
def test_log_probabilities_that_are_not_finite(score, sound, server):
    choice = {"text": "", "logprobs": {"token_logprobs": [None, -1.0, score, *[-1.0] * 6]}}
    server.intercept = lambda body: Reply(body={"choices": [choice]})
    assert "not finite" in finding(probe(sound, endpoint=server.url, length=8), "server-departs").message


def test_a_fault_near_the_end_of_a_long_prompt_is_not_averaged_away(sound, server):
    def late(body):
        reply = server.complete(body)
        scores = reply["choices"][0]["logprobs"]["token_logprobs"]
        scores[-20:] = [score - 1 for score in scores[-20:]]
        return Reply(body=reply)

    server.intercept = late
    assert not probe(sound, endpoint=server.url, length=400).ok
    assert probe(sound, endpoint=server.url, length=400, server_tolerance=1).ok


def test_the_tolerance_tightens_for_a_model_with_flat_logits(server, tokenizer, tmp_path):
    random = save_dense(fresh_model("llama"), tokenizer, tmp_path / "random")
    server.model = from_pretrained(random)
    assert probe(random, endpoint=server.url, length=50).ok
    scramble(random, "model.layers.0.mlp.down_proj.weight")
    report = probe(random, endpoint=server.url, length=50)
    assert not report.ok and max(x.server_gap for x in report.prompts) < 0.3


def test_a_broken_checkpoint_that_is_served_faithfully_is_the_checkpoints_fault(base, server, tokenizer, tmp_path):
    broken = save_dense(from_pretrained(base), tokenizer, tmp_path / "broken")
    scramble(broken, "lm_head.weight", axis=0)
    server.model = from_pretrained(broken)
    verdict = probe(broken, endpoint=server.url, length=50).verdict
    assert verdict == "the checkpoint is at fault (probe-perplexity); the server agrees with it at 50 tokens"


def test_a_server_that_takes_only_text(sound, server):
    server.intercept = lambda body: None if isinstance(body["prompt"], str) else Reply(422, "not a string")
    report = probe(sound, endpoint=server.url, length=[8, 50])
    assert report.ok and all(x.server_gap < 1e-3 for x in report.prompts)
    server.is_wrong_at = lambda length: True
    assert not probe(sound, endpoint=server.url, length=[8, 50]).ok


def test_prompts_stay_within_the_servers_limit(sound, server):
    server.listing = Reply(body={"data": [{"id": "toy", "max_model_len": 128}]})
    assert {x.tokens for x in probe(sound, endpoint=server.url).prompts} == {8, 50, 51, 120}


@pytest.mark.parametrize("listing", [Reply(body={"data": [{"id": "a"}, {"id": "b"}]}), Reply(404)])
def test_the_model_must_be_named_unless_just_one_is_listed(listing, sound, server):
    server.listing = listing
    with pytest.raises(CannotRunError, match="--served-model"):
        probe(sound, endpoint=server.url, length=8)
    assert probe(sound, endpoint=server.url.removesuffix("/v1"), length=8, served_model="b").ok
    assert (server.requests[-1][0], server.requests[-1][2]["model"]) == ("/v1/completions", "b")


def test_a_busy_server_is_asked_again(sound, server, waits):
    replies = [Reply(503), Reply(429, headers={"Retry-After": "86400"}), Reply(429, headers={"Retry-After": "7"})]
    server.intercept = lambda body: replies.pop() if replies else None
    assert probe(sound, endpoint=server.url, length=8).ok
    assert waits == [7, 30, 4]


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (Reply(429), "429 to 4 attempts"),
        (Reply(400, "too long"), "400: too long"),
        (Reply(307, headers={"Location": "/elsewhere"}), "redirects"),
        (Reply(302, headers={"Location": "/elsewhere"}), "redirects"),
        (Reply(body="<html>"), "not a JSON object"),
        (Reply(body=[]), "not a JSON object"),
        (Reply(body='{"cho', headers={"Content-Length": 99}), "not a JSON object|cannot be reached"),
        (Reply(body={"choices": []}), "has no `choices"),
        (Reply(body={"choices": [{"text": "", "logprobs": {"token_logprobs": [None, -1, -1]}}]}), "one number for"),
        (Reply(body={"choices": [{"text": "", "logprobs": {"token_logprobs": ["x"] * 9}}]}), "one number for"),
        (Reply(body={"choices": [{"text": ""}], "usage": {"prompt_tokens": 9}}), "counts 9 tokens in a prompt of 8"),
    ],
)
def test_a_useless_reply_is_no_verdict(reply, words, sound, server, waits):
    server.intercept = lambda body: reply if isinstance(body["prompt"], list) or reply.status == 400 else None
    with pytest.raises(CannotRunError, match=words):
        probe(sound, endpoint=server.url, length=8)
    assert {path for path, _, _ in server.requests} == {"/v1/models", "/v1/completions"}


def test_a_time_out(sound, server):
    server.intercept = lambda body: server.closing.wait() and Reply()
    with pytest.raises(CannotRunError, match="no answer in 0.2 s. Raise --timeout"):
        probe(sound, endpoint=server.url, length=8, timeout=0.2)


def test_a_server_that_is_not_listening(sound):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        with pytest.raises(CannotRunError, match="cannot be reached"):
            probe(sound, endpoint=f"http://127.0.0.1:{held.getsockname()[1]}/v1", length=8)


@pytest.mark.parametrize("status", [None, 400, 401, 404])
def test_the_key_is_sent_and_never_printed(status, sound, server, monkeypatch, capsys):
    monkeypatch.setenv("GPTQKIT_API_KEY", KEY)
    server.intercept = lambda body: status and Reply(status, f"{KEY} is wrong")
    arguments = ("--endpoint", server.url, "--length", 8, "--format", "json", "--debug")
    code, out, err = command(capsys, "probe", sound, *arguments)
    assert (code, json.loads(out)["ok"]) == ((2, False) if status else (0, True))
    assert {header for _, header, _ in server.requests} == {f"Bearer {KEY}"}
    assert KEY not in out + err


def test_another_services_key_is_not_sent(sound, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    probe(sound, endpoint=server.url, length=8)
    assert {header for _, header, _ in server.requests} == {None}


@pytest.mark.parametrize("form", ["{}", "ftp://{}", f"http://me:{KEY}@{{}}", f"http://{{}}/v1?key={KEY}"])
def test_a_bad_address_is_refused_and_not_repeated(form, sound, server):
    with pytest.raises(CannotRunError, match="--endpoint") as refusal:
        probe(sound, endpoint=form.format(f"127.0.0.1:{server.server_port}"))
    assert KEY not in str(refusal.value) and not server.requests
