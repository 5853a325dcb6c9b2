"""Reduce a prompt's logits to the figures that a probe reports and judges."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gptqkit.formats.dtypes import Array
from gptqkit.validators.probe.forward import Trace
from gptqkit.validators.probe.prompts import Prompt

_BLOCK_ROWS = 32  # a block of logits that stays in the cache
_SAMPLED_POSITIONS = 32
_SAME_WITHIN = 1e-4  # nats
_RULED_OUT = -100  # stands for a log-probability of minus infinity
_LARGEST_EXPONENT = 700  # math.exp overflows a little above this


@dataclass(frozen=True)
class Divergence:
    """How far predictions are from a base's, as means over `tokens` positions."""

    kl: float  # KL(base || checkpoint), in nats
    top1_agreement: float  # the share of positions with the same likeliest token
    tokens: int


@dataclass(frozen=True)
class Prediction:
    """What the model predicted along one prompt."""

    prompt: Prompt
    trace: Trace
    scores: Array  # the log-probabilities of the prompt's tokens, from the second on
    likeliest: Array  # the likeliest token after each of the prompt's
    entropy: float  # the mean over a sample of positions
    spread: float  # the standard deviation of the logits, likewise
    vocabulary: int
    constant: bool  # the logits are the same at every position, though the tokens are not
    distributions: Any  # log-probabilities, [positions, vocabulary]

    @classmethod
    def of(cls, prompt: Prompt, trace: Trace, logits: Any, keep_all: bool) -> "Prediction":
        """Reduce `logits`, which are overwritten to save memory.

        The distributions are kept from the prompt's last position on, or with `keep_all` from its first.
        """
        length = len(prompt.ids)
        likeliest = []
        for block in logits.split(_BLOCK_ROWS):
            block.copy_(block.log_softmax(-1))
            likeliest.append(block.numpy().argmax(axis=1))
        distributions = logits

        next_tokens = torch.tensor(prompt.ids[1:])
        stride = max(length // _SAMPLED_POSITIONS, 1)
        sample = distributions[:length:stride]
        same_everywhere = bool((sample - sample[0]).abs().max() < _SAME_WITHIN)
        return cls(
            prompt=prompt,
            trace=trace,
            scores=distributions[torch.arange(length - 1), next_tokens].double().numpy(),
            likeliest=np.concatenate(likeliest)[:length],
            entropy=float(torch.special.entr(sample.exp()).sum(-1).mean()),
            spread=float(sample.nan_to_num(neginf=_RULED_OUT).std(-1).mean()),
            vocabulary=distributions.shape[1],
            constant=same_everywhere and len(set(prompt.ids)) > 1,
            distributions=distributions if keep_all else distributions[length - 1 :].clone(),
        )

    @property
    def length(self) -> int:
        return len(self.prompt.ids)

    @property
    def finite(self) -> bool:
        return self.trace.first_non_finite is None

    @property
    def perplexity(self) -> float:
        return math.exp(min(-float(self.scores.mean()), _LARGEST_EXPONENT))

    @property
    def commonest_prediction(self) -> int:
        return int(Counter(self.likeliest.tolist()).most_common(1)[0][0])

    @property
    def repetition(self) -> float:
        """The share of positions that predict the commonest prediction."""
        return share_of_commonest(self.likeliest.tolist())

    def divergence_from(self, base_logits: Any) -> Divergence:
        """Compare with a base's logits for the same prompt. Needs the distributions of `keep_all`."""
        shared = min(self.vocabulary, base_logits.shape[1])  # one may be padded with rows that no token has
        our_blocks = self.distributions[: self.length].split(_BLOCK_ROWS)
        total_kl = 0.0
        agreeing = 0
        for our_block, base_block in zip(our_blocks, base_logits.split(_BLOCK_ROWS), strict=True):
            ours = our_block[:, :shared].log_softmax(-1)
            theirs = base_block[:, :shared].log_softmax(-1)
            total_kl += float((theirs.exp() * (theirs - ours)).nansum())  # NaN only for a token that both rule out
            agreeing += int(np.count_nonzero(ours.numpy().argmax(axis=1) == theirs.numpy().argmax(axis=1)))
        return Divergence(max(total_kl / self.length, 0.0), agreeing / self.length, self.length)


def share_of_commonest(tokens: Sequence[int]) -> float:
    return max(Counter(tokens).values()) / len(tokens)
