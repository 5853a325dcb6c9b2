"""Ask a server about the prompts, and hold its answers against the reference run.

The server goes first. The reference then scores the server's own continuation in its single pass, where generating
would take one pass over the weights for every token.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gptqkit.formats.containers.json_file import Json, as_object
from gptqkit.formats.faults import CannotRunError, Fault
from gptqkit.formats.workers import Workers
from gptqkit.validators.probe.endpoint import DeclinedError, Endpoint, as_score
from gptqkit.validators.probe.predictions import Prediction
from gptqkit.validators.probe.prompts import Prompt
from gptqkit.validators.probe.records import PromptResult, at_lengths
from gptqkit.validators.probe.rules import SERVER_DEPARTS
from gptqkit.validators.rules.skipped import CHECK_SKIPPED

GREEDY_TOKENS = 8
_TOLERANCE = 0.3  # nats a token
_USUAL_SPREAD = 2.0  # of a trained model's logits, at the least
_WINDOW = 32  # tokens; a mean over the whole prompt would hide a fault near its end
_GREEDY_SLACK = 3  # one token's gap varies more than a window's mean does
_CANDIDATES, _CONTEXT = 64, 8
_BROKEN_CHARACTER = "\ufffd"


@dataclass(frozen=True)
class Answer:
    """Either the log-probabilities of the prompt's tokens from the second on, or a greedy continuation."""

    scores: tuple[float, ...] | None = None
    text: str = ""
    continuation: tuple[int, ...] = ()


class Agreement(NamedTuple):
    check: str
    gap: float  # in nats
    agrees: bool


class Server:
    def __init__(self, endpoint: Endpoint, tokenizer: Any, vocabulary: int) -> None:
        self._endpoint, self._tokenizer, self._vocabulary = endpoint, tokenizer, vocabulary
        self._model, self.longest_input = endpoint.served_model()

    def ask_all(self, prompts: Sequence[Prompt], workers: Workers) -> tuple[list[Prompt], list[Answer]]:
        """The prompts as they were sent, and their answers.

        One at a time: a kernel's path depends on how many tokens share the batch.
        """
        sent, answers = list(prompts), []
        with workers.bar("asking the server", len(prompts), "prompt") as advance:
            for index in range(len(sent)):
                try:
                    answers.append(self._ask(sent[index]))
                except DeclinedError:
                    if index or self._tokenizer is None:
                        raise
                    sent = [self._spelled(prompt) for prompt in prompts]
                    answers.append(self._ask(sent[index]))
                advance(1)
        return sent, answers

    def _ask(self, prompt: Prompt) -> Answer:
        return self._scored(prompt) or self._greedy(prompt)

    def _spelled(self, prompt: Prompt) -> Prompt:
        """The nearest prompt that text can carry: a cut may have fallen inside a character."""
        text = self._decode(prompt.ids).rstrip(_BROKEN_CHARACTER)
        ids = tuple(self._tokenizer.encode(text))
        if len(ids) < 2:
            raise CannotRunError(f"{self._endpoint.url} takes only text, and a prompt is too short.", "Raise --length.")
        return replace(prompt, ids=ids, spelled=text)

    def _complete(self, prompt: Prompt, **options: object) -> Json:
        body = {"model": self._model, "prompt": prompt.spelled or list(prompt.ids), "temperature": 0, **options}
        reply = self._endpoint.request("completions", body)
        choices, counted = reply.get("choices"), as_object(reply.get("usage")).get("prompt_tokens")
        choice = as_object(choices[0]) if isinstance(choices, list) and choices else {}
        if not isinstance(choice.get("text"), str):
            raise self._endpoint.malformed("completions", "has no `choices[0].text`")
        if type(counted) is int and counted not in (0, len(prompt.ids)):
            message = f"{self._endpoint.url} counts {counted} tokens in a prompt of {len(prompt.ids)}."
            raise CannotRunError(message, "It must not add to or cut a prompt. Check its limit, or use --length.")
        if prompt.spelled and not counted:
            raise self._endpoint.malformed("completions", "has no `usage.prompt_tokens` to show how it read the text")
        return choice

    def _scored(self, prompt: Prompt) -> Answer | None:
        try:
            choice = self._complete(prompt, max_tokens=1, echo=True, logprobs=1)
        except DeclinedError:  # also the answer of a server that cannot put its NaNs into JSON
            return None
        listed = as_object(choice.get("logprobs")).get("token_logprobs")
        if not isinstance(listed, list) or len(listed) <= 1:
            return None
        scores = [score for score in map(as_score, listed[1 : len(prompt.ids)]) if score is not None]
        if len(scores) != len(prompt.ids) - 1 or len(listed) > len(prompt.ids) + 1:
            raise self._endpoint.malformed("completions", "does not have one number for each token of the prompt")
        return Answer(tuple(scores))

    def _greedy(self, prompt: Prompt) -> Answer:
        try:
            # Servers take a default penalty from generation_config.json, and strict ones refuse the key.
            choice = self._complete(prompt, max_tokens=GREEDY_TOKENS, repetition_penalty=1.0)
        except DeclinedError:
            choice = self._complete(prompt, max_tokens=GREEDY_TOKENS)
        if self._tokenizer is None:
            message = f"{self._endpoint.url} gives only text, and the checkpoint has no tokenizer to read it with."
            raise CannotRunError(message, "Copy the base model's tokenizer files into the checkpoint.")
        text, before = choice["text"], self._decode(prompt.ids[-_CONTEXT:])
        # Encoded after some context, since a tokenizer may put a space before the start of a text.
        lead, joined, alone = (
            self._tokenizer.encode(each, add_special_tokens=False) for each in (before, before + text, text)
        )
        ids = joined[len(lead) :] if joined[: len(lead)] == lead else alone
        return Answer(None, text, tuple(token for token in ids[: GREEDY_TOKENS - 1] if token < self._vocabulary))

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def compare(self, answer: Answer, prediction: Prediction, tolerance: float | None) -> Agreement | None:
        """None if the answer shows nothing either way."""
        if tolerance is None:  # where the logits are nearly flat, even a wrong answer is near
            tolerance = _TOLERANCE * min(max(prediction.spread / _USUAL_SPREAD, 0.01), 1)
        if answer.scores is None:
            gap = self._greedy_gap(answer, prediction)
            return None if gap is None else Agreement("greedy", gap, gap <= tolerance * _GREEDY_SLACK)
        gaps, window = np.abs(np.array(answer.scores) - prediction.scores), min(_WINDOW, len(answer.scores))
        gap = float(np.convolve(gaps, np.full(window, 1 / window), "valid").max())
        return Agreement("logprobs", gap, gap <= tolerance)

    def _greedy_gap(self, answer: Answer, prediction: Prediction) -> float | None:
        """The most by which a token of the server's falls short of the reference's likeliest."""
        rows, worst = prediction.distributions[-len(answer.continuation) - 1 :], 0.0
        context, rest = list(prediction.prompt.ids[-_CONTEXT:]), answer.text
        for step, (row, token) in enumerate(zip(rows, answer.continuation or (None,), strict=False)):
            gaps = row.max() - row
            # Text does not say which tokens made it, so take the likeliest that fits.
            likely = row.topk(min(_CANDIDATES, len(row))).indices.tolist()
            fitting = next((x for x in likely if _could_begin(self._piece(context, x), rest)), token)
            if fitting is None:
                return math.inf
            piece = self._piece(context, fitting)
            if piece == _BROKEN_CHARACTER:  # text cannot show which part of a character a token was
                return worst if step else None
            if fitting != token or not piece or not rest.startswith(piece):
                # The reference ran on other tokens from here on, and has nothing to say of the rest.
                return max(worst, float(gaps[fitting]))
            worst, context, rest = max(worst, float(gaps[fitting])), [*context, fitting], rest[len(piece) :]
        return worst

    def _piece(self, context: list[int], token: int) -> str:
        """What a token adds. Empty for a special token, and the replacement mark for part of a character."""
        before, after = self._decode(context), self._decode([*context, token])
        whole = _BROKEN_CHARACTER not in before[-1:] + after[len(before) :]
        return after[len(before) :] if whole else _BROKEN_CHARACTER


def _could_begin(piece: str, text: str) -> bool:
    if piece == _BROKEN_CHARACTER:
        return not text.lstrip()[:1].isascii() or not text
    # Servers drop special tokens, and some drop the first space.
    return text.startswith(piece) or (bool(piece.strip()) and text.lstrip().startswith(piece.lstrip()))


def server_clause(results: Sequence[PromptResult]) -> str:
    """As in "the server departs from it at 1024 tokens and agrees up to 51"."""
    departs = {x.tokens for x in results if x.server_agrees is False}
    agrees = {x.tokens for x in results if x.server_agrees} - departs
    if not departs:
        return f"the server agrees with it {at_lengths(agrees)}" if agrees else "the server was not compared"
    clause = f"the server departs from it {at_lengths(departs)}"
    if not agrees:
        return clause
    if max(agrees) < min(departs):
        return f"{clause} and agrees up to {max(agrees)}"
    if min(agrees) > max(departs):
        return f"{clause} and agrees from {min(agrees)}"
    return f"{clause} and agrees {at_lengths(agrees).removesuffix(' tokens')}"


def check_server(results: Sequence[PromptResult]) -> Iterator[Fault]:
    compared = {x.tokens for x in results if x.server_check}
    if unknown := {x.tokens for x in results if not x.first_non_finite} - compared:
        message = f"The server was not compared {at_lengths(unknown)}: it gives only text, which splits a character."
        fix = "Give English text, or have the server return log-probabilities."
        if not compared:
            raise CannotRunError(message, fix)
        yield Fault(CHECK_SKIPPED, message, fix=fix)
    if departing := [x for x in results if x.server_agrees is False]:
        worst = max(departing, key=lambda x: math.inf if x.server_gap is None else x.server_gap)
        if worst.server_check == "greedy":
            size = "far" if worst.server_gap is None else f"{worst.server_gap:.2f} nats"
            evidence = f"it chose a token that is {size} less likely than the reference's choice"
        elif worst.server_gap is None:
            evidence = "its log-probabilities are not finite"
        else:
            evidence = f"its log-probabilities are off by {worst.server_gap:.2f} nats a token"
        where = at_lengths(x.tokens for x in departing)
        yield Fault(SERVER_DEPARTS, f"The server departs {where}. On {worst.text} at {worst.tokens}, {evidence}.")
