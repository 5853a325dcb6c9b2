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
_NIBBLES = 8  # in a word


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


class NibbleRows:
    """4-bit codes with a row for each input, so that selecting an input does not read its seven neighbours too."""

    def __init__(self, words: Array) -> None:
        """Take over these words, and overwrite them. Their columns must number a multiple of eight."""
        self._rows = np.ascontiguousarray(words).reshape(_NIBBLES * len(words), words.shape[1] // _NIBBLES)
        _deal_nibbles(self._rows)

    def select(self, index: Array) -> Array:
        """What `select_fields` gives for the words as they were. The index must fill whole words."""
        if len(index) % _NIBBLES or index.min() < 0 or index.max() >= len(self._rows):
            raise ValueError("the fields do not fill whole words, or lie outside the packed tensor")
        selected = self._rows.take(index, axis=0)
        _deal_nibbles(selected)
        return selected.reshape(len(index) // _NIBBLES, -1)


@hot_loop
def _deal_nibbles(rows: Array) -> None:
    """Of each eight rows, nibble i of the j-th becomes nibble j of the i-th."""

    def deal(x: np.uint32, y: np.uint32, width: int, low: int) -> tuple[np.uint32, np.uint32]:
        """The low half of each piece of x beside y's, and then their high halves."""
        return u32(u32(x & low) | u32(u32(y & low) << width)), u32(u32(u32(x >> width) & low) | u32(y & ~low))

    for top in range(0, len(rows), 8):
        r = rows[top : top + 8]
        r0, r1, r2, r3, r4, r5, r6, r7 = r[0], r[1], r[2], r[3], r[4], r[5], r[6], r[7]
        for n in range(rows.shape[1]):
            even_01, odd_01 = deal(r0[n], r1[n], 4, 0x0F0F0F0F)
            even_23, odd_23 = deal(r2[n], r3[n], 4, 0x0F0F0F0F)
            even_45, odd_45 = deal(r4[n], r5[n], 4, 0x0F0F0F0F)
            even_67, odd_67 = deal(r6[n], r7[n], 4, 0x0F0F0F0F)
            low_04, low_26 = deal(even_01, even_23, 8, 0x00FF00FF)
            low_15, low_37 = deal(odd_01, odd_23, 8, 0x00FF00FF)
            high_04, high_26 = deal(even_45, even_67, 8, 0x00FF00FF)
            high_15, high_37 = deal(odd_45, odd_67, 8, 0x00FF00FF)
            r0[n], r4[n] = deal(low_04, high_04, 16, 0x0000FFFF)
            r1[n], r5[n] = deal(low_15, high_15, 16, 0x0000FFFF)
            r2[n], r6[n] = deal(low_26, high_26, 16, 0x0000FFFF)
            r3[n], r7[n] = deal(low_37, high_37, 16, 0x0000FFFF)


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
