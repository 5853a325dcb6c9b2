"""Work out how an MLP's hidden channels were reordered, padded or rescaled.

Nothing is taken from a receipt. A mapping is guessed from the two down projections. It holds only if undoing it makes
the down projection, and every module that feeds it, equal to the original: mlp.py checks that.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gptqkit.formats.dtypes import Array, widened
from gptqkit.formats.layer import Layer, inverse, is_shuffled, sorting_order
from gptqkit.formats.rewrite_kinds import RewriteKind
from gptqkit.validators.proof.matrix import Matrix


@dataclass(frozen=True)
class ChannelMap:
    """How the rewritten MLP's hidden channels derive from the original's.

    In its methods, `copies` is how often a feeder's outputs hold the channels: twice in a fused gate_up_proj.
    """

    position: Array  # where each original channel lies in the rewritten MLP
    width: int  # of the rewritten MLP
    folded: bool
    factors: Array | None = None  # for each original channel, the power of two that down was multiplied by

    @property
    def rewrites(self) -> tuple[RewriteKind, ...]:
        kinds = []
        if self.folded:
            kinds.append(RewriteKind.FOLD)
        if self.width > len(self.position):
            kinds.append(RewriteKind.PAD)
        if self.factors is not None:
            kinds.append(RewriteKind.RESCALE)
        return tuple(kinds)

    def kept(self, copies: int = 1) -> Array:
        """The rewritten channels that are the original ones, in the original order."""
        return self._in_every_copy(self.position, copies)

    def padding(self, copies: int = 1) -> Array:
        """The rewritten channels that were added."""
        return self._in_every_copy(np.arange(len(self.position), self.width), copies)

    def up_factors(self, copies: int) -> Array | None:
        """What restores each output of the up projection. A gate is not linear, so its half must be unscaled."""
        if self.factors is None:
            return None
        gate_halves = [np.ones_like(self.factors)] * (copies - 1)
        factors: Array = np.concatenate([*gate_halves, self.factors])
        return factors

    def _in_every_copy(self, channels: Array, copies: int) -> Array:
        return np.concatenate([channels + copy * self.width for copy in range(copies)])


class Candidate(NamedTuple):
    """A mapping, with the rewritten down projection as it is once the mapping is undone."""

    mapping: ChannelMap
    restored: Matrix


def candidates(
    original: Matrix, rewritten: Matrix, original_width: int, rewritten_width: int, gated: bool
) -> Iterator[Candidate]:
    """Each mapping that could have made one down projection from the other, the likeliest first."""
    if rewritten_width < original_width:
        return
    mappings = []
    if (order := _act_order(original)) is not None and _act_order(rewritten) is None:
        mappings.append(ChannelMap(inverse(order), rewritten_width, folded=True))
    mappings.append(ChannelMap(np.arange(original_width), rewritten_width, folded=False))
    for mapping in mappings:
        candidate = Candidate(mapping, rewritten.inputs(mapping.position) if mapping.rewrites else rewritten)
        if gated:  # without a gate, the activation lies between up and down, and no factor passes through it
            candidate = _with_rescale_undone(original, candidate)
        if candidate.mapping.rewrites:
            yield candidate


def _act_order(down: Matrix) -> Array | None:
    """The order that sorts its rows by group, or None if they are in order."""
    if isinstance(down.weight, Layer) and is_shuffled(down.weight.g_idx):
        return sorting_order(down.weight.g_idx)
    return None


def _with_rescale_undone(original: Matrix, candidate: Candidate) -> Candidate:
    """If each group's scales grew by a power of two, add that to the mapping and divide it out."""
    layer = candidate.restored.weight
    if not isinstance(original.weight, Layer) or not isinstance(layer, Layer):
        return candidate
    before = _largest_scale_by_input(original.weight)
    after = _largest_scale_by_input(layer)
    with np.errstate(divide="ignore", invalid="ignore"):
        factors = np.where(before == after, 1, after / before).astype(np.float32)
    mantissas, _ = np.frexp(factors)
    if (factors == 1).all() or (mantissas != 0.5).any():  # frexp gives a power of two the mantissa 0.5
        return candidate
    by_group = np.ones(len(layer.scales), np.float32)
    by_group[layer.g_idx] = factors
    restored = replace(layer, scales=widened(layer.scales) / by_group[:, None])
    return Candidate(
        replace(candidate.mapping, factors=by_group[layer.g_idx]),
        replace(candidate.restored, weight=restored),
    )


def _largest_scale_by_input(layer: Layer) -> Array:
    by_group: Array = np.abs(widened(layer.scales)).max(axis=1)
    return by_group[layer.g_idx]
