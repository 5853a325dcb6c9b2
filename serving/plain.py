"""Exact steps from any stored module to a rank's share of it in plain, in-order GPTQ. The codes stay packed."""

import math
from collections.abc import Sequence

import numpy as np

from gptqkit.formats.fields import gather_fields
from gptqkit.formats.layer import Layer, in_order, none_if_symmetric, sorting_order
from gptqkit.formats.transforms import take_inputs, take_outputs
from gptqkit.serving.packed import Window

_KERNEL_GROUP_SIZES = (128, 64, 32)


def kernel_group_size(group_size: int, inputs: int) -> int | None:
    """The largest usual size that divides both the stored groups (-1: one group) and a shard's inputs."""
    common = math.gcd(max(group_size, 0), inputs)
    return next((size for size in _KERNEL_GROUP_SIZES if common % size == 0), None)


def cut(layer: Layer, window: Window, group_size: int) -> Layer:
    """Sort the rows and keep the window. Each new group must lie inside a stored one, whose scale it takes."""
    columns = slice(window.outputs.start, window.outputs.stop)
    zeros = None if layer.zeros is None else layer.zeros[:, columns]
    layer = Layer(layer.bits, layer.codes[:, columns], layer.scales[:, columns], zeros, layer.g_idx)
    layer = take_inputs(layer, sorting_order(layer.g_idx)[window.inputs.start : window.inputs.stop])
    parents = layer.g_idx[:: layer.inputs if group_size == -1 else group_size]
    zeros = None if zeros is None else zeros[parents]
    return Layer(layer.bits, layer.codes, layer.scales[parents], zeros, in_order(layer.inputs, group_size))


def join(pieces: Sequence[Layer], outputs: int) -> Layer:
    """Side by side, then zero weights up to `outputs`."""
    first = pieces[0]
    zeros = none_if_symmetric(np.hstack([piece.zero_points() for piece in pieces]), first.bits)
    codes, scales = np.hstack([piece.codes for piece in pieces]), np.hstack([piece.scales for piece in pieces])
    layer = Layer(first.bits, codes, scales, zeros, first.g_idx)
    index = np.arange(outputs)
    return layer if layer.outputs == outputs else take_outputs(layer, np.where(index < layer.outputs, index, -1))


def zeros_fit(layer: Layer) -> bool:
    """An unwrapped v1 field can give a zero point of 2^bits, which a kernel's field cannot hold."""
    return layer.zeros is None or int(layer.zeros.max()) < 1 << layer.bits


def widen(layer: Layer, bits: int) -> Layer:
    """An in-order layer as a symmetric one of more bits: each code becomes code - zero + the new midpoint."""
    unit = math.gcd(layer.bits, bits)
    old, new = layer.bits // unit, bits // unit
    origin = np.where(np.arange(new) < old, old * np.arange(layer.inputs)[:, None] + np.arange(new), -1)
    codes = gather_fields(layer.codes, origin.ravel(), unit)
    # No sum leaves its field, and a word's codes share a group, so one addition serves the whole word.
    every_field = np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
    offsets = ((1 << (bits - 1)) - layer.zero_points()).astype(np.uint32) * every_field
    codes += offsets[layer.g_idx[:: 32 // bits]]
    return Layer(bits, codes, layer.scales, None, layer.g_idx)
