"""Select, reorder or pad a module's inputs or outputs. In an index, -1 stands for a channel of zero weights."""

import numpy as np

from gptqkit.formats.dtypes import Array, raw_bits
from gptqkit.formats.fields import gather_fields
from gptqkit.formats.layer import Layer


def take_along(values: Array, index: Array, axis: int, fill: int = 0) -> Array:
    result: Array = raw_bits(values).take(index, axis=axis)
    if index.min(initial=0) < 0:
        np.moveaxis(result, axis, 0)[index < 0] = fill
    return result.view(values.dtype)


def take_outputs(layer: Layer, index: Array) -> Layer:
    """New outputs get a zero scale, and the midpoint as their zero point so that a symmetric layer stays so."""
    zeros = None if layer.zeros is None else take_along(layer.zeros, index, 1, 1 << (layer.bits - 1))
    return Layer(layer.bits, take_along(layer.codes, index, 1), take_along(layer.scales, index, 1), zeros, layer.g_idx)


def take_inputs(layer: Layer, index: Array) -> Layer:
    """`index` has no -1: each input keeps its group."""
    return Layer(
        layer.bits, gather_fields(layer.codes, index, layer.bits), layer.scales, layer.zeros, layer.g_idx[index]
    )
