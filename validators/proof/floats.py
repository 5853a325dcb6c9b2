"""The proof's own reading of floats, and its own idea of rounding.

The writers round by arithmetic on bit patterns. Here each 16-bit float is given the range of numbers that lie nearer
to it than to its two neighbours, so that a mistake in the one cannot hide in the other.
"""

from functools import cache

import numpy as np

from gptqkit.formats.dtypes import FLOAT16, FLOAT32, Array, DType
from gptqkit.formats.jit import hot_loop

_PATTERNS = 1 << 16
_SIGN = 1 << 15
_FLOAT16_FRACTION_BITS = 10
_BFLOAT16_FRACTION_BITS = 7
_COLUMNS_AT_ONCE = 16  # so that a transposed side too is read in whole cache lines


def numbers_of(values: Array) -> Array:
    """The same floats as float32 or float64."""
    if values.itemsize > 2:
        return values
    return np.asarray(_every_number(values.dtype).take(values.view(np.uint16)))


def nearest(exact: Array, dtype: DType) -> Array:
    """For each float32 or float64, the nearest float of this type. Ties go to the even one. It is not quick."""
    if dtype.itemsize > 2:
        with np.errstate(over="ignore"):
            return exact.astype(dtype)
    # A NaN sorts after infinity, and so gets the pattern after infinity's, which is a NaN.
    patterns = np.searchsorted(_upper_ends(dtype, exact.dtype), np.abs(exact))
    signed = np.where(np.signbit(exact), patterns + _SIGN, patterns)
    return signed.astype(np.uint16).view(dtype)


def rounding_error(exact: Array, stored: Array) -> float | None:
    """The largest error, if every stored float is finite and the nearest to its exact one. Otherwise None."""
    if stored.itemsize > 2:
        return _error_of_wide_floats(exact, stored)
    columns = stored.shape[-1]
    patterns = stored.view(np.uint16).reshape(-1, columns)
    misses, largest = _test_ranges(exact.reshape(-1, columns), patterns, _ranges(stored.dtype, exact.dtype))
    return None if misses else float(largest)


def _error_of_wide_floats(exact: Array, stored: Array) -> float | None:
    if not (np.isfinite(stored).all() and (nearest(exact, stored.dtype) == stored).all()):
        return None
    if stored.itemsize >= exact.itemsize:
        return 0.0
    return float(np.abs(stored - exact).max())


def _fraction_bits(dtype: DType) -> int:
    return _FLOAT16_FRACTION_BITS if dtype == FLOAT16 else _BFLOAT16_FRACTION_BITS


def _magnitudes(dtype: DType) -> Array:
    """The value of each pattern from zero to infinity's, in float64. The last is the next power of two instead."""
    steps_in_a_binade = 1 << _fraction_bits(dtype)
    top_exponent = _SIGN // steps_in_a_binade - 1
    bias = top_exponent // 2
    exponent, fraction = np.divmod(np.arange(top_exponent * steps_in_a_binade + 1), steps_in_a_binade)
    # A subnormal has no leading one, and the steps of the first binade.
    significand = (exponent > 0) + fraction / steps_in_a_binade
    return np.asarray(np.ldexp(significand, np.maximum(exponent, 1) - bias))


@cache
def _every_number(dtype: DType) -> Array:
    """The value of each of a 16-bit type's patterns, in float32."""
    finite = _magnitudes(dtype)[:-1]
    positive = np.full(_SIGN, np.nan, FLOAT32)
    positive[: len(finite)] = finite
    positive[len(finite)] = np.inf
    return np.concatenate([positive, -positive])


@cache
def _upper_ends(dtype: DType, exact: DType) -> Array:
    """For each pattern from zero to infinity's, the largest number of the type `exact` that rounds to it."""
    magnitudes = _magnitudes(dtype)
    ends = ((magnitudes[:-1] + magnitudes[1:]) / 2).astype(exact)
    # The point halfway to the next float is an even pattern's own. An odd one stops just short of it.
    ends[1::2] = np.nextafter(ends[1::2], 0)
    return np.append(ends, exact.type(np.inf))


@cache
def _ranges(dtype: DType, exact: DType) -> Array:
    """For each pattern: the lowest and the highest number that round to it, and its value. NaN unless it is finite."""
    highest = _upper_ends(dtype, exact)[:-1]
    lowest = np.nextafter(np.roll(highest, 1), np.inf)
    lowest[0] = -highest[0]  # +0 equals -0
    values = _every_number(dtype)[: len(highest)]
    ranges = np.full((_PATTERNS, 3), np.nan, exact)
    ranges[: len(values)] = np.column_stack([lowest, highest, values])
    ranges[_SIGN : _SIGN + len(values)] = -np.column_stack([highest, lowest, values])
    return ranges


@hot_loop
def _test_ranges(exact: Array, patterns: Array, ranges: Array) -> tuple[int, float]:
    """How many exact numbers lie outside their patterns' ranges, and the largest distance from a pattern's value."""
    rows, columns = patterns.shape
    table = ranges.reshape(-1)
    step = _COLUMNS_AT_ONCE if exact.strides[1] > exact.strides[0] else columns
    misses = 0
    largest = ranges[0, 2]  # zero, in the right type
    for first in range(0, columns, step):
        for row in range(rows):
            numbers = exact[row, first : first + step]
            stored = patterns[row, first : first + step]
            for i in range(stored.shape[0]):
                entry = 3 * np.int64(stored[i])
                if not table[entry] <= numbers[i] <= table[entry + 1]:
                    misses += 1
                error = abs(table[entry + 2] - numbers[i])
                if error > largest:
                    largest = error
    return misses, largest
