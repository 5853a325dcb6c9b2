"""Score a server's greedy continuation, which comes as text alone, by the reference's distributions."""

import math
from typing import Any

from gptqkit.validators.probe.completions import CONTEXT_TOKENS, Answer
from gptqkit.validators.probe.predictions import Prediction
from gptqkit.validators.probe.prompts import BROKEN_CHARACTER, decode

_CANDIDATES = 64  # how many of the likeliest tokens are tried against the text


def greedy_gap(tokenizer: Any, answer: Answer, prediction: Prediction) -> float | None:
    """The most nats by which a token of the server's falls short of the reference's likeliest.

    None if the text shows nothing either way.
    """
    distributions = prediction.distributions[-len(answer.continuation) - 1 :]
    tokens_run = answer.continuation or (None,)  # an empty answer is still a choice, of a special token
    context = list(prediction.prompt.ids[-CONTEXT_TOKENS:])
    remaining = answer.text
    worst = 0.0
    for step, (distribution, token_run) in enumerate(zip(distributions, tokens_run, strict=False)):
        token = _likeliest_that_fits(tokenizer, distribution, context, remaining)
        if token is None:
            token = token_run
        if token is None:
            return math.inf
        added = _text_added(tokenizer, context, token)
        if added == BROKEN_CHARACTER:  # text cannot show which part of a character a token was
            return worst if step else None
        worst = max(worst, float(distribution.max() - distribution[token]))
        if token != token_run or not added or not remaining.startswith(added):
            break  # the reference ran on other tokens from here on, and has nothing to say of the rest
        context.append(token)
        remaining = remaining.removeprefix(added)
    return worst


def _likeliest_that_fits(tokenizer: Any, distribution: Any, context: list[int], text: str) -> int | None:
    """Text does not say which tokens made it, so the server gets the benefit of the doubt."""
    candidates: list[int] = distribution.topk(min(_CANDIDATES, len(distribution))).indices.tolist()
    for token in candidates:
        if _could_begin(_text_added(tokenizer, context, token), text):
            return token
    return None


def _text_added(tokenizer: Any, context: list[int], token: int) -> str:
    """What a token adds. Empty for a special token, and the replacement mark for part of a character."""
    before = decode(tokenizer, context)
    added = decode(tokenizer, [*context, token])[len(before) :]
    if before.endswith(BROKEN_CHARACTER) or BROKEN_CHARACTER in added:
        return BROKEN_CHARACTER
    return added


def _could_begin(added: str, text: str) -> bool:
    """Whether a server's text could start with a token that adds this."""
    if added == BROKEN_CHARACTER:
        first_character = text.lstrip()[:1]
        return not text or not first_character.isascii()
    if text.startswith(added):  # always true of a special token, which servers drop
        return True
    # Some servers drop the first space.
    return bool(added.strip()) and text.lstrip().startswith(added.lstrip())
