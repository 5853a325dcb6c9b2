"""Recognise an MLP whose hidden channels were reordered, padded or rescaled.

Nothing is taken from a receipt. The mapping is worked out from the two down projections, and holds only if undoing it
makes the down projection and every module that feeds it equal to the original.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from gptqkit.formats.dtypes import Array, widened
from gptqkit.formats.layer import Layer, inverse, is_shuffled, sorting_order
from gptqkit.validators.proof.operands import INPUTS, Operand


@dataclass(frozen=True)
class ChannelMap:
    left_is_rewritten: bool
    position: Array  # where each original channel lies in the rewritten MLP
    width: int  # of the rewritten MLP
    folded: bool
    factors: Array | None = None  # for each original channel, the power of two that down was multiplied by

    @property
    def rewrites(self) -> list[str]:
        kinds = {"fold": self.folded, "pad": self.width > len(self.position), "rescale": self.factors is not None}
        return [kind for kind, present in kinds.items() if present]

    def kept(self, copies: int = 1) -> Array:
        """`copies` is 2 for a fused gate_up_proj."""
        return np.concatenate([self.position + copy * self.width for copy in range(copies)])

    def padding(self, copies: int = 1) -> Array:
        return np.concatenate([np.arange(len(self.position), self.width) + copy * self.width for copy in range(copies)])

    def up_factors(self, copies: int) -> Array | None:
        """The gate is not linear, so only the up half may carry the inverse factor."""
        return (
            None
            if self.factors is None
            else np.concatenate([np.ones_like(self.factors)] * (copies - 1) + [self.factors])
        )


def candidates(
    left: Operand, right: Operand, widths: tuple[int, int], gated: bool
) -> Iterator[tuple[ChannelMap, Operand]]:
    """Each mapping that could relate two down projections, with the rewritten one restored by it."""
    for left_is_rewritten in (False, True):
        original, rewritten = (right, left) if left_is_rewritten else (left, right)
        narrow, wide = widths[::-1] if left_is_rewritten else widths
        if wide < narrow:
            continue
        maps = [ChannelMap(left_is_rewritten, np.arange(narrow), wide, folded=False)]
        if _shuffled(original) and not _shuffled(rewritten) and isinstance(original.weight, Layer):
            maps.insert(
                0, ChannelMap(left_is_rewritten, inverse(sorting_order(original.weight.g_idx)), wide, folded=True)
            )
        for mapping in maps:
            restored = rewritten.select(INPUTS, mapping.position) if mapping.rewrites else rewritten
            if gated and isinstance(original.weight, Layer) and isinstance(restored.weight, Layer):
                factors, layer = _powers_of_two(original.weight, restored.weight)
                mapping, restored = replace(mapping, factors=factors), replace(restored, weight=layer)
            if mapping.rewrites:
                yield mapping, restored


def _shuffled(operand: Operand) -> bool:
    return isinstance(operand.weight, Layer) and is_shuffled(operand.weight.g_idx)


def _powers_of_two(original: Layer, rewritten: Layer) -> tuple[Array | None, Layer]:
    before, after = (np.abs(widened(layer.scales)).max(axis=1)[layer.g_idx] for layer in (original, rewritten))
    with np.errstate(divide="ignore", invalid="ignore"):
        factors = np.where(before == after, 1, after / before).astype(np.float32)
    if (factors == 1).all() or (np.frexp(factors)[0] != 0.5).any():
        return None, rewritten
    by_group = np.ones(len(rewritten.scales), np.float32)
    by_group[rewritten.g_idx] = factors
    return by_group[rewritten.g_idx], replace(rewritten, scales=widened(rewritten.scales) / by_group[:, None])
