"""Cut and join canonical layers, for a kernel that cannot take the stored tensors. Every step is exact."""

from collections.abc import Sequence

import numpy as np

from gptqkit.formats.layer import Layer, none_if_symmetric, sorting_order
from gptqkit.formats.transforms import split_groups, take_inputs, take_outputs
from gptqkit.serving.packed import Window


def cut(layer: Layer, window: Window, group_size: int) -> Layer:
    """Sort the rows, keep the window, and split its groups to this size."""
    columns = slice(window.outputs.start, window.outputs.stop)
    zeros = None if layer.zeros is None else layer.zeros[:, columns]
    narrowed = Layer(layer.bits, layer.codes[:, columns], layer.scales[:, columns], zeros, layer.g_idx)
    rows = sorting_order(layer.g_idx)[window.inputs.start : window.inputs.stop]
    return split_groups(take_inputs(narrowed, rows), group_size)


def join(pieces: Sequence[Layer], outputs: int) -> Layer:
    """Set layers side by side, and add zero weights up to `outputs`."""
    first = pieces[0]
    codes = np.hstack([piece.codes for piece in pieces])
    scales = np.hstack([piece.scales for piece in pieces])
    zeros = np.hstack([piece.zero_points() for piece in pieces])
    layer = Layer(first.bits, codes, scales, none_if_symmetric(zeros, first.bits), first.g_idx)
    if layer.outputs == outputs:
        return layer
    index = np.arange(outputs)
    index[layer.outputs :] = -1
    return take_outputs(layer, index)


def has_zero_past_top(layer: Layer) -> bool:
    """Whether a zero point is 2^bits. An unwrapped v1 field can give that, and a kernel's field cannot hold it."""
    return layer.zeros is not None and int(layer.zeros.max()) >= 1 << layer.bits
