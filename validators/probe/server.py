"""`--endpoint`: hold a server's answers against the reference run."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from gptqkit.formats.faults import CannotRunError, Fault
from gptqkit.validators.probe.completions import Answer, Server
from gptqkit.validators.probe.greedy import greedy_gap
from gptqkit.validators.probe.predictions import Prediction
from gptqkit.validators.probe.records import at_lengths, in_words
from gptqkit.validators.probe.rules import SERVER_DEPARTS
from gptqkit.validators.rules.skipped import CHECK_SKIPPED

_TOLERANCE = 0.3  # nats a token
_USUAL_SPREAD = 2.0  # of a trained model's logits, at the least
_LEAST_SHARE_OF_TOLERANCE = 0.01
_WINDOW = 32  # tokens; a mean over the whole prompt would hide a fault near its end
_GREEDY_SLACK = 3  # one token's gap varies more than a window's mean does


@dataclass(frozen=True)
class Agreement:
    """How near the server's answer to one prompt is to the reference."""

    prompt: str  # its name
    length: int
    check: Literal["logprobs", "greedy"]
    gap: float  # in nats
    agrees: bool


@dataclass(frozen=True)
class ServerOutcome:
    """The server against the reference. A prompt that could not be compared has None."""

    by_prompt: tuple[Agreement | None, ...]
    faults: tuple[Fault, ...]
    clause: str  # for the report's verdict


def judge_server(
    server: Server, answers: Sequence[Answer], predictions: Sequence[Prediction], tolerance: float | None
) -> ServerOutcome:
    """Compare each answer with its prediction. Raises CannotRunError if the server's text allows no comparison."""
    by_prompt = []
    for answer, prediction in zip(answers, predictions, strict=True):
        by_prompt.append(_compare(server.tokenizer, answer, prediction, tolerance))
    compared = [agreement for agreement in by_prompt if agreement]
    faults = (*_check_coverage(compared, predictions), *_check_departures(compared))
    return ServerOutcome(tuple(by_prompt), faults, _clause(compared))


def _compare(tokenizer: Any, answer: Answer, prediction: Prediction, tolerance: float | None) -> Agreement | None:
    """Measure one answer's gap. None if the answer or the prediction shows nothing either way."""
    if not prediction.finite:
        return None
    if tolerance is None:
        tolerance = _default_tolerance(prediction)
    name = prediction.prompt.name
    if answer.scores is not None:
        mean_gap = _largest_mean_gap(answer.scores, prediction)
        return Agreement(name, prediction.length, "logprobs", mean_gap, mean_gap <= tolerance)
    gap = greedy_gap(tokenizer, answer, prediction)
    if gap is None:
        return None
    return Agreement(name, prediction.length, "greedy", gap, gap <= tolerance * _GREEDY_SLACK)


def _default_tolerance(prediction: Prediction) -> float:
    """Tighter where the logits are nearly flat, since there even a wrong answer is near."""
    share = max(prediction.spread / _USUAL_SPREAD, _LEAST_SHARE_OF_TOLERANCE)
    return _TOLERANCE * min(share, 1)


def _largest_mean_gap(scores: Sequence[float], prediction: Prediction) -> float:
    """The mean difference of the log-probabilities, in the window of tokens where it is largest."""
    gaps = np.abs(np.array(scores) - prediction.scores)
    window = min(_WINDOW, len(scores))
    return float(np.convolve(gaps, np.full(window, 1 / window), "valid").max())


def _check_coverage(compared: Sequence[Agreement], predictions: Sequence[Prediction]) -> Iterator[Fault]:
    """Name the lengths at which the reference ran and no answer could be held against it."""
    lengths_run = {prediction.length for prediction in predictions if prediction.finite}
    missed = lengths_run - {agreement.length for agreement in compared}
    if not missed:
        return
    message = f"The server was not compared {at_lengths(missed)}: it gives only text, which splits a character."
    fix = "Give English text, or have the server return log-probabilities."
    if not compared:
        raise CannotRunError(message, fix)
    yield Fault(CHECK_SKIPPED, message, fix=fix, cause="server not compared", data={"lengths": sorted(missed)})


def _check_departures(compared: Sequence[Agreement]) -> Iterator[Fault]:
    """One fault for all the prompts on which the server departs, which describes the worst."""
    departing = [agreement for agreement in compared if not agreement.agrees]
    if not departing:
        return
    worst = max(departing, key=lambda agreement: math.inf if math.isnan(agreement.gap) else agreement.gap)
    lengths = sorted({agreement.length for agreement in departing})
    message = f"The server departs {at_lengths(lengths)}. On {worst.prompt} at {worst.length}, {_describe(worst)}."
    yield Fault(SERVER_DEPARTS, message, cause=worst.check, data={"lengths": lengths, "gap": worst.gap})


def _describe(departure: Agreement) -> str:
    is_finite = math.isfinite(departure.gap)
    if departure.check == "greedy":
        size = f"{departure.gap:.2f} nats" if is_finite else "far"
        return f"it chose a token that is {size} less likely than the reference's choice"
    if not is_finite:
        return "its log-probabilities are not finite"
    return f"its log-probabilities are off by {departure.gap:.2f} nats a token"


def _clause(compared: Sequence[Agreement]) -> str:
    """Sum up the comparison, as in "the server departs from it at 1024 tokens and agrees up to 51"."""
    if not compared:
        return "the server was not compared"
    departs = {agreement.length for agreement in compared if not agreement.agrees}
    agrees = {agreement.length for agreement in compared} - departs
    if not departs:
        return f"the server agrees with it {at_lengths(agrees)}"
    clause = f"the server departs from it {at_lengths(departs)}"
    if not agrees:
        return clause
    if max(agrees) < min(departs):
        return f"{clause} and agrees up to {max(agrees)}"
    if min(agrees) > max(departs):
        return f"{clause} and agrees from {min(agrees)}"
    return f"{clause} and agrees at {in_words(agrees)}"
