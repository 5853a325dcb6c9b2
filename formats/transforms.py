"""Exact changes to a packed layer: select or pad its channels, split its groups, widen or mirror its codes."""

import numpy as np

from gptqkit.formats.dtypes import Array, raw_bits
from gptqkit.formats.fields import gather_fields, word_count
from gptqkit.formats.jit import hot_loop
from gptqkit.formats.layer import Layer, Spec, in_order, none_if_symmetric, sorting_order
from gptqkit.formats.tensor import row_ranges

u32 = np.uint32
_COLUMNS_AT_ONCE = 1024


def take_along(values: Array, index: Array, axis: int, fill: int = 0) -> Array:
    """Select along one axis. Where the index is -1, the result has the bits of `fill`."""
    result: Array = raw_bits(values).take(index, axis=axis)
    if index.min(initial=0) < 0:
        np.moveaxis(result, axis, 0)[index < 0] = fill
    return result.view(values.dtype)


def take_outputs(layer: Layer, index: Array) -> Layer:
    """Select, reorder or pad the outputs. In the index, -1 stands for a new output of zero weights."""
    codes = take_along(layer.codes, index, axis=1)
    scales = take_along(layer.scales, index, axis=1)
    zeros = None
    if layer.zeros is not None:
        # New outputs get the midpoint, which every layout can store.
        zeros = take_along(layer.zeros, index, axis=1, fill=1 << (layer.bits - 1))
    return Layer(layer.bits, codes, scales, zeros, layer.g_idx)


def take_inputs(layer: Layer, index: Array) -> Layer:
    """Select or reorder the inputs. Each keeps its group, so the index has no -1."""
    codes = gather_fields(layer.codes, index, layer.bits)
    return Layer(layer.bits, codes, layer.scales, layer.zeros, layer.g_idx[index])


def reorder_outputs_in_place(layer: Layer, index: Array) -> Layer:
    """As `take_outputs`, for a layer too large to hold twice. It overwrites the layer's codes."""
    for start, stop in row_ranges(layer.codes.shape):
        layer.codes[start:stop] = layer.codes[start:stop].take(index, axis=1)
    zeros = None if layer.zeros is None else layer.zeros.take(index, axis=1)
    return Layer(layer.bits, layer.codes, take_along(layer.scales, index, axis=1), zeros, layer.g_idx)


def reorder_inputs_in_place(layer: Layer, index: Array) -> Layer:
    """As `take_inputs`, likewise."""
    for start in range(0, layer.outputs, _COLUMNS_AT_ONCE):
        columns = layer.codes[:, start : start + _COLUMNS_AT_ONCE]
        columns[:] = gather_fields(columns, index, layer.bits)
    return Layer(layer.bits, layer.codes, layer.scales, layer.zeros, layer.g_idx[index])


def split_groups(layer: Layer, group_size: int) -> Layer:
    """Regroup the inputs by this size, and drop the groups that no input uses.

    Each new group must lie inside an old one, whose scale and zero point it repeats.
    """
    order = sorting_order(layer.g_idx)
    sorted_groups = in_order(layer.inputs, group_size)
    g_idx = np.empty_like(layer.g_idx)
    g_idx[order] = sorted_groups
    parents = np.empty(sorted_groups[-1] + 1, np.int32)
    parents[sorted_groups] = layer.g_idx[order]
    zeros = None if layer.zeros is None else layer.zeros[parents]
    return Layer(layer.bits, layer.codes, layer.scales[parents], zeros, g_idx)


def widen(layer: Layer, bits: int) -> Layer:
    """Store the codes in more bits. code - zero fits around the new midpoint, so the result is symmetric."""
    offsets = (1 << (bits - 1)) - layer.zero_points()
    codes = _recoded(layer, bits, flips=np.zeros_like(offsets), offsets=offsets)
    return Layer(bits, codes, layer.scales, None, layer.g_idx)


def widened_spec(spec: Spec, bits: int) -> Spec:
    """The spec of a layer after `widen`."""
    return spec._replace(bits=bits, symmetric=True, zero_at_floor=False, zero_past_top=False)


def mirror(layer: Layer) -> Layer:
    """Turn every zero point of 0 into the top value, which v1 can store: s (q - 0) = -s ((top - q) - top)."""
    zeros = layer.zero_points()
    at_floor = zeros == 0
    top = (1 << layer.bits) - 1
    flips = np.where(at_floor, top, 0).astype(np.int16)
    codes = _recoded(layer, layer.bits, flips=flips, offsets=np.zeros_like(flips))
    scales = _negated(layer.scales, at_floor)
    return Layer(layer.bits, codes, scales, none_if_symmetric(zeros | flips, layer.bits), layer.g_idx)


def _negated(floats: Array, where: Array) -> Array:
    """Flip the sign bits, since NumPy has no arithmetic for bfloat16."""
    bits = raw_bits(floats)
    signs = where.astype(bits.dtype) << (8 * floats.itemsize - 1)
    result: Array = (bits ^ signs).view(floats.dtype)
    return result


def _recoded(layer: Layer, bits: int, flips: Array, offsets: Array) -> Array:
    """The codes at this width, each as (code XOR flip) + offset. Flips and offsets are [groups, outputs]."""
    result = np.zeros((word_count(layer.inputs, bits), layer.outputs), u32)
    codes = np.ascontiguousarray(layer.codes)
    _recode(codes, layer.bits, layer.g_idx, np.ascontiguousarray(flips), np.ascontiguousarray(offsets), bits, result)
    return result


@hot_loop
def _recode(codes: Array, bits: int, g_idx: Array, flips: Array, offsets: Array, new_bits: int, result: Array) -> None:
    """Write each code into `result`, which starts as zeros, as (code XOR flip) + offset by its group."""
    mask = u32((1 << bits) - 1)
    values = np.empty(codes.shape[1], u32)
    for k in range(g_idx.shape[0]):
        # A 3-bit field may straddle two words. Multiplying by `up` shifts left, and by 32 places gives 0.
        start, target = k * bits, k * new_bits
        low, high = codes[start >> 5], codes[(start + bits - 1) >> 5]
        down, up = u32(start & 31), u32(1 << (32 - (start & 31)))
        flip, offset, out, place = flips[g_idx[k]], offsets[g_idx[k]], result[target >> 5], u32(1 << (target & 31))
        for n in range(values.shape[0]):
            code = u32(u32(low[n] >> down) | u32(high[n] * up)) & mask
            values[n] = u32(u32(code ^ u32(flip[n])) + u32(offset[n]))
        for n in range(values.shape[0]):
            out[n] |= u32(values[n] * place)
        if (target & 31) + new_bits > 32:  # the new field spills into the next word
            out, shift = result[(target >> 5) + 1], u32(-target & 31)
            for n in range(values.shape[0]):
                out[n] |= u32(values[n] >> shift)
