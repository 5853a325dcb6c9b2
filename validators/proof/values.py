"""Compare two weights, element by element. There is no tolerance and no sampling; +0 equals -0."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gptqkit.formats.dtypes import FLOAT16, Array, is_float, is_opaque, raw_bits, same_bits
from gptqkit.formats.jit import hot_loop
from gptqkit.formats.layer import Layer
from gptqkit.formats.tensor import Tensor, row_ranges
from gptqkit.validators.proof.floats import nearest, numbers_of, rounding_error
from gptqkit.validators.proof.weights import ExactWeights, zero_points_of

_CACHED_ELEMENTS = 1 << 17  # a window of each side stays in the processor's cache
_FEWEST_ROWS = 8
# Requantizing divides in float32, so a weight may land this many steps past the halfway point.
_DIVISION_SLACK = 2.0**-10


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


_EQUAL = Difference()


class Requantized(NamedTuple):
    """How far a requantized layer is from its source."""

    relative_error: float  # the error's norm over the weights'
    largest_error: float
    too_far: Difference  # the weights whose error no rounding explains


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
    if same_operands(left, right):
        return _EQUAL
    difference, largest = _locate_difference(left, right)
    if not difference.count or left.scales.dtype == right.scales.dtype:
        return difference
    for exact, stored in ((left, right), (right, left)):
        cast = replace(exact, scales=nearest(numbers_of(exact.scales), stored.scales.dtype))
        if compare_layers(cast, stored).count:
            continue
        if np.isfinite(numbers_of(cast.scales)).all():
            return Difference(rounding_error=largest)
        return replace(difference, overflow=True)
    return difference


def same_operands(left: Layer, right: Layer) -> bool:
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
    return same_bits(zero_points_of(left)[left_groups], zero_points_of(right)[right_groups])


def _same_numbers(left: Array, right: Array) -> bool:
    if left.dtype == right.dtype:
        return same_bits(left, right)
    return same_bits(numbers_of(left), numbers_of(right))


def _window_pairs(left: Layer, right: Layer) -> Iterator[tuple[int, Array, Array]]:
    """The two layers' weights side by side, a few rows at a time, each pair with the number of its first row."""
    left_weights = ExactWeights(left)
    right_weights = ExactWeights(right)
    step = max(_CACHED_ELEMENTS // left.outputs, _FEWEST_ROWS)
    for top in range(0, left.inputs, step):
        rows = slice(top, top + step)
        yield top, left_weights.window(rows), right_weights.window(rows)


def _locate_difference(left: Layer, right: Layer) -> tuple[Difference, float]:
    """Dequantize both layers to find where they differ, and by how much at most."""
    difference = Difference()
    largest = 0.0
    for top, ours, theirs in _window_pairs(left, right):
        if not (ours == theirs).all():
            difference += _difference_at(_unequal(ours, theirs), ours, theirs, (top, 0))
            with np.errstate(invalid="ignore"):
                largest = max(largest, float(np.abs(ours - theirs).max()))
    return difference, largest


def compare_requantized(source: Layer, requantized: Layer) -> Requantized:
    """Measure what requantizing cost, and find the weights that moved by more than half of the new layer's step."""
    allowed = np.abs(numbers_of(requantized.scales)) * (0.5 + _DIVISION_SLACK)
    # Sums are kept for each output, since one running sum could not be vectorised.
    lost, total, largest = np.zeros((3, source.outputs), np.float32)
    too_far = Difference()
    for top, ours, theirs in _window_pairs(source, requantized):
        groups = requantized.g_idx[top : top + len(ours)]
        if _add_errors(ours, theirs, allowed, groups, lost, total, largest):
            with np.errstate(invalid="ignore"):
                is_near = np.abs(ours - theirs) <= allowed[groups]
            too_far += _difference_at(~is_near, ours, theirs, (top, 0))
    squared_norm = float(total.sum(dtype=np.float64))
    relative = (float(lost.sum(dtype=np.float64)) / squared_norm) ** 0.5 if squared_norm else 0.0
    return Requantized(relative, float(largest.max()), too_far)


@hot_loop
def _add_errors(
    ours: Array, theirs: Array, allowed: Array, groups: Array, lost: Array, total: Array, largest: Array
) -> bool:
    """Add a window to each output's squared norms and largest error. Returns whether any error is not allowed."""
    all_near = True
    for k in range(ours.shape[0]):
        before = ours[k]
        after = theirs[k]
        limit = allowed[groups[k]]
        for n in range(before.shape[0]):
            error = abs(before[n] - after[n])
            all_near &= error <= limit[n]
            lost[n] += error * error
            total[n] += before[n] * before[n]
            largest[n] = error if error > largest[n] else largest[n]
    return not all_near


def compare_with_dense(packed: Layer, dense: Tensor, inputs_first: bool) -> Difference:
    """Compare a packed layer with a dense weight, which must be the exact product rounded once to its dtype."""
    weights = ExactWeights(packed)
    difference = Difference()
    for (start, stop), block in zip(row_ranges(dense.shape), dense.blocks(), strict=True):
        if inputs_first:
            difference += _compare_rounded(weights.window(rows=slice(start, stop)), block, (start, 0))
            continue
        exact = weights.window(columns=slice(start, stop))
        error = rounding_error(exact.T, block)
        if error is None:
            difference += _locate_misrounding(exact, block.T, (0, start))
        else:
            difference += Difference(rounding_error=error)
    return difference


def _compare_rounded(exact: Array, stored: Array, origin: tuple[int, ...]) -> Difference:
    """Compare a stored block with the exact one, rounded to its dtype. Rounding to infinity is a difference."""
    error = rounding_error(exact, stored)
    if error is None:
        return _locate_misrounding(exact, stored, origin)
    return Difference(rounding_error=error)


def _locate_misrounding(exact: Array, stored: Array, origin: tuple[int, ...]) -> Difference:
    """The slow comparison, for a block in which some value is wrong or is not finite."""
    expected = numbers_of(nearest(exact, stored.dtype))
    values = numbers_of(stored)
    with np.errstate(invalid="ignore"):
        errors = np.abs(values - exact)
    difference = Difference(rounding_error=max(0.0, float(np.fmax.reduce(errors, None))))
    difference += _difference_at(_unequal(expected, values), exact, values, origin)
    overflowed = np.isinf(expected) & np.isfinite(exact)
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
    """Compare tensors between which no rounding is allowed."""
    # The same bits mean other numbers in another type.
    is_retyped = left.dtype != right.dtype and (is_opaque(left.dtype) or is_opaque(right.dtype))
    difference = Difference()
    for origin, left_block, right_block in _block_pairs(left, right):
        if not same_bits(left_block, right_block):
            ours = _as_numbers(left_block)
            theirs = _as_numbers(right_block)
            unequal = np.ones(ours.shape, np.bool_) if is_retyped else _unequal(ours, theirs)
            difference += _difference_at(unequal, ours, theirs, origin)
    return difference


def _as_numbers(values: Array) -> Array:
    """Values that NumPy can compare. Those of a type that it lacks, such as float8, go by their bits."""
    if is_float(values.dtype):
        return numbers_of(values)
    return raw_bits(values) if values.dtype.names else values


def _compare_cast(exact: Tensor, stored: Tensor) -> Difference:
    difference = Difference()
    for origin, exact_block, stored_block in _block_pairs(exact, stored):
        difference += _compare_rounded(numbers_of(exact_block), stored_block, origin)
    return difference


def _block_pairs(left: Tensor, right: Tensor) -> Iterator[tuple[tuple[int, ...], Array, Array]]:
    """The two tensors' blocks side by side, each pair with the index of its first element."""
    for (start, _), left_block, right_block in zip(row_ranges(left.shape), left.blocks(), right.blocks(), strict=True):
        origin = (start,) + (0,) * (left_block.ndim - 1)
        yield origin, left_block, right_block
