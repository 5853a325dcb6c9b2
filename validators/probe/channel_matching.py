"""Line up the hidden channels of two MLPs, which a conversion may have reordered, padded or rescaled."""

from typing import Any

import numpy as np
import torch
from torch.nn.functional import normalize, pad

_MATCHED_COLUMNS, _MATCHED_ROWS = 256, 2048


def by_channel(ours: list[Any], theirs: list[Any]) -> list[list[Any]]:
    """Both MLPs with a row for each hidden channel in every matrix, and padded with zeros to one width.

    Each is given as its [N, K] matrices, the down projection last. A fused gate and up comes back as two.
    """
    width, sides = max(ours[-1].shape[1], theirs[-1].shape[1]), []
    for *feeders, down in (ours, theirs):
        matrices = [*(part for feeder in feeders for part in feeder.split(down.shape[1])), down.T]
        sides.append([x if len(x) == width else pad(x, (0, 0, 0, width - len(x))) for x in matrices])
    return sides


def matching(ours: list[Any], theirs: list[Any]) -> Any:
    """For each of our hidden channels, the base's most like it, as a folded act-order needs.

    The result is always a permutation and applies to the whole MLP, so it cannot excuse a change of function.
    """
    left, right = (
        torch.cat([normalize(x[:, :_MATCHED_COLUMNS].nan_to_num(0, 0, 0)) for x in side], dim=1)
        for side in (ours, theirs)
    )
    nearest = [(rows @ right.T).max(dim=1) for rows in left.split(_MATCHED_ROWS)]
    likeness, best = (torch.cat(parts).numpy() for parts in zip(*nearest, strict=True))
    surest_first = np.argsort(-likeness, kind="stable")
    taken, claimants = np.unique(best[surest_first], return_index=True)
    order = np.full(len(best), -1)
    order[surest_first[claimants]] = taken
    order[order < 0] = np.setdiff1d(np.arange(len(best)), taken)
    return torch.from_numpy(order)


def powers_of_two(ours: Any, theirs: Any) -> Any:
    """As a column: the power of two nearest to each row's size over the base's."""
    return (ours.norm(dim=1) / theirs.norm(dim=1)).log2().round().nan_to_num(0, 0, 0).exp2()[:, None]
