"""Judge whether a model's activations and predictions are those of a working model."""

import math
from collections.abc import Callable, Iterator, Sequence

from gptqkit.formats.faults import Fault
from gptqkit.validators.probe.exllama_arithmetic import FLOAT16_MAX
from gptqkit.validators.probe.forward import Site
from gptqkit.validators.probe.predictions import Prediction, share_of_commonest
from gptqkit.validators.probe.records import at_lengths, large
from gptqkit.validators.probe.rules import (
    ACTIVATION_RANGE,
    PROBE_NON_FINITE,
    PROBE_PERPLEXITY,
    PROBE_REPETITION,
    PROBE_UNTRAINED,
)
from gptqkit.validators.rules.skipped import CHECK_SKIPPED

_BROKEN_PERPLEXITY = 1000.0
_FEWEST_TOKENS_JUDGED = 32  # a few unlucky tokens decide the figures of a shorter prompt
_COLLAPSED_REPETITION = 0.9
_FLAT_WITHIN = 2.0  # nats of entropy below a uniform guess
_NEAR_CHANCE = 0.25  # a perplexity above this share of the vocabulary is hardly better than a uniform guess
_MAJORITY = 0.5


def check_activations(predictions: Sequence[Prediction]) -> Iterator[Fault]:
    """Find NaN, infinity, and activations that float16 cannot hold."""
    by_site: dict[Site, list[Prediction]] = {}
    for prediction in predictions:
        if prediction.trace.first_non_finite:
            by_site.setdefault(prediction.trace.first_non_finite, []).append(prediction)
    for site, failed in by_site.items():
        lengths = _lengths(failed)
        message = f"NaN or infinity first appears in {site}, {at_lengths(lengths)}."
        cause = "in an input" if site.is_input else "in an output"
        yield Fault(PROBE_NON_FINITE, message, tensor=site.module, cause=cause, data={"lengths": lengths})

    too_large = [prediction for prediction in predictions if prediction.trace.peak > FLOAT16_MAX]
    if too_large:
        worst = max(too_large, key=lambda prediction: prediction.trace.peak).trace
        lengths = _lengths(too_large)
        message = f"Activations pass float16's {FLOAT16_MAX:,.0f} {at_lengths(lengths)}."
        message += f" The largest is {large(worst.peak)}, in {worst.peak_at}."
        module = worst.peak_at.module if worst.peak_at else None
        yield Fault(ACTIVATION_RANGE, message, tensor=module, data={"lengths": lengths, "peak": worst.peak})


def check_quality(
    predictions: Sequence[Prediction], max_perplexity: float | None, embedding_is_noise: bool
) -> Iterator[Fault]:
    """Judge perplexity and repetition, or say why they cannot be judged."""
    finite = [prediction for prediction in predictions if prediction.finite]
    if not finite:
        return
    if constant := [prediction for prediction in finite if prediction.constant]:
        lengths = _lengths(constant)
        message = f"The logits do not depend on the input, {at_lengths(lengths)}."
        yield Fault(PROBE_REPETITION, message, cause="constant logits", data={"lengths": lengths})
        return
    if any(prediction.prompt.is_random for prediction in finite):
        message = "Perplexity and repetition were not judged: there is no tokenizer, so the prompts are random ids."
        fix = "Copy the base model's tokenizer files into the checkpoint."
        yield Fault(CHECK_SKIPPED, message, fix=fix, cause="no tokenizer for prompts")
        return

    judged = [prediction for prediction in finite if prediction.length >= _FEWEST_TOKENS_JUDGED]
    if max_perplexity is not None:
        yield from _check_given_limit(judged or finite, max_perplexity)
    if not judged:
        message = f"The prompts are too short to vouch for the model: none has {_FEWEST_TOKENS_JUDGED} tokens."
        yield Fault(CHECK_SKIPPED, message, fix="Give a longer text, or a larger --length.", cause="short prompts")
    elif embedding_is_noise and _mostly_like_random_weights(judged):
        best = min(prediction.perplexity for prediction in judged)
        message = f"The model's best perplexity is {large(best)}, with a vocabulary of {judged[0].vocabulary:,}."
        yield Fault(PROBE_UNTRAINED, message, data={"perplexity": best})
    else:
        yield from _check_repetition(judged)
        if max_perplexity is None:
            yield from _check_usual_limit(judged)


def _check_given_limit(predictions: Sequence[Prediction], limit: float) -> Iterator[Fault]:
    """Hold every prompt to --max-perplexity."""
    if over := [prediction for prediction in predictions if prediction.perplexity > limit]:
        worst = max(prediction.perplexity for prediction in over)
        lengths = _lengths(over)
        message = f"Perplexity is up to {large(worst)} {at_lengths(lengths)}, above --max-perplexity {limit:g}."
        yield Fault(PROBE_PERPLEXITY, message, cause="given limit", data={"lengths": lengths, "perplexity": worst})


def _check_usual_limit(predictions: Sequence[Prediction]) -> Iterator[Fault]:
    """Find a perplexity that no working model has."""
    limit = min(_BROKEN_PERPLEXITY, predictions[0].vocabulary * _NEAR_CHANCE)
    if poor := _failing_on_every_text(predictions, lambda prediction: prediction.perplexity > limit):
        best = min(prediction.perplexity for prediction in poor)
        lengths = _lengths(poor)
        message = f"Perplexity is {large(best)} or more {at_lengths(lengths)}."
        message += f" A working model stays far below {limit:,.0f}."
        yield Fault(PROBE_PERPLEXITY, message, cause="usual limit", data={"lengths": lengths, "perplexity": best})


def _check_repetition(predictions: Sequence[Prediction]) -> Iterator[Fault]:
    """Find a model that predicts one token nearly everywhere."""
    if collapsed := _failing_on_every_text(predictions, _has_collapsed):
        token = collapsed[0].commonest_prediction
        lengths = _lengths(collapsed)
        message = (
            f"The model predicts token {token} at {collapsed[0].repetition:.0%} of positions, {at_lengths(lengths)}."
        )
        yield Fault(PROBE_REPETITION, message, cause="one token", data={"lengths": lengths, "token": token})


def _failing_on_every_text(predictions: Sequence[Prediction], fails: Callable[[Prediction], bool]) -> list[Prediction]:
    """The predictions of each length at which all texts fail. A model need not know every language."""
    failing = []
    for length in {prediction.length for prediction in predictions}:
        texts = [prediction for prediction in predictions if prediction.length == length]
        if all(fails(prediction) for prediction in texts):
            failing += texts
    return failing


def _has_collapsed(prediction: Prediction) -> bool:
    """Whether it repeats one token, on a prompt that does not."""
    return prediction.repetition >= _COLLAPSED_REPETITION and share_of_commonest(prediction.prompt.ids) < _MAJORITY


def _mostly_like_random_weights(predictions: Sequence[Prediction]) -> bool:
    like_random = [prediction for prediction in predictions if _is_like_random_weights(prediction)]
    return len(like_random) > len(predictions) * _MAJORITY


def _is_like_random_weights(prediction: Prediction) -> bool:
    """Whether it is no better than chance, and either unsure or, as a tied head makes it, echoing its input."""
    near_chance = prediction.perplexity > prediction.vocabulary * _NEAR_CHANCE
    unsure = prediction.entropy > math.log(prediction.vocabulary) - _FLAT_WITHIN
    echoes = bool((prediction.likeliest == prediction.prompt.ids).mean() > _MAJORITY)
    return near_chance and (unsure or echoes)


def _lengths(predictions: Sequence[Prediction]) -> list[int]:
    return sorted({prediction.length for prediction in predictions})
