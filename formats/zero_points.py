"""GPTQ's stored zero points. v2 stores z. v1 stores z - 1, and its writers disagree about z = 0."""

from functools import lru_cache
from typing import Literal, TypeAlias

import numpy as np

from gptqkit.formats.dtypes import Array, raw_bits
from gptqkit.formats.fields import pack_rows, unpack_rows
from gptqkit.formats.layer import none_if_symmetric

ZeroRule: TypeAlias = Literal["carry", "wrap", "plain"]
ZERO_RULES = ("carry", "wrap", "plain")
# "offset4" is GPTQModel's 3-bit format before 7.0, which took 4 from every field, word by word.
Reading: TypeAlias = ZeroRule | Literal["v2", "offset4"]


@lru_cache(maxsize=64)
def _repeated(value: int, bits: int, count: int) -> Array:
    return pack_rows(np.full((1, count), value), bits)


def encode(zeros: Array | None, bits: int, shape: tuple[int, int], offset: int) -> Array:
    """int32 words holding z - offset, packed along N."""
    if zeros is None:
        return _repeated((1 << (bits - 1)) - offset, bits, shape[1]).repeat(shape[0], axis=0).view(np.int32)
    return pack_rows(zeros - offset, bits).view(np.int32)


def decode(words: Array, bits: int, outputs: int, reading: Reading) -> tuple[Array | None, int, bool]:
    """True zero points (None if symmetric), the count of ambiguous fields, and whether those look smeared."""
    offset = {"v2": 0, "offset4": 4}.get(reading, 1)
    symmetric_row = _repeated((1 << (bits - 1)) - offset, bits, outputs)
    if words.tobytes() == symmetric_row.tobytes() * len(words):
        return None, 0, False
    if reading == "offset4":
        return _add_to_words(words, bits, outputs, offset), 0, False
    stored = unpack_rows(words, bits, outputs)
    if reading == "v2":
        return none_if_symmetric(stored, bits), 0, False
    top = (1 << bits) - 1
    all_ones = stored == top
    count = int(np.count_nonzero(all_ones))
    if not count or reading == "plain":
        zeros = stored + 1
    else:
        zeros = (stored + 1) & top if reading == "wrap" else _add_to_words(words, bits, outputs, 1)
    return none_if_symmetric(zeros, bits), count, bool(count) and _smeared(all_ones, bits, 8 * words.itemsize)


def _add_to_words(words: Array, bits: int, outputs: int, amount: int) -> Array:
    addend = _repeated(amount, bits, 32 * words.shape[1]).view(raw_bits(words).dtype)[:, : words.shape[1]]
    return unpack_rows(raw_bits(words) + addend, bits, outputs)


def _smeared(all_ones: Array, bits: int, word_bits: int) -> bool:
    """An unmasked -1 fills the rest of its word. True if that explains every all-ones field, and some were lost."""
    starts = np.arange(all_ones.shape[1]) * bits
    same_word = starts[:-1] // word_bits == (starts[1:] + bits - 1) // word_bits
    spreading = all_ones[:, :-1] & same_word
    return bool(spreading.any() and all_ones[:, 1:][spreading].all())
