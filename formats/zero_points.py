"""GPTQ's stored zero points. v2 stores z. v1 stores z - 1, and its writers disagree about z = 0.

Such a zero point leaves a field of all ones. A zero rule says how to add the one back: `plain` gives 2^bits, `wrap`
gives 0, and `carry` adds to whole words, so that the next field gets back what was borrowed from it.
"""

from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from gptqkit.formats.dtypes import Array, raw_bits
from gptqkit.formats.fields import pack_rows, unpack_rows, word_count
from gptqkit.formats.layer import none_if_symmetric

ZeroRule: TypeAlias = Literal["carry", "wrap", "plain"]
ZERO_RULES = ("carry", "wrap", "plain")
# "offset4" is GPTQModel's 3-bit format before 7.0, which took 4 from every field, word by word.
Reading: TypeAlias = ZeroRule | Literal["v2", "offset4"]
# How much less than the true zero point a field holds.
OFFSETS: dict[Reading, int] = {"carry": 1, "wrap": 1, "plain": 1, "v2": 0, "offset4": 4}


class DecodedZeros(NamedTuple):
    """True zero points, with what their stored form showed."""

    zeros: Array | None  # None if all are the midpoint
    all_ones_fields: int = 0  # v1 fields that the zero rules read differently
    smeared: bool = False  # and they run to the ends of their words


_SYMMETRIC = DecodedZeros(None)


def encode(zeros: Array | None, bits: int, shape: tuple[int, int], offset: int) -> Array:
    """Pack z - offset along N, into int32 words. `shape` is [G, N]."""
    if zeros is not None:
        return pack_rows(zeros - offset, bits).view(np.int32)
    groups, outputs = shape
    return _symmetric_row(bits, outputs, offset).repeat(groups, axis=0).view(np.int32)


def decode(words: Array, bits: int, outputs: int, reading: Reading) -> DecodedZeros:
    """Unpack the true zero points."""
    offset = OFFSETS[reading]
    # Most layers are symmetric, and comparing bytes shows it without unpacking.
    if words.tobytes() == _row_of(2 ** (bits - 1) - offset, bits, outputs) * len(words):
        return _SYMMETRIC
    if reading == "offset4":
        return DecodedZeros(_add_to_words(words, bits, outputs, offset))
    if reading == "v2":
        return DecodedZeros(none_if_symmetric(unpack_rows(words, bits, outputs), bits))
    return _decode_v1(words, bits, outputs, reading)


def _decode_v1(words: Array, bits: int, outputs: int, rule: ZeroRule) -> DecodedZeros:
    """Add the one back, by the rule."""
    stored = unpack_rows(words, bits, outputs)
    top = (1 << bits) - 1
    all_ones = stored == top
    count = int(np.count_nonzero(all_ones))
    if not count or rule == "plain":
        zeros = stored + 1
    elif rule == "wrap":
        zeros = (stored + 1) & top
    else:
        zeros = _add_to_words(words, bits, outputs, 1)
    smeared = count > 0 and _is_smeared(all_ones, bits, 8 * words.itemsize)
    return DecodedZeros(none_if_symmetric(zeros, bits), count, smeared)


@lru_cache(maxsize=64)
def _symmetric_row(bits: int, outputs: int, offset: int) -> Array:
    """For writing: the words of one group whose zero points are all the midpoint."""
    return pack_rows(np.full((1, outputs), (1 << (bits - 1)) - offset), bits)


@lru_cache(maxsize=64)
def _row_of(value: int, bits: int, count: int) -> bytes:
    """For reading, without the packer's help: whole 32-bit words with this value in each of `count` fields."""
    one_in_every_field = ((1 << (bits * count)) - 1) // ((1 << bits) - 1)
    return (value % (1 << bits) * one_in_every_field).to_bytes(4 * word_count(count, bits), "little")


def _add_to_words(words: Array, bits: int, outputs: int, amount: int) -> Array:
    """Add to every field by adding to whole words, so that carries cross fields. Returns the fields."""
    unsigned = raw_bits(words)
    row_length = words.shape[1]
    # More fields than any word size needs, cut down to the row.
    addend = np.frombuffer(_row_of(amount, bits, 32 * row_length), unsigned.dtype, row_length)
    return unpack_rows(unsigned + addend, bits, outputs)


def _is_smeared(all_ones: Array, bits: int, word_bits: int) -> bool:
    """Whether an unmasked -1, which fills the rest of its word, explains every all-ones field and overwrote some."""
    starts = np.arange(all_ones.shape[1]) * bits
    next_ends_in_same_word = starts[:-1] // word_bits == (starts[1:] + bits - 1) // word_bits
    spreading = all_ones[:, :-1] & next_ends_in_same_word
    return bool(spreading.any() and all_ones[:, 1:][spreading].all())
