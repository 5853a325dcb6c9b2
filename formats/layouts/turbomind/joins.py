"""The ways in which the ranks' files of one part are put together again.

Each is written from the engine's side, and shares nothing with the writer.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import numpy as np

from gptqkit.formats.dtypes import Array, raw_bits, same_bits
from gptqkit.formats.faults import unreadable
from gptqkit.formats.layouts.rules import PADDING_NOT_ZERO, WORKSPACE_INVALID
from gptqkit.formats.layouts.turbomind.codec import CODES_PER_WORD, GROUP_SIZE
from gptqkit.formats.tensor import StoredTensor, row_ranges


class Join(Protocol):
    """Makes a module's part from that part's file on each rank."""

    def __call__(self, part: str, ranks: list[StoredTensor]) -> Array: ...


@dataclass(frozen=True)
class AlongInputs:
    """The ranks hold successive rows, and then padding."""

    inputs: int

    def __call__(self, part: str, ranks: list[StoredTensor]) -> Array:
        rows = self.inputs if part == "codes" else self.inputs // GROUP_SIZE
        return _without_padding(ranks, rows, axis=0)


@dataclass(frozen=True)
class AlongOutputs:
    """The ranks hold successive columns, and then padding."""

    outputs: int

    def __call__(self, part: str, ranks: list[StoredTensor]) -> Array:
        return _without_padding(ranks, _stored_columns(part, self.outputs), axis=1)


@dataclass(frozen=True)
class Section:
    """Every rank holds its share at these outputs of a fused matrix. Each run of `copies` ranks holds the same one."""

    start: int
    stop: int
    copies: int

    def __call__(self, part: str, ranks: list[StoredTensor]) -> Array:
        columns = slice(_stored_columns(part, self.start), _stored_columns(part, self.stop))
        shares = [rank.read()[..., columns].copy() for rank in ranks]
        for number, share in enumerate(shares):
            original = number - number % self.copies
            if not same_bits(share, shares[original]):
                message = f"The file must repeat values of {ranks[original].file}, and does not."
                raise unreadable(WORKSPACE_INVALID, message, ranks[number].file, cause="copies differ")
        return _concatenated(shares[:: self.copies], axis=-1)


def halves_apart(values: Array, head_dim: int) -> Array:
    """Put q's or k's columns in the model's order, which rotates i with i + d/2. The engine rotates neighbours."""
    return np.asarray(values.take(_stored_positions(values.shape[-1], head_dim), axis=-1))


@lru_cache(maxsize=16)
def _stored_positions(columns: int, head_dim: int) -> Array:
    """Where the engine holds each of the model's columns of q or k."""
    column = np.arange(columns)
    within_head = column % head_dim
    half, pair = np.divmod(within_head, head_dim // 2)
    stored_at: Array = column - within_head + 2 * pair + half
    return stored_at


@dataclass(frozen=True)
class VocabularyMatrix:
    """The embedding, whose columns the ranks share out, or the head, whose rows they do."""

    ranks: list[StoredTensor]
    split_by_rows: bool
    vocabulary: int
    padded_vocabulary: int
    hidden: int

    def blocks(self) -> Iterator[Array]:
        """The real rows, once the padding is seen to be zero."""
        is_padded = self.padded_vocabulary > self.vocabulary
        if is_padded and raw_bits(self._rows(self.vocabulary, self.padded_vocabulary)).any():
            message = "The rows that pad the vocabulary are not all zero."
            raise unreadable(PADDING_NOT_ZERO, message, self.ranks[0].file, cause="vocabulary padding")
        for start, stop in row_ranges((self.vocabulary, self.hidden)):
            yield self._rows(start, stop)

    def _rows(self, start: int, stop: int) -> Array:
        if not self.split_by_rows:
            return _concatenated([rank.rows(start, stop) for rank in self.ranks], axis=1)
        share = self.padded_vocabulary // len(self.ranks)
        pieces = []
        for number, rank in enumerate(self.ranks):
            own_start = max(start - number * share, 0)
            own_stop = min(stop - number * share, share)
            if own_start < own_stop:
                pieces.append(rank.rows(own_start, own_stop))
        return _concatenated(pieces, axis=0)


def _stored_columns(part: str, outputs: int) -> int:
    return outputs // CODES_PER_WORD if part == "codes" else outputs


def _concatenated(pieces: list[Array], axis: int) -> Array:
    """np.concatenate, without the copy of a single piece."""
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis)


def _without_padding(ranks: list[StoredTensor], size: int, axis: int) -> Array:
    """The ranks' shares joined and cut to `size`. What is cut off must be zero."""
    whole = _concatenated([rank.read() for rank in ranks], axis)
    if whole.shape[axis] == size:
        return whole
    real, padding = np.split(whole, [size], axis)
    if raw_bits(padding).any():
        message = "The MLP's padding holds a value that is not zero."
        raise unreadable(PADDING_NOT_ZERO, message, ranks[-1].file, cause="MLP padding")
    return real
