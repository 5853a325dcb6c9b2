"""Reduce logits to what a probe reports, and judge whether the model predicts as a working one does."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gptqkit.formats.dtypes import Array
from gptqkit.formats.faults import Fault
from gptqkit.validators.probe.exllama_arithmetic import FLOAT16_MAX
from gptqkit.validators.probe.prompts import RANDOM_IDS, Prompt
from gptqkit.validators.probe.records import at_lengths, large
from gptqkit.validators.probe.reference import Trace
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
_COLLAPSED = 0.9
_FLAT_WITHIN = 2.0  # nats of entropy below a uniform guess
_ROWS = 32  # a block of logits that stays in the cache


@dataclass(frozen=True)
class Prediction:
    """One prompt's. `scores` are the log-probabilities of its tokens from the second on."""

    prompt: Prompt
    trace: Trace
    scores: Array
    top: Array  # the likeliest token after each of the prompt's
    entropy: float  # the mean over a sample of positions
    spread: float  # the standard deviation of the logits, likewise
    vocabulary: int
    constant: bool  # the logits are the same at every position
    # From the prompt's last position on, or from its first if there is a base to compare with.
    distributions: Any

    @classmethod
    def of(cls, prompt: Prompt, trace: Trace, logits: Any, keep_all: bool) -> "Prediction":
        """Overwrites `logits`."""
        length, top = len(prompt.ids), []
        for block in logits.split(_ROWS):
            block.copy_(block.log_softmax(-1))
            top.append(block.numpy().argmax(axis=1))
        scores = logits[torch.arange(length - 1), torch.tensor(prompt.ids[1:])].double().numpy()
        sample = logits[: length : max(length // _ROWS, 1)]
        return cls(
            prompt,
            trace,
            scores,
            np.concatenate(top)[:length],
            float(torch.special.entr(sample.exp()).sum(-1).mean()),
            float(sample.nan_to_num(neginf=-100).std(-1).mean()),
            logits.shape[1],
            bool((sample - sample[0]).abs().max() < 1e-4) and len(set(prompt.ids)) > 1,
            logits if keep_all else logits[length - 1 :].clone(),
        )

    @property
    def length(self) -> int:
        return len(self.prompt.ids)

    @property
    def finite(self) -> bool:
        return self.trace.first_non_finite is None

    @property
    def perplexity(self) -> float:
        return math.exp(min(-float(self.scores.mean()), 700))

    @property
    def repetition(self) -> float:
        return _commonest(self.top.tolist())[1]

    @property
    def collapsed(self) -> bool:
        return self.repetition >= _COLLAPSED and _commonest(self.prompt.ids)[1] < 0.5

    @property
    def chance(self) -> float:
        """The perplexity above which it is hardly better than a uniform guess."""
        return self.vocabulary / 4

    @property
    def like_random_weights(self) -> bool:
        """No better than chance, and either unsure or, as a tied head makes it, echoing its input."""
        flat = self.entropy > math.log(self.vocabulary) - _FLAT_WITHIN
        echoes = (self.top == self.prompt.ids).mean() > 0.5
        return self.perplexity > self.chance and bool(flat or echoes)

    def divergence_from(self, base_logits: Any) -> tuple[float, float]:
        """The mean KL(base || this) in nats, and the share of positions with the same likeliest token."""
        total, same = 0.0, 0
        shared = min(self.vocabulary, base_logits.shape[1])  # one may be padded with rows that no token has
        for ours, theirs in zip(self.distributions[: self.length].split(_ROWS), base_logits.split(_ROWS), strict=True):
            ours, theirs = ours[:, :shared].log_softmax(-1), theirs[:, :shared].log_softmax(-1)
            total += float((theirs.exp() * (theirs - ours)).nansum())  # NaN only for a token that both rule out
            same += int((ours.numpy().argmax(axis=1) == theirs.numpy().argmax(axis=1)).sum())
        return max(total / self.length, 0.0), same / self.length


def _commonest(tokens: Sequence[int]) -> tuple[int, float]:
    ((token, count),) = Counter(tokens).most_common(1)
    return token, count / len(tokens)


def check_activations(predictions: Sequence[Prediction]) -> Iterator[Fault]:
    for place in dict.fromkeys(x.trace.first_non_finite for x in predictions if not x.finite):
        lengths = at_lengths(x.length for x in predictions if x.trace.first_non_finite == place)
        yield Fault(PROBE_NON_FINITE, f"NaN or infinity first appears in {place}, {lengths}.", tensor=_module(place))
    if beyond := [x for x in predictions if x.trace.peak > FLOAT16_MAX]:
        worst = max((x.trace for x in beyond), key=lambda trace: trace.peak)
        message = f"Activations pass float16's {FLOAT16_MAX:,.0f} {at_lengths(x.length for x in beyond)}."
        message += f" The largest is {large(worst.peak)}, in {worst.peak_at}."
        yield Fault(ACTIVATION_RANGE, message, tensor=_module(worst.peak_at))


def _module(place: str | None) -> str | None:
    return place and place.rpartition(" ")[2]


def check_quality(predictions: Sequence[Prediction], max_perplexity: float | None, fresh: bool) -> Iterator[Fault]:
    """`fresh` says that the embedding shows no sign of training."""
    finite = [x for x in predictions if x.finite]
    if constant := [x for x in finite if x.constant]:
        yield Fault(PROBE_REPETITION, f"The logits do not depend on the input, {_where(constant)}.")
    elif any(x.prompt.text == RANDOM_IDS for x in finite):
        message = "Perplexity and repetition were not judged: there is no tokenizer, so the prompts are random ids."
        yield Fault(CHECK_SKIPPED, message, fix="Copy the base model's tokenizer files into the checkpoint.")
    elif finite:
        judged = [x for x in finite if x.length >= _FEWEST_TOKENS_JUDGED]
        over = [x for x in judged or finite if max_perplexity is not None and x.perplexity > max_perplexity]
        if over:
            worst = max(x.perplexity for x in over)
            message = f"Perplexity is up to {large(worst)} {_where(over)}, above --max-perplexity {max_perplexity:g}."
            yield Fault(PROBE_PERPLEXITY, message)
        if judged:
            yield from _check_long_prompts(judged, max_perplexity is None, fresh)
        else:
            message = f"The prompts are too short to vouch for the model: none has {_FEWEST_TOKENS_JUDGED} tokens."
            yield Fault(CHECK_SKIPPED, message, fix="Give a longer text, or a larger --length.")


def _check_long_prompts(predictions: Sequence[Prediction], judge_perplexity: bool, fresh: bool) -> Iterator[Fault]:
    if fresh and 2 * sum(x.like_random_weights for x in predictions) > len(predictions):
        best = min(x.perplexity for x in predictions)
        message = f"Its best perplexity is {large(best)}, with a vocabulary of {predictions[0].vocabulary:,}."
        yield Fault(PROBE_UNTRAINED, message)
        return
    # A model need not know every language, so a length fails only if all its texts do.
    alike = [[x for x in predictions if x.length == length] for length in {x.length for x in predictions}]
    if collapsed := [x for texts in alike if all(x.collapsed for x in texts) for x in texts]:
        token, share = _commonest(collapsed[0].top.tolist())
        yield Fault(PROBE_REPETITION, f"It predicts token {token} at {share:.0%} of positions, {_where(collapsed)}.")
    limit = min(_BROKEN_PERPLEXITY, predictions[0].chance)
    poor = [x for texts in alike if all(x.perplexity > limit for x in texts) for x in texts]
    if poor and judge_perplexity:
        message = f"Perplexity is {large(min(x.perplexity for x in poor))} or more {_where(poor)}."
        yield Fault(PROBE_PERPLEXITY, f"{message} A working model stays far below {limit:,.0f}.")


def _where(predictions: Sequence[Prediction]) -> str:
    return at_lengths(x.length for x in predictions)
