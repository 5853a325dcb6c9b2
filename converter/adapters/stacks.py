"""PEFT's one pair of matrices for all the experts of a block, in which each expert follows its own moves.

Of E experts with rank r, expert e has the r rows of A from e * r on, and every E-th column of B from e on.
"""

from collections.abc import Sequence

import numpy as np

from gptqkit.converter.adapters.tensors import along_channels
from gptqkit.converter.rewrites.moves import ChannelMove
from gptqkit.formats.adapters.reader import Entry, Part
from gptqkit.formats.adapters.sites import Role, Site
from gptqkit.formats.dtypes import Array, rounded
from gptqkit.formats.tensor import Tensor, computed_whole


def stack_obstacle(parts: dict[Part, Entry], is_interleaved: bool) -> str | None:
    """Why the pair cannot be taken apart by channel, if it cannot."""
    if parts.keys() != {Part.A, Part.B}:
        return "gptqkit knows only lora_A and lora_B of stacked experts"
    if is_interleaved:
        return "the gate and up outputs of these stacked experts alternate"
    # Releases of PEFT differ in which of the two faces the inputs, so only their sizes tell.
    if parts[Part.A].tensor.shape[1] == parts[Part.B].tensor.shape[0]:
        return "the stacked experts are square, so nothing shows which of its two matrices faces their channels"
    return None


def followed_stack(entry: Entry, site: Site, moves_by_expert: Sequence[Sequence[ChannelMove]]) -> Tensor:
    """One matrix of the pair, lazily, after each expert's moves."""
    tensor = entry.tensor
    axis = 1 if entry.part is Part.A else 0
    if tensor.shape[axis] == site.outputs:
        return tensor  # it faces the model's hidden size
    role = Role.DOWN if tensor.shape[axis] == site.inputs else Role.GATE_UP
    rank = tensor.shape[1 - axis] // site.experts

    def place(expert: int) -> tuple[slice, slice]:
        if entry.part is Part.A:
            return np.s_[expert * rank : (expert + 1) * rank, :]
        return np.s_[:, expert :: site.experts]

    def moved(values: Array, expert: int) -> Tensor:
        own = values[place(expert)]
        share = computed_whole(own.dtype, own.shape, tensor.file, lambda: own)
        return along_channels(share, axis, role, moves_by_expert[expert])

    no_values = np.broadcast_to(np.zeros((), tensor.dtype), tensor.shape)
    outlines = [moved(no_values, expert) for expert in range(site.experts)]
    dtype = max((outline.dtype for outline in outlines), key=lambda dtype: dtype.itemsize)
    channels = outlines[0].shape[axis]
    shape = (tensor.shape[0], channels) if entry.part is Part.A else (channels, tensor.shape[1])

    def compute() -> Array:
        values = tensor.read()
        result = np.empty(shape, dtype)
        for expert in range(site.experts):
            result[place(expert)] = rounded(moved(values, expert).read(), dtype)
        return result

    return computed_whole(dtype, shape, tensor.file, compute)
