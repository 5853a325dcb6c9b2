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
_CACHED_ELEMENTS = 1 << 16  # a window of each side stays in the processor's cache
_FEWEST_ROWS = 8


@dataclass(frozen=True)
class Difference:
    """How two weights differ. With a `count` of 0 they are equal, after at most one rounding."""

    count: int = 0
    index: tuple[int, ...] = ()  # the first differing element
    left: float = 0.0
    right: float = 0.0
    overflow: bool = False  # a cast gave infinity
    rounding_error: float = 0.0

    def __add__(self, other: "Difference") -> "Difference":
        """The difference over two parts of one weight."""
        first = other if other.count and (not self.count or other.index < self.index) else self
        return Difference(
            self.count + other.count,
            first.index,
            first.left,
            first.right,
            self.overflow or other.overflow,
            max(self.rounding_error, other.rounding_error),
        )

    def swapped(self) -> "Difference":
        return replace(self, left=self.right, right=self.left)


def _difference_at(unequal: Array, left: Array, right: Array, origin: tuple[int, ...]) -> Difference:
    """The difference in one block, whose first element has the index `origin`."""
    count = int(np.count_nonzero(unequal))
    if not count:
        return Difference()
    local = np.unravel_index(np.argmax(unequal), unequal.shape)
    index = tuple(int(position) + start for position, start in zip(local, origin, strict=True))
    return Difference(count, index, float(left[local].real), float(right[local].real))


def _unequal(left: Array, right: Array) -> Array:
    unequal: Array = left != right
    if unequal.any():
        unequal &= (left == left) | (right == right)  # NaN on both sides is the rules' business, not the proof's
    return unequal


def compare_layers(left: Layer, right: Layer) -> Difference:
    """Compare two packed layers. One's scales may be the other's, rounded once."""
    if _same_operands(left, right):
        return Difference()
    unequal_weights, _, _, _ = _differences(Dequantizer(left).operands, Dequantizer(right).operands)
    if not unequal_weights:
        return Difference()
    difference, largest = _locate_difference(left, right)
    if not difference.count or left.scales.dtype == right.scales.dtype:
        return difference
    for exact, stored in ((left, right), (right, left)):
        cast = replace(exact, scales=rounded(exact.scales, stored.scales.dtype))
        if compare_layers(cast, stored).count:
            continue
        if all_finite(cast.scales):
            return Difference(rounding_error=largest)
        return replace(difference, overflow=True)
    return difference


def _same_operands(left: Layer, right: Layer) -> bool:
    """Whether each weight has the same code, zero point and scale on both sides, and so the same product."""
    if left.bits != right.bits or not same_bits(left.codes, right.codes):
        return False
    left_groups: Array | slice = slice(None)
    right_groups: Array | slice = slice(None)
    if not same_bits(left.g_idx, right.g_idx):
        # Each pair of groups that share an input must agree, as after a split.
        pairs = np.unique(left.g_idx.astype(np.int64) * len(right.scales) + right.g_idx)
        if len(pairs) > len(left.scales) + len(right.scales):
            return False  # unrelated orders, for which dequantizing is quicker
        left_groups, right_groups = np.divmod(pairs, len(right.scales))
    if not _same_numbers(left.scales[left_groups], right.scales[right_groups]):
        return False
    if left.zeros is None and right.zeros is None:
        return True
    return same_bits(left.zero_points()[left_groups], right.zero_points()[right_groups])


def _same_numbers(left: Array, right: Array) -> bool:
    if left.dtype == right.dtype:
        return same_bits(left, right)
    return same_bits(widened(left), widened(right))


def _locate_difference(left: Layer, right: Layer) -> tuple[Difference, float]:
    """Dequantize both layers to find where they differ, and by how much at most."""
    left_weights = Dequantizer(left)
    right_weights = Dequantizer(right)
    step = max(_CACHED_ELEMENTS // left.outputs, _FEWEST_ROWS)
    difference = Difference()
    largest = 0.0
    for top in range(0, left.inputs, step):
        ours = left_weights.window(slice(top, top + step))
        theirs = right_weights.window(slice(top, top + step))
        unequal = _unequal(ours, theirs)
        if unequal.any():
            difference += _difference_at(unequal, ours, theirs, (top, 0))
            with np.errstate(invalid="ignore"):
                largest = max(largest, float(np.abs(ours - theirs).max()))
    return difference, largest


def measure_loss(left: Layer, right: Layer) -> tuple[float, float]:
    """The error's norm relative to the weights', and its largest element."""
    _, lost, total, largest = _differences(Dequantizer(left).operands, Dequantizer(right).operands)
    relative = (lost / total) ** 0.5 if total else 0.0
    return relative, largest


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


def compare_with_dense(packed: Layer, dense: Tensor, inputs_first: bool) -> Difference:
    """Compare a packed layer with a dense weight, which must be the exact product rounded once to its dtype."""
    weights = Dequantizer(packed)
    difference = Difference()
    for (start, stop), block in zip(row_ranges(dense.shape), dense.blocks(), strict=True):
        if inputs_first:
            difference += _compare_rounded(weights.window(rows=slice(start, stop)), block, (start, 0))
        else:
            difference += _compare_rounded(weights.window(columns=slice(start, stop)), transposed(block), (0, start))
    return difference


def _compare_rounded(exact: Array, stored: Array, origin: tuple[int, ...]) -> Difference:
    """Compare a stored block with the exact one, rounded to its dtype. Rounding to infinity is a difference."""
    expected = rounded(exact, stored.dtype)
    values = widened(stored)
    with np.errstate(invalid="ignore"):
        error = values - exact
    difference = Difference(rounding_error=max(0.0, float(np.fmax.reduce(np.abs(error, out=error), None))))
    if not same_bits(expected, stored):
        difference += _difference_at(_unequal(widened(expected), values), exact, values, origin)
    if not all_finite(expected):
        overflowed = np.isinf(widened(expected)) & np.isfinite(exact)
        if overflowed.any():
            difference += replace(_difference_at(overflowed, exact, values, origin), overflow=True)
    return difference


def compare_tensors(left: Tensor, right: Tensor) -> Difference:
    """Compare tensors of one shape. If they are floats of different types, one may be the other rounded once."""
    if left.dtype == right.dtype or not (is_float(left.dtype) and is_float(right.dtype)):
        return _compare_exactly(left, right)
    if left.dtype.itemsize > right.dtype.itemsize:
        return _compare_cast(left, right)
    if left.dtype.itemsize < right.dtype.itemsize:
        return _compare_cast(right, left).swapped()
    if right.dtype == FLOAT16:
        return _compare_half_floats(left, right)
    return _compare_half_floats(right, left).swapped()


def _compare_half_floats(bfloat16: Tensor, float16: Tensor) -> Difference:
    """Each type holds numbers that the other does not, so either may be the rounded one."""
    to_float16 = _compare_cast(bfloat16, float16)
    if not to_float16.count:
        return to_float16
    to_bfloat16 = _compare_cast(float16, bfloat16).swapped()
    return min(to_float16, to_bfloat16, key=lambda difference: difference.count)


def _compare_exactly(left: Tensor, right: Tensor) -> Difference:
    difference = Difference()
    for origin, left_block, right_block in _block_pairs(left, right):
        if not same_bits(left_block, right_block):
            ours = _as_numbers(left_block)
            theirs = _as_numbers(right_block)
            difference += _difference_at(_unequal(ours, theirs), ours, theirs, origin)
    return difference


def _as_numbers(values: Array) -> Array:
    """Values that NumPy can compare. Those of a type that it lacks, such as float8, go by their bits."""
    if is_float(values.dtype):
        return widened(values)
    return raw_bits(values) if values.dtype.names else values


def _compare_cast(exact: Tensor, stored: Tensor) -> Difference:
    difference = Difference()
    for origin, exact_block, stored_block in _block_pairs(exact, stored):
        difference += _compare_rounded(widened(exact_block), stored_block, origin)
    return difference


def _block_pairs(left: Tensor, right: Tensor) -> Iterator[tuple[tuple[int, ...], Array, Array]]:
    """The two tensors' blocks side by side, each pair with the index of its first element."""
    for (start, _), left_block, right_block in zip(row_ranges(left.shape), left.blocks(), right.blocks(), strict=True):
        origin = (start,) + (0,) * (left_block.ndim - 1)
        yield origin, left_block, right_block
