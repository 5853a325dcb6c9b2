"""Do to an adapter's tensors what a conversion did to the hidden channels of their modules."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from gptqkit.converter.rewrites.hidden_channels import PADDING, output_index, rearranged_tensor
from gptqkit.converter.rewrites.moves import ChannelMove, Rearrangement, Scaling
from gptqkit.formats.adapters.history import changes_role
from gptqkit.formats.adapters.reader import Entry, Part
from gptqkit.formats.adapters.sites import Role, Site
from gptqkit.formats.dtypes import FLOAT32, FLOAT64, Array, rounded, widened
from gptqkit.formats.tensor import Tensor, computed_whole


def moves_of(site: Site, moves: Sequence[ChannelMove]) -> list[ChannelMove]:
    """Those of its MLP's moves that change this module."""
    return [move for move in moves if changes_role(move.kind, site.role)]


def obstacle(parts: dict[Part, Entry], site: Site | None, moves: Sequence[ChannelMove]) -> str | None:
    """Why a module's tensors cannot follow these moves exactly, if they cannot."""
    if site is None or Part.UNKNOWN in parts:
        return "gptqkit does not know what this tensor does"
    if Part.MAGNITUDE in parts and site.role is Role.DOWN and any(isinstance(move, Scaling) for move in moves):
        return "DoRA divides by the length of each output's weights, and scaled inputs change that length"
    return None


def followed(entry: Entry, site: Site, moves: Sequence[ChannelMove], is_dora: bool) -> Tensor:
    """The tensor, lazily, after these moves of its module."""
    axis = _channel_axis(entry, site)
    if axis is None:
        return entry.tensor
    return along_channels(entry.tensor, axis, site.role, moves, keeps_a_length=is_dora and entry.part is Part.B)


def along_channels(
    tensor: Tensor, axis: int, role: Role | None, moves: Sequence[ChannelMove], keeps_a_length: bool = False
) -> Tensor:
    """Apply the moves to the axis that runs over the hidden channels of a module with this role."""
    copies = 2 if role is Role.GATE_UP else 1
    for move in moves:
        if isinstance(move, Scaling):
            tensor = _scaled(tensor, axis, move, role)
        else:
            tensor = _rearranged(tensor, axis, move, copies, keeps_a_length)
    return tensor


def _channel_axis(entry: Entry, site: Site) -> int | None:
    """The axis that runs over the hidden channels: a down projection's inputs, or a feeder's outputs."""
    is_down = site.role is Role.DOWN
    if entry.part is Part.WEIGHT:
        return 0 if is_down == site.inputs_first else 1
    if entry.part is Part.A:
        return 1 if is_down else None
    return None if is_down else entry.tensor.shape.index(site.outputs)


def _rearranged(tensor: Tensor, axis: int, move: Rearrangement, copies: int, keeps_a_length: bool) -> Tensor:
    index = partial(output_index, move.channels, copies, tensor.shape[axis] // copies)
    result = rearranged_tensor(tensor, axis, copies * move.width, index)
    if not keeps_a_length:
        return result

    def with_ones_as_padding() -> Array:
        # DoRA divides each output by the length of its weights. A new channel is silenced by its magnitude of zero.
        values = result.read()
        values[index() == PADDING] = rounded(np.ones(1), values.dtype)
        return values

    return computed_whole(result.dtype, result.shape, result.file, with_ones_as_padding)


def _scaled(tensor: Tensor, axis: int, move: Scaling, role: Role | None) -> Tensor:
    """In float32 at least, where a power of two costs a 16-bit value no bits."""
    dtype = FLOAT64 if tensor.dtype == FLOAT64 else FLOAT32
    factors = move.factors.astype(FLOAT64)
    if role is Role.GATE_UP:
        factors = np.concatenate([np.ones_like(factors), factors])
    along_axis = factors.reshape([-1 if other == axis else 1 for other in range(len(tensor.shape))])
    operation = np.divide if role is Role.DOWN else np.multiply
    return computed_whole(
        dtype, tensor.shape, tensor.file, lambda: rounded(operation(widened(tensor.read()), along_axis), dtype)
    )
