"""The moves that decoders and the proof make, apart from those of the packers in fields.py.

Sorting and unsorting, or transposing there and back, would hide a mistake if one function did both.
"""

import numpy as np

from gptqkit.formats.dtypes import Array
from gptqkit.formats.jit import hot_loop

u32 = np.uint32
_WORD_BITS = 32
_WORTH_COMPILING = 1 << 16  # elements
_ROWS_AT_ONCE = 8


def select_fields(words: Array, index: Array, bits: int) -> Array:
    """Each column's bit stream with the fields that the index names, in its order."""
    if index.min(initial=0) < 0 or (int(index.max(initial=-1)) + 1) * bits > len(words) * _WORD_BITS:
        raise ValueError("a field lies outside the packed tensor")
    shape = (-(-len(index) * bits // _WORD_BITS), words.shape[1])
    if bits == 4 and len(index) % 8 == 0:
        result = np.empty(shape, u32)
        _shift_in_nibbles(np.ascontiguousarray(words), index.astype(np.int64), result)
    else:
        result = np.zeros(shape, u32)
        _copy_fields(np.ascontiguousarray(words), index.astype(np.int64), bits, result)
    return result


@hot_loop
def _shift_in_nibbles(words: Array, index: Array, result: Array) -> None:
    """The common case, in fewer passes. Four fields at a time enter a word from the top, and push the rest down."""

    def nibble(word: np.uint32, field: int) -> np.uint32:
        return u32(u32(word >> u32(4 * field & 31)) & 15)

    for first in range(0, len(index), 4):
        target = result[first // 8]
        a, b, c, d = index[first], index[first + 1], index[first + 2], index[first + 3]
        row_a, row_b, row_c, row_d = words[a // 8], words[b // 8], words[c // 8], words[d // 8]
        for n in range(target.shape[0]):
            lower = u32(nibble(row_a[n], a) << 16) | u32(nibble(row_b[n], b) << 20)
            upper = u32(nibble(row_c[n], c) << 24) | u32(nibble(row_d[n], d) << 28)
            target[n] = u32(target[n] >> 16) | u32(lower | upper)


@hot_loop
def _copy_fields(words: Array, index: Array, bits: int, result: Array) -> None:
    """Append one field after another to `result`, which starts as zeros."""
    written = 0
    for field in index:
        read = field * bits
        end = read + bits
        # A field is copied in pieces that cross the end of no word, on either side.
        while read < end:
            source_row, source_bit = divmod(read, _WORD_BITS)
            target_row, target_bit = divmod(written, _WORD_BITS)
            length = min(end - read, _WORD_BITS - source_bit, _WORD_BITS - target_bit)
            mask = u32((1 << length) - 1)
            down = u32(source_bit & 31)
            up = u32(target_bit & 31)
            source = words[source_row]
            target = result[target_row]
            for n in range(target.shape[0]):
                target[n] |= u32(u32(u32(source[n] >> down) & mask) << up)
            read += length
            written += length


def columns_as_rows(matrix: Array) -> Array:
    """A contiguous transpose."""
    source = np.ascontiguousarray(matrix).view(f"u{matrix.itemsize}")
    if matrix.size < _WORTH_COMPILING or len(matrix) % _ROWS_AT_ONCE:
        return source.T.copy().view(matrix.dtype)
    result = np.empty((matrix.shape[1], matrix.shape[0]), source.dtype)
    _read_columns(source, result)
    return result.view(matrix.dtype)


@hot_loop
def _read_columns(source: Array, result: Array) -> None:
    """Read a few rows side by side, in strips whose part of `result` stays in the cache."""
    rows, columns = source.shape
    strip = 128
    for first in range(0, columns, strip):
        for top in range(0, rows, _ROWS_AT_ONCE):
            band = source[top : top + _ROWS_AT_ONCE]
            for column in range(first, min(first + strip, columns)):
                line = result[column, top:]
                for row in range(_ROWS_AT_ONCE):
                    line[row] = band[row, np.uint64(column)]
