"""Compare two weights, element by element. There is no tolerance and no sampling; +0 equals -0."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from gptqkit.formats.dequantize import Dequantizer, Operands
from gptqkit.formats.dtypes import FLOAT16, Array, all_finite, is_float, raw_bits, rounded, same_bits, widened
from gptqkit.formats.fields import transposed
from gptqkit.formats.jit import hot_loop
from gptqkit.formats.layer import Layer
from gptqkit.formats.tensor import Tensor, row_ranges

u32 = np.uint32
_CACHED_ELEMENTS = 1 << 16


@dataclass
class Outcome:
    """How two weights differ. `index` is the first differing element, [k, n] for a module."""

    count: int = 0
    index: tuple[int, ...] = ()
    left: float = 0.0
    right: float = 0.0
    overflow: bool = False
    rounding_error: float = 0.0

    def note(self, unequal: Array, left: Array, right: Array, origin: tuple[int, ...]) -> None:
        count = int(np.count_nonzero(unequal))
        if not count:
            return
        local = np.unravel_index(np.argmax(unequal), unequal.shape)
        index = tuple(int(position) + start for position, start in zip(local, origin, strict=True))
        if not self.count or index < self.index:
            self.index, self.left, self.right = index, float(left[local].real), float(right[local].real)
        self.count += count

    def swapped(self) -> "Outcome":
        return replace(self, left=self.right, right=self.left)


def _unequal(left: Array, right: Array) -> Array:
    unequal: Array = left != right
    if unequal.any():
        unequal &= (left == left) | (right == right)  # NaN on both sides is the rules' business, not the proof's
    return unequal


def compare_layers(left: Layer, right: Layer) -> Outcome:
    if _same_operands(left, right) or not _differences(Dequantizer(left).operands, Dequantizer(right).operands)[0]:
        return Outcome()
    outcome, largest = Outcome(), 0.0
    for top, a, b in _windows(left, right):
        unequal = _unequal(a, b)
        if unequal.any():
            outcome.note(unequal, a, b, (top, 0))
            with np.errstate(invalid="ignore"):
                largest = max(largest, float(np.abs(a - b).max()))
    if outcome.count and left.scales.dtype != right.scales.dtype:
        for wide, narrow in ((left, right), (right, left)):
            cast = replace(wide, scales=rounded(wide.scales, narrow.scales.dtype))
            if not compare_layers(cast, narrow).count:
                return Outcome(rounding_error=largest) if all_finite(cast.scales) else replace(outcome, overflow=True)
    return outcome


def _same_operands(left: Layer, right: Layer) -> bool:
    """Where the code, the zero point and the scale are all the same, so is the product."""
    if left.bits != right.bits or not same_bits(left.codes, right.codes):
        return False
    scales, zeros = [left.scales, right.scales], []
    if left.zeros is not None or right.zeros is not None:
        zeros = [left.zero_points(), right.zero_points()]
    if not same_bits(left.g_idx, right.g_idx):
        pairs = np.divmod(np.unique(left.g_idx.astype(np.int64) * len(right.scales) + right.g_idx), len(right.scales))
        if len(pairs[0]) > len(left.scales) + len(right.scales):
            return False
        scales, zeros = ([side[rows] for side, rows in zip(both, pairs, strict=False)] for both in (scales, zeros))
    if scales[0].dtype != scales[1].dtype:
        scales = [widened(side) for side in scales]
    return same_bits(scales[0], scales[1]) and (not zeros or same_bits(zeros[0], zeros[1]))


def _windows(left: Layer, right: Layer) -> Iterator[tuple[int, Array, Array]]:
    a, b, step = Dequantizer(left), Dequantizer(right), max(_CACHED_ELEMENTS // left.outputs, 8)
    for top in range(0, left.inputs, step):
        yield top, a.window(slice(top, top + step)), b.window(slice(top, top + step))


def measure_loss(left: Layer, right: Layer) -> tuple[float, float]:
    """The error's norm relative to the weights', and its largest element."""
    _, lost, total, largest = _differences(Dequantizer(left).operands, Dequantizer(right).operands)
    return (lost / total) ** 0.5 if total else 0.0, largest


@hot_loop
def _differences(left: Operands, right: Operands) -> tuple[int, float, float, float]:
    """The count of unequal weights, the squared norms of the error and of `left`, and the largest error."""

    def dequantize_row(side: Operands, k: int, out: Array) -> None:
        codes, bits, scales, zeros, g_idx = side
        start, mask = k * bits, u32((1 << bits) - 1)
        low, high, scale, zero = codes[start >> 5], codes[(start + bits - 1) >> 5], scales[g_idx[k]], zeros[g_idx[k]]
        down, up = u32(start & 31), u32(1 << (32 - (start & 31)))
        for n in range(out.shape[0]):
            code = u32(u32(low[n] >> down) | u32(high[n] * up)) & mask
            out[n] = scale[n] * np.float32(np.int32(np.int32(code) - np.int32(zero[n])))

    a, b = np.empty_like(left[2][0]), np.empty_like(right[2][0])
    # Sums are kept for each output, since one running sum could not be vectorised.
    lost, total, largest, count = np.zeros_like(a), np.zeros_like(a), np.zeros_like(a), 0
    for k in range(left[4].shape[0]):
        dequantize_row(left, k, a)
        dequantize_row(right, k, b)
        unequal = u32(0)
        for n in range(a.shape[0]):
            unequal = u32(unequal + u32(a[n] != b[n]))
            total[n] += a[n] * a[n]
        count += int(unequal)
        for n in range(a.shape[0] if unequal else 0):
            error = abs(a[n] - b[n])
            lost[n] += error * error
            largest[n] = error if error > largest[n] else largest[n]
    return count, float(lost.astype(np.float64).sum()), float(total.astype(np.float64).sum()), float(largest.max())


def compare_with_dense(packed: Layer, dense: Tensor, inputs_first: bool) -> Outcome:
    """The dense side must be the exact product, rounded once to its dtype."""
    weights, outcome = Dequantizer(packed), Outcome()
    for (start, stop), block in zip(row_ranges(dense.shape), dense.blocks(), strict=True):
        if inputs_first:
            _compare_rounded(weights.window(rows=slice(start, stop)), block, (start, 0), outcome)
        else:
            _compare_rounded(weights.window(columns=slice(start, stop)), transposed(block), (0, start), outcome)
    return outcome


def _compare_rounded(exact: Array, stored: Array, origin: tuple[int, ...], outcome: Outcome) -> None:
    expected, values = rounded(exact, stored.dtype), widened(stored)
    if not same_bits(expected, stored):
        outcome.note(_unequal(widened(expected), values), exact, values, origin)
    if not all_finite(expected) and (overflowed := np.isinf(widened(expected)) & np.isfinite(exact)).any():
        outcome.overflow = True
        outcome.note(overflowed, exact, values, origin)
    with np.errstate(invalid="ignore"):
        error = values - exact
    outcome.rounding_error = max(outcome.rounding_error, float(np.fmax.reduce(np.abs(error, out=error), None)))


def compare_tensors(left: Tensor, right: Tensor) -> Outcome:
    """Tensors of one shape. If both are floats of different types, one may be the other rounded once."""
    if left.dtype == right.dtype or not (is_float(left.dtype) and is_float(right.dtype)):
        outcome = Outcome()
        for origin, a, b in _block_pairs(left, right):
            if not same_bits(a, b):
                a, b = (widened(x) if is_float(x.dtype) else raw_bits(x) if x.dtype.names else x for x in (a, b))
                outcome.note(_unequal(a, b), a, b, origin)
        return outcome
    # float16 and bfloat16 each hold numbers that the other does not, so either may be the rounded one.
    both_ways = left.dtype.itemsize == right.dtype.itemsize
    forward = (right.dtype == FLOAT16) if both_ways else left.dtype.itemsize > right.dtype.itemsize
    outcome = _compare_cast(left, right) if forward else _compare_cast(right, left).swapped()
    if outcome.count and both_ways:
        other = _compare_cast(right, left).swapped() if forward else _compare_cast(left, right)
        return min(outcome, other, key=lambda found: found.count)
    return outcome


def _compare_cast(exact: Tensor, stored: Tensor) -> Outcome:
    outcome = Outcome()
    for origin, a, b in _block_pairs(exact, stored):
        _compare_rounded(widened(a), b, origin, outcome)
    return outcome


def _block_pairs(left: Tensor, right: Tensor) -> Iterator[tuple[tuple[int, ...], Array, Array]]:
    for (start, _), a, b in zip(row_ranges(left.shape), left.blocks(), right.blocks(), strict=True):
        yield (start, *[0] * (a.ndim - 1)), a, b
