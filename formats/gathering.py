"""The packers' quick ways to pick inputs or outputs out of a large module.

The proof makes the same moves with its own loops, in unpacking.py, so that neither can hide the other's mistake.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from gptqkit.formats.dtypes import Array, raw_bits
from gptqkit.formats.fields import gather_fields
from gptqkit.formats.jit import hot_loop

u32 = np.uint32
_NIBBLES = 8  # in a word


def gather_inputs(codes: Array, picks: Sequence[Array], bits: int) -> Iterator[Array]:
    """The codes of each pick of inputs, in turn. It may overwrite `codes`.

    Picking a 4-bit input reads the seven that share its words too. So each input first gets a row of its own.
    """
    sizes = [codes.shape[1], *map(len, picks)]
    if bits != 4 or any(size % _NIBBLES for size in sizes):
        yield from (gather_fields(codes, pick, bits) for pick in picks)
        return
    rows = np.ascontiguousarray(codes).reshape(_NIBBLES * len(codes), -1)
    _transpose_nibbles(rows)
    for pick in picks:
        _check_within(pick, len(rows))
        picked = rows.take(pick, axis=0)
        _transpose_nibbles(picked)
        yield picked.reshape(-1, codes.shape[1])


@hot_loop
def _transpose_nibbles(rows: Array) -> None:
    """Transpose each eight words of a column as a square of nibbles, in place.

    It swaps the square's off-diagonal quarters, then those of each quarter, then single nibbles.
    """

    def swap(x: np.uint32, y: np.uint32, width: int, mask: int) -> tuple[np.uint32, np.uint32]:
        moved = u32(u32(u32(x >> width) ^ y) & mask)
        return u32(x ^ u32(moved << width)), u32(y ^ moved)

    for first in range(0, len(rows), 8):
        row = rows[first : first + 8]
        row0, row1, row2, row3, row4, row5, row6, row7 = row[0], row[1], row[2], row[3], row[4], row[5], row[6], row[7]
        for n in range(rows.shape[1]):
            a, e = swap(row0[n], row4[n], 16, 0x0000FFFF)
            b, f = swap(row1[n], row5[n], 16, 0x0000FFFF)
            c, g = swap(row2[n], row6[n], 16, 0x0000FFFF)
            d, h = swap(row3[n], row7[n], 16, 0x0000FFFF)
            a, c = swap(a, c, 8, 0x00FF00FF)
            b, d = swap(b, d, 8, 0x00FF00FF)
            e, g = swap(e, g, 8, 0x00FF00FF)
            f, h = swap(f, h, 8, 0x00FF00FF)
            row0[n], row1[n] = swap(a, b, 4, 0x0F0F0F0F)
            row2[n], row3[n] = swap(c, d, 4, 0x0F0F0F0F)
            row4[n], row5[n] = swap(e, f, 4, 0x0F0F0F0F)
            row6[n], row7[n] = swap(g, h, 4, 0x0F0F0F0F)


def gather_columns(arrays: Sequence[Array], picks: Sequence[Array]) -> Array:
    """Each array's pick of columns, side by side. The arrays have one dtype, and one or two axes."""
    first = arrays[0]
    result = np.empty((*first.shape[:-1], sum(map(len, picks))), first.dtype)
    start = 0
    for values, pick in zip(arrays, picks, strict=True):
        if (values.dtype, values.shape[:-1]) != (first.dtype, first.shape[:-1]):
            raise ValueError("the arrays do not fit side by side")
        _check_within(pick, values.shape[-1])
        source = np.atleast_2d(np.ascontiguousarray(raw_bits(values)))
        _copy_columns(source, pick.astype(u32), start, np.atleast_2d(raw_bits(result)))
        start += len(pick)
    return result


@hot_loop
def _copy_columns(values: Array, pick: Array, start: int, result: Array) -> None:
    """Copy the picked columns into those of `result` from `start` on."""
    for row in range(values.shape[0]):
        source = values[row]
        target = result[row, start:]
        for n in range(pick.shape[0]):
            target[n] = source[pick[n]]


def _check_within(index: Array, size: int) -> None:
    if index.min(initial=0) < 0 or index.max(initial=-1) >= size:
        raise ValueError("an index lies outside the tensor")
