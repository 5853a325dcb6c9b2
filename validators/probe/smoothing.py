"""Recognise and undo factors per channel that AWQ or SmoothQuant moved between norms and projections."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import torch

from gptqkit.validators.probe.parameters import StoredWeight
from gptqkit.validators.probe.streamed_model import StreamedModel

_MOST_NEIGHBOURS = 8  # projections tried for each norm
_LARGEST_FACTOR = 256
_FITTING_ROUNDS = 3
_NORM_OFFSETS = (0, 1)  # Gemma's norms store w - 1


def was_smoothed(
    source: StreamedModel, base: StreamedModel, vectors: Iterable[StoredWeight], matrices: Sequence[StoredWeight]
) -> bool:
    """Whether a norm was changed, and a projection beside it undoes that. Damage to a norm has no such twin."""
    norms = [vector for vector in vectors if "norm" in vector.name or "ln" in vector.name]
    return any(_is_changed_and_undone(source, base, norm, matrices) for norm in norms)


def with_factors_of(ours: Any, theirs: Any) -> Any:
    """The base's matrix, with its columns and rows scaled by turns to the sizes of ours."""
    for _ in range(_FITTING_ROUNDS):
        for axis in (0, 1):
            factors = ours.norm(dim=axis, keepdim=True) / theirs.norm(dim=axis, keepdim=True)
            theirs = theirs * factors.nan_to_num(1, 1, 1).clamp(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)
    return theirs


def _is_changed_and_undone(
    source: StreamedModel, base: StreamedModel, norm: StoredWeight, matrices: Sequence[StoredWeight]
) -> bool:
    """Whether this norm differs from the base's, and the columns of a projection in its layer differ inversely."""
    our_norm = source.read(norm.region)
    base_norm = base.read(norm.region)
    if torch.allclose(our_norm, base_norm, rtol=0.05, atol=1e-3):
        return False
    layer, _, _ = norm.name.rpartition(".")
    in_layer = (matrix for matrix in matrices if matrix.name.startswith(f"{layer}."))
    neighbours = (matrix for matrix in in_layer if len(our_norm) in matrix.tensor.shape)
    for matrix in islice(neighbours, _MOST_NEIGHBOURS):
        our_columns = source.read_matrix(matrix.region, matrix.name).norm(dim=0)
        base_columns = base.read_matrix(matrix.region, matrix.name).norm(dim=0)
        same_width = our_columns.shape == base_columns.shape == our_norm.shape
        if same_width and _cancels(our_norm, base_norm, our_columns / base_columns):
            return True
    return False


def _cancels(our_norm: Any, base_norm: Any, column_factors: Any) -> bool:
    """Whether the columns' factors take back over half of the norm's change, on a log scale."""
    for offset in _NORM_OFFSETS:
        change = ((our_norm + offset) / (base_norm + offset)).abs().log()
        remaining = change + column_factors.log()
        if remaining.abs().nanmean() < change.abs().nanmean() / 2:
            return True
    return False
