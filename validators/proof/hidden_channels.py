"""Work out how an MLP's hidden channels were reordered, padded or rescaled.

Nothing is taken from a receipt, and nothing here is trusted. A mapping is only a guess. It holds if it makes the down
projection, and every module that feeds it, equal on both sides: mlp.py checks that.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from gptqkit.formats.architectures.blueprint import Mlp
from gptqkit.formats.dtypes import Array
from gptqkit.formats.layer import Groups, Layer, inverse, is_out_of_order, sorting_order
from gptqkit.formats.layouts.strips import is_large
from gptqkit.formats.rewrite_kinds import RewriteKind
from gptqkit.formats.tensor import row_ranges
from gptqkit.validators.proof.floats import numbers_of
from gptqkit.validators.proof.matrix import Matrix
from gptqkit.validators.proof.pair import Pair, Side

# Sums of integers below this are exact in float64, in any order.
_SIGNATURE_RANGE = 1 << 30


class Channels(NamedTuple):
    """One side's part in a mapping.

    In its methods, `copies` is how often a module holds the channels: twice in a fused gate_up_proj.
    """

    paired: Array  # the channels that have a partner, in the order of the pairs
    width: int

    def kept(self, copies: int = 1) -> Array:
        """Where the paired channels lie."""
        return self._in_every_copy(self.paired, copies)

    def padding(self, copies: int = 1) -> Array:
        """Where the channels lie that the other side lacks."""
        is_padding = np.ones(self.width, bool)
        is_padding[self.paired] = False
        return self._in_every_copy(np.flatnonzero(is_padding), copies)

    def _in_every_copy(self, channels: Array, copies: int) -> Array:
        return np.concatenate([channels + copy * self.width for copy in range(copies)])


@dataclass(frozen=True)
class ChannelMap:
    """Which hidden channel of the left side is which of the right side."""

    left: Channels
    right: Channels
    factors: Array | None = None  # for each pair, the power of two that takes the left down projection to the right

    @cached_property
    def reorders(self) -> bool:
        return not np.array_equal(self.left.paired, self.right.paired)

    @property
    def only_reorders(self) -> bool:
        """Whether every channel has a partner, and none has a factor."""
        return self.left.width == self.right.width and self.factors is None

    @property
    def changes_nothing(self) -> bool:
        """Whether each channel is its own partner, so that the modules can be compared as they are."""
        return self.only_reorders and not self.reorders

    def origins(self, copies: int = 1) -> Array:
        """For each channel of the right side, its partner on the left. The mapping must be one that `only_reorders`."""
        origins: Array = self.left.kept(copies)[inverse(self.right.kept(copies))]
        return origins

    @property
    def rewrites(self) -> tuple[RewriteKind, ...]:
        kinds = []
        if self.reorders:
            kinds.append(RewriteKind.FOLD)
        if self.left.width != self.right.width:
            kinds.append(RewriteKind.PAD)
        if self.factors is not None:
            kinds.append(RewriteKind.RESCALE)
        return tuple(kinds)

    def up_factors(self, copies: int) -> Array | None:
        """What takes each output of the left up projection to the right. A gate is not linear, so it has no factor."""
        if self.factors is None:
            return None
        gate_halves = [np.ones_like(self.factors)] * (copies - 1)
        factors: Array = np.concatenate([*gate_halves, 1 / self.factors])
        return factors


class _Summary(NamedTuple):
    """Two numbers for each channel of one module."""

    signatures: Array  # a hash of the weights' signs, which neither a rounding nor a positive factor changes
    peaks: Array  # the largest magnitude


class StoredMlp:
    """One side's MLP. Its down projection is large and its summaries are slow, so each is made on first use."""

    def __init__(self, pair: Pair, side: Side, mlp: Mlp) -> None:
        self._pair = pair
        self._side = side
        self._down: Matrix | None = None
        self.mlp = mlp
        self.packed_down = side.model.linears.get(mlp.down)

    @property
    def down(self) -> Matrix:
        # Not a cached_property, which before Python 3.12 makes all threads wait on one lock.
        self._down = self._down or self._pair.load_from(self._side, self.mlp.down)
        return self._down

    def act_order(self) -> Array | None:
        """The order that sorts the down projection's rows by group, or None if they are in order."""
        if self.packed_down is None:
            return None
        # A small module is about to be read anyway. A large one may never be read whole.
        values = self.packed_down.groups() if is_large(self.packed_down.spec) else self.down.weight
        assert isinstance(values, Layer | Groups)
        return sorting_order(values.g_idx) if is_out_of_order(values.g_idx, self.packed_down.spec) else None

    @cached_property
    def down_summary(self) -> _Summary:
        return _summarise(self.down, self.down.input_axis)

    @cached_property
    def feeder_summaries(self) -> list[_Summary]:
        """The gate's and then the up projection's, fused or not. An MLP without a gate has one."""
        summaries: list[_Summary] = []
        for name in self.mlp.feeders:
            matrix = self._pair.load_from(self._side, name)
            whole = _summarise(matrix, matrix.output_axis)
            copies = self.mlp.copies
            summaries += map(_Summary, np.split(whole.signatures, copies), np.split(whole.peaks, copies))
        return summaries

    def signatures(self) -> list[tuple[float, ...]]:
        """What each channel is known by, wherever it lies."""
        summaries = [*self.feeder_summaries, self.down_summary]
        return list(zip(*(summary.signatures.tolist() for summary in summaries), strict=True))

    def largest_first(self) -> list[int]:
        """The channels by magnitudes that a rescale leaves alone. Padding comes last."""
        gate = self.feeder_summaries[0].peaks
        up_times_down = self.feeder_summaries[-1].peaks * self.down_summary.peaks
        order: list[int] = np.lexsort((-up_times_down, -gate)).tolist()
        return order


def candidates(left: StoredMlp, right: StoredMlp, requantized: bool) -> Iterator[ChannelMap]:
    """Each mapping that could relate the two MLPs, the likeliest and cheapest first."""
    if requantized:
        # No comparison can reject a guess about a requantized down projection, so it gets one.
        mapping = _in_place(left, right)
        yield _with_factors(mapping, left, right) or mapping
        return
    for mapping in _pairings(left, right):
        yield mapping
        if rescaled := _with_factors(mapping, left, right):
            yield rescaled


def _pairings(left: StoredMlp, right: StoredMlp) -> Iterator[ChannelMap]:
    """The ways in which the channels may pair up."""
    folded = _by_act_order(left, right)
    both_packed = left.packed_down and right.packed_down
    if folded and both_packed:
        yield folded
    yield _in_place(left, right)
    if folded and not both_packed:
        yield folded
    matched = _by_signature(left, right)
    if matched and matched.reorders:
        yield matched


def _in_place(left: StoredMlp, right: StoredMlp) -> ChannelMap:
    """No channel has moved, and any padding follows them."""
    return _in_place_at(left.mlp.width, right.mlp.width)


@lru_cache(maxsize=16)
def _in_place_at(left_width: int, right_width: int) -> ChannelMap:
    shared = np.arange(min(left_width, right_width))
    return ChannelMap(Channels(shared, left_width), Channels(shared, right_width))


def _by_act_order(left: StoredMlp, right: StoredMlp) -> ChannelMap | None:
    """The fold that would remove the act-order, if only one side has any."""
    left_order = left.act_order()
    right_order = right.act_order()
    mapping = _in_place(left, right)
    if left_order is not None and right_order is None and left.mlp.width <= right.mlp.width:
        return replace(mapping, right=Channels(inverse(left_order), right.mlp.width))
    if right_order is not None and left_order is None and right.mlp.width <= left.mlp.width:
        return replace(mapping, left=Channels(inverse(right_order), left.mlp.width))
    return None


def _by_signature(left: StoredMlp, right: StoredMlp) -> ChannelMap | None:
    """Pair the channels by their weights, since dense storage keeps no g_idx. None if most have no partner."""
    right_signatures = right.signatures()
    right_channels = right.largest_first()
    waiting: dict[tuple[float, ...], deque[int]] = defaultdict(deque)
    for channel in right_channels:
        waiting[right_signatures[channel]].append(channel)

    left_signatures = left.signatures()
    partners = {}
    spare_left = []
    for channel in left.largest_first():
        if alike := waiting[left_signatures[channel]]:
            partners[channel] = alike.popleft()
        else:
            spare_left.append(channel)
    if 2 * len(partners) < min(left.mlp.width, right.mlp.width):
        return None

    # What is left over is padding, or has a weight that was rounded to zero, or differs.
    taken = set(partners.values())
    spare_right = [channel for channel in right_channels if channel not in taken]
    partners.update(zip(spare_left, spare_right, strict=False))
    on_the_left = sorted(partners)
    on_the_right = [partners[channel] for channel in on_the_left]
    return ChannelMap(
        Channels(np.array(on_the_left), left.mlp.width), Channels(np.array(on_the_right), right.mlp.width)
    )


def _with_factors(mapping: ChannelMap, left: StoredMlp, right: StoredMlp) -> ChannelMap | None:
    """The mapping with the power of two by which each channel seems to have grown in down. None if none has."""
    if not left.mlp.can_rescale:
        return None  # an activation or a clamp lies between up and down, and no factor passes through it
    exponents = _growth(mapping, left.down_summary, right.down_summary)
    unknown = ~np.isfinite(exponents)
    if unknown.any():
        # A channel that is all zeros in down shows its factor only in up.
        exponents[unknown] = -_growth(mapping, left.feeder_summaries[-1], right.feeder_summaries[-1])[unknown]
        exponents[~np.isfinite(exponents)] = 0
    if not exponents.any():
        return None
    return replace(mapping, factors=np.ldexp(1.0, exponents.astype(np.int32)))


def _growth(mapping: ChannelMap, left: _Summary, right: _Summary) -> Array:
    """For each pair, the whole exponent nearest to the ratio of its peaks. Not finite where a peak is zero."""
    with np.errstate(divide="ignore", invalid="ignore"):
        exponents: Array = np.rint(np.log2(right.peaks[mapping.right.paired] / left.peaks[mapping.left.paired]))
    return exponents


def _summarise(matrix: Matrix, axis: int) -> _Summary:
    """Summarise each position along one axis of the weight, block by block."""
    tensor = matrix.as_tensor()
    signatures = np.zeros(tensor.shape[axis])
    peaks = np.zeros(tensor.shape[axis])
    coefficients = np.random.default_rng(0).integers(_SIGNATURE_RANGE, size=tensor.shape[1 - axis]).astype(float)
    for (start, stop), block in zip(row_ranges(tensor.shape), tensor.blocks(), strict=True):
        values = numbers_of(block)
        signs = np.sign(np.nan_to_num(values))
        if axis == 0:
            signatures[start:stop] = signs @ coefficients
            peaks[start:stop] = np.abs(values).max(axis=1)
        else:
            signatures += coefficients[start:stop] @ signs
            peaks = np.maximum(peaks, np.abs(values).max(axis=0))
    return _Summary(signatures, peaks)
