"""Line up the hidden channels of two MLPs, which a conversion may have reordered, padded or rescaled."""

from typing import Any

import numpy as np
import torch
from torch.nn.functional import normalize, pad

_MATCHED_COLUMNS = 256  # of each matrix; enough to tell channels apart
_ROWS_AT_ONCE = 2048  # bounds the memory of the table of likenesses
_UNMATCHED = -1


def by_channel(mlp: list[Any], width: int) -> list[Any]:
    """An MLP's matrices with a row for each hidden channel, padded with zeros to `width` rows.

    They are given as [N, K], the down projection last. A fused gate and up comes back as two.
    """
    *feeders, down = mlp
    channels = down.shape[1]
    matrices = []
    for feeder in feeders:
        matrices += feeder.split(channels)
    matrices.append(down.T)
    return [_padded(matrix, width) for matrix in matrices]


def match_channels(ours: list[Any], theirs: list[Any]) -> Any:
    """For each of our hidden channels, the base's most like it, as a folded act-order needs.

    The result is always a permutation and applies to the whole MLP, so it cannot excuse a change of function.
    """
    base_directions = _directions(theirs)
    nearest = [(rows @ base_directions.T).max(dim=1) for rows in _directions(ours).split(_ROWS_AT_ONCE)]
    likeness = torch.cat([block.values for block in nearest]).numpy()
    choices = torch.cat([block.indices for block in nearest]).numpy()

    # Where several of ours choose one channel, the most like it gets it. The rest share out what is left.
    surest_first = np.argsort(-likeness, kind="stable")
    taken, first_to_choose = np.unique(choices[surest_first], return_index=True)
    order = np.full(len(choices), _UNMATCHED)
    order[surest_first[first_to_choose]] = taken
    order[order == _UNMATCHED] = np.setdiff1d(np.arange(len(choices)), taken)
    return torch.from_numpy(order)


def powers_of_two(ours: Any, theirs: Any) -> Any:
    """As a column: the power of two nearest to each row's size over the base's."""
    exponents = (ours.norm(dim=1) / theirs.norm(dim=1)).log2().round()
    return exponents.nan_to_num(0, 0, 0).exp2().unsqueeze(1)


def _padded(matrix: Any, rows: int) -> Any:
    if len(matrix) == rows:
        return matrix
    return pad(matrix, (0, 0, 0, rows - len(matrix)))


def _directions(matrices: list[Any]) -> Any:
    """A row for each channel that no rescale changes: the start of its row in each matrix, at unit length."""
    starts = [matrix[:, :_MATCHED_COLUMNS].nan_to_num(0, 0, 0) for matrix in matrices]
    return torch.cat([normalize(start) for start in starts], dim=1)
