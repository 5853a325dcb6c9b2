"""Ask a server about the prompts, through its completions route.

The server goes first. The reference then scores the server's own continuation in its single pass, where generating
would take one pass over the weights for every token.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from gptqkit.formats.containers.json_file import Json, as_object
from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.workers import Workers
from gptqkit.validators.probe.endpoint import DeclinedError, Endpoint
from gptqkit.validators.probe.prompts import BROKEN_CHARACTER, SHORTEST_PROMPT, Prompt, decode

GREEDY_TOKENS = 8  # asked of a server that gives no log-probabilities
CONTEXT_TOKENS = 8  # enough of a prompt's end to tokenize what follows it
_ROUTE = "completions"


@dataclass(frozen=True)
class Answer:
    """Either the log-probabilities of the prompt's tokens from the second on, or a greedy continuation."""

    scores: tuple[float, ...] | None = None
    text: str = ""
    continuation: tuple[int, ...] = ()  # `text` as tokens


@dataclass(frozen=True)
class Transcript:
    """The prompts as they were sent, and the answer to each."""

    prompts: list[Prompt]
    answers: list[Answer]


class Server:
    """A running server. It is asked for as much as it gives: token ids before text, log-probabilities before tokens."""

    def __init__(self, endpoint: Endpoint, tokenizer: Any, vocabulary: int) -> None:
        served = endpoint.served_model()
        self.longest_input = served.longest_input
        self.tokenizer = tokenizer
        self._endpoint = endpoint
        self._model = served.name
        self._vocabulary = vocabulary

    def ask_all(self, prompts: Sequence[Prompt], workers: Workers) -> Transcript:
        """Send the prompts one at a time, since a kernel's path depends on how many tokens share the batch."""
        sent = list(prompts)
        with workers.bar("asking the server", len(sent), "prompt") as advance:
            try:
                answers = [self._ask(sent[0])]
            except DeclinedError:  # perhaps it takes no token ids
                if self.tokenizer is None:
                    raise
                sent = [self._as_text(prompt) for prompt in prompts]
                answers = [self._ask(sent[0])]
            advance(1)
            for prompt in sent[1:]:
                answers.append(self._ask(prompt))
                advance(1)
        return Transcript(sent, answers)

    def _ask(self, prompt: Prompt) -> Answer:
        return self._scored(prompt) or self._greedy(prompt)

    def _as_text(self, prompt: Prompt) -> Prompt:
        """The nearest prompt that text can carry: a cut may have fallen inside a character."""
        text = decode(self.tokenizer, prompt.ids).rstrip(BROKEN_CHARACTER)
        ids = tuple(self.tokenizer.encode(text))
        if len(ids) < SHORTEST_PROMPT:
            raise CannotRunError(f"{self._endpoint.url} takes only text, and a prompt is too short.", "Raise --length.")
        return replace(prompt, ids=ids, text=text)

    def _complete(self, prompt: Prompt, **options: object) -> Json:
        """The first choice of a completion, once it is clear that the server read the prompt as it was meant."""
        body = {"model": self._model, "prompt": prompt.text or list(prompt.ids), "temperature": 0, **options}
        reply = self._endpoint.request(_ROUTE, body)
        choices = reply.get("choices")
        choice = as_object(choices[0]) if isinstance(choices, list) and choices else {}
        if not isinstance(choice.get("text"), str):
            raise self._endpoint.malformed(_ROUTE, "has no `choices[0].text`")
        counted = as_object(reply.get("usage")).get("prompt_tokens")
        if type(counted) is int and counted not in (0, len(prompt.ids)):
            message = f"{self._endpoint.url} counts {counted} tokens in a prompt of {len(prompt.ids)}."
            raise CannotRunError(message, "It must not add to or cut a prompt. Check its limit, or use --length.")
        if prompt.text and not counted:
            raise self._endpoint.malformed(_ROUTE, "has no `usage.prompt_tokens` to show how it read the text")
        return choice

    def _scored(self, prompt: Prompt) -> Answer | None:
        """The server's log-probabilities of the prompt's own tokens, or None if it gives none."""
        try:
            choice = self._complete(prompt, max_tokens=1, echo=True, logprobs=1)
        except DeclinedError:  # also the answer of a server that cannot put its NaNs into JSON
            return None
        listed = as_object(choice.get("logprobs")).get("token_logprobs")
        if not isinstance(listed, list) or len(listed) <= 1:
            return None
        # Nothing predicts the first token, and the one generated token may follow the last.
        length = len(prompt.ids)
        scores = [score for score in map(_as_score, listed[1:length]) if score is not None]
        if len(scores) != length - 1 or len(listed) > length + 1:
            raise self._endpoint.malformed(_ROUTE, "does not have one number for each token of the prompt")
        return Answer(scores=tuple(scores))

    def _greedy(self, prompt: Prompt) -> Answer:
        """The server's likeliest continuation of the prompt."""
        try:
            # Servers take a default penalty from generation_config.json, and strict ones refuse the key.
            choice = self._complete(prompt, max_tokens=GREEDY_TOKENS, repetition_penalty=1.0)
        except DeclinedError:
            choice = self._complete(prompt, max_tokens=GREEDY_TOKENS)
        if self.tokenizer is None:
            message = f"{self._endpoint.url} gives only text, and the checkpoint has no tokenizer to read it with."
            raise CannotRunError(message, "Copy the base model's tokenizer files into the checkpoint.")
        ids = self._encode_after(prompt, choice["text"])[: GREEDY_TOKENS - 1]
        return Answer(text=choice["text"], continuation=tuple(token for token in ids if token < self._vocabulary))

    def _encode_after(self, prompt: Prompt, text: str) -> Sequence[int]:
        """Tokenize a continuation after some context, since a tokenizer may put a space before the start of a text."""
        context = decode(self.tokenizer, prompt.ids[-CONTEXT_TOKENS:])
        context_ids = self._encode(context)
        joined_ids = self._encode(context + text)
        if joined_ids[: len(context_ids)] == context_ids:
            return joined_ids[len(context_ids) :]
        return self._encode(text)

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))


def _as_score(value: object) -> float | None:
    """A log-probability, or None if the value is no number. JSON has no NaN, so servers write null for one."""
    if value is None:
        return math.nan
    if type(value) not in (int, float):
        return None
    return float(str(value))  # by way of text, an integer of any size becomes infinity and raises nothing
