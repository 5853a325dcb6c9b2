"""Bit fields in 32-bit words: one little-endian stream, in which value i takes bits i*b to i*b + b - 1."""

import math

import numpy as np

from gptqkit.formats.dtypes import Array, raw_bits
from gptqkit.formats.jit import hot_loop

u32 = np.uint32
_WORTH_TILING = 1 << 16  # elements; NumPy transposes a smaller matrix within the cache


def divide_up(value: int, divisor: int) -> int:
    """The quotient, rounded up."""
    return -(-value // divisor)


def word_count(values: int, bits: int, word_bits: int = 32) -> int:
    """How many words so many fields take."""
    return -(-values * bits // word_bits)


def round_up(value: int, multiple: int) -> int:
    return divide_up(value, multiple) * multiple


def fields_in_whole_words(bits: int) -> int:
    """The fewest fields that end where a word does. At 3 bits that takes three words."""
    return 32 // math.gcd(32, bits)


def unpack_rows(words: Array, bits: int, count: int) -> Array:
    """Each row's first `count` fields as int16. For small tensors, such as zero points; any word size."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits:  # these straddle bytes, so go through single bits
        stream = np.unpackbits(data, axis=1, count=count * bits, bitorder="little").reshape(len(data), count, bits)
        return np.packbits(stream, axis=2, bitorder="little")[:, :, 0].astype(np.int16)
    per_byte = 8 // bits
    values = np.empty((len(data), data.shape[1] * per_byte), np.int16)
    for position in range(per_byte):
        values[:, position::per_byte] = (data >> (bits * position)) & ((1 << bits) - 1)
    return np.ascontiguousarray(values[:, :count])


def pack_rows(values: Array, bits: int) -> Array:
    """The inverse of `unpack_rows`, as uint32. Values must fit their fields."""
    rows, count = values.shape
    small = np.ascontiguousarray(values, np.uint8)
    data = np.zeros((rows, 4 * word_count(count, bits)), np.uint8)
    if 8 % bits:
        stream = np.unpackbits(small[:, :, None], axis=2, count=bits, bitorder="little").reshape(rows, -1)
        data[:, : divide_up(count * bits, 8)] = np.packbits(stream, axis=1, bitorder="little")
    else:
        for position in range(8 // bits):
            part = small[:, position :: 8 // bits]
            data[:, : part.shape[1]] |= part << (bits * position)
    return data.view(u32)


def gather_fields(words: Array, origin: Array, width: int) -> Array:
    """Rearrange every column's stream alike: field i of the result is field origin[i], or 0 where that is -1."""
    if 32 % width:  # these straddle words, so move their bits one by one
        bit_origin = origin[:, None] * width + np.arange(width)
        origin = np.where(origin[:, None] < 0, -1, bit_origin).ravel()
        width = 1
    per_word = 32 // width
    table = np.full(round_up(len(origin), per_word), -1, np.int64)
    table[: len(origin)] = origin
    if table.max(initial=-1) >= len(words) * per_word:
        raise ValueError("a field lies outside the packed tensor")
    result = np.empty((len(table) // per_word, words.shape[1]), u32)
    if width == 4 and table.min(initial=0) >= 0:
        _gather_nibbles(np.ascontiguousarray(words), table, result)
    else:
        _gather(np.ascontiguousarray(words), table, width, result)
    return result


@hot_loop
def _gather_nibbles(words: Array, origin: Array, result: Array) -> None:
    """The common case, at twice the speed: fixed shifts, and each word is written once."""

    def source(field: int) -> tuple[Array, np.uint32]:
        return words[origin[field] >> 3], u32(4 * (origin[field] & 7))

    def pair(low: tuple[Array, np.uint32], high: tuple[Array, np.uint32], n: int) -> np.uint32:
        return u32(u32(u32(low[0][n] >> low[1]) & 15) | u32(u32(u32(high[0][n] >> high[1]) & 15) << 4))

    for row in range(result.shape[0]):
        out, at = result[row], 8 * row
        a, b, c, d = source(at), source(at + 1), source(at + 2), source(at + 3)
        e, f, g, h = source(at + 4), source(at + 5), source(at + 6), source(at + 7)
        for n in range(out.shape[0]):
            out[n] = pair(a, b, n) | u32(pair(c, d, n) << 8) | u32(pair(e, f, n) << 16) | u32(pair(g, h, n) << 24)


@hot_loop
def _gather(words: Array, origin: Array, width: int, result: Array) -> None:
    """Any width that divides a word. An origin of -1 reads field 0 through an empty mask."""
    per_word = 32 // width
    ones = (1 << width) - 1
    for row in range(result.shape[0]):
        out = result[row]
        # Four fields a pass: enough to hide the store, few enough to stay in registers.
        for first in range(0, per_word, 4):
            at = row * per_word + first
            a, b, c, d = origin[at], origin[at + 1], origin[at + 2], origin[at + 3]
            mask_a, mask_b = u32(ones if a >= 0 else 0), u32(ones if b >= 0 else 0)
            mask_c, mask_d = u32(ones if c >= 0 else 0), u32(ones if d >= 0 else 0)
            a, b, c, d = max(a, 0) * width, max(b, 0) * width, max(c, 0) * width, max(d, 0) * width
            row_a, row_b, row_c, row_d = words[a >> 5], words[b >> 5], words[c >> 5], words[d >> 5]
            from_a, from_b, from_c, from_d = u32(a & 31), u32(b & 31), u32(c & 31), u32(d & 31)
            to_a, to_b = u32(first * width & 31), u32((first + 1) * width & 31)
            to_c, to_d = u32((first + 2) * width & 31), u32((first + 3) * width & 31)
            # The first pass overwrites whatever the new array held.
            keep = u32(0xFFFFFFFF if first else 0)
            for n in range(out.shape[0]):
                out[n] = (
                    u32(out[n] & keep)
                    | u32(u32(u32(row_a[n] >> from_a) & mask_a) << to_a)
                    | u32(u32(u32(row_b[n] >> from_b) & mask_b) << to_b)
                    | u32(u32(u32(row_c[n] >> from_c) & mask_c) << to_c)
                    | u32(u32(u32(row_d[n] >> from_d) & mask_d) << to_d)
                )


def transposed(matrix: Array) -> Array:
    """A contiguous transpose, several times quicker than NumPy's on a large matrix."""
    source = np.ascontiguousarray(raw_bits(matrix))
    if matrix.size < _WORTH_TILING:
        return np.ascontiguousarray(source.T).view(matrix.dtype)
    result = np.empty(source.shape[::-1], source.dtype)
    _transpose(source, result)
    return result.view(matrix.dtype)


@hot_loop
def _transpose(source: Array, result: Array) -> None:
    """Copy through a 64 x 64 tile, which keeps both sides on whole cache lines, whatever their strides."""
    rows, columns = source.shape
    # The tile's rows are longer than 64, so that a column does not fall into one cache set.
    tile = np.empty((64, 72), source.dtype)
    for left in range(0, columns, 64):
        width = min(64, columns - left)
        for top in range(0, rows, 64):
            height = min(64, rows - top)
            for i in range(height):
                line = source[top + i, left:]
                for j in range(width):
                    tile[i, j] = line[j]
            for j in range(width):
                line = result[left + j, top:]
                for i in range(height):
                    line[i] = tile[i, j]
