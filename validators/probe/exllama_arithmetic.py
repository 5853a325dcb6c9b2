"""The exllama kernel's arithmetic for a few tokens, rounding for rounding.

It sums activation times (code - zero) in float16 before it applies any scale. Each run of rows has two such sums, or
lanes: one over its even rows and one over its odd rows.
"""

from typing import Any, NamedTuple

import numpy as np

from gptqkit.formats.dtypes import FLOAT16, FLOAT32, FLOAT64, Array, rounded
from gptqkit.formats.jit import hot_loop
from gptqkit.formats.layer import Layer, Spec, sorting_order

FLOAT16_MAX = 65504.0
RUN_ROWS = {2: 16, 3: 32, 4: 8}  # at 8 bits it sums in float32
_BLOCK_ROWS = 128
# How a run's lanes join the sum of its block.
_IN_FLOAT32, _IN_FLOAT16, _LANE_BY_LANE = range(3)


class Emulation(NamedTuple):
    outputs: Array  # [tokens, N] float16
    group_peaks: Array  # [G]: the largest unscaled sum, as it would be if float16 had no top


def lane_bounds(spec: Spec, inputs: Array, order: Array | None) -> Array:
    """For each token, a value that no unscaled sum exceeds. It needs no weights. `order` sorts an act-order layer."""
    run = RUN_ROWS[spec.bits]
    sizes = np.abs(inputs if order is None else inputs[:, order])
    sizes = np.pad(sizes, ((0, 0), (0, -spec.inputs % run)))
    lanes = sizes.reshape(len(sizes), -1, run // 2, 2).sum(axis=2)
    sums = lanes if spec.bits == 4 else lanes.sum(axis=2, keepdims=True)  # these add their lanes in float16 too
    roundings = (1 + 2.0**-11) ** (run // 2 + 2)
    bounds: Array = sums.max(axis=(1, 2)) * (spec.midpoint if spec.symmetric else 1 << spec.bits) * roundings
    return bounds


def emulate(layer: Layer, inputs: Array, exllamav2: bool = False) -> Emulation:
    """`inputs` is [tokens, K]. Blocks are added in ascending order; on a GPU their order is not fixed."""
    if inputs.shape[1:] != (layer.inputs,):
        raise ValueError(f"inputs {inputs.shape} do not fit a layer of {layer.inputs} inputs")
    outputs, peaks = np.zeros((len(inputs), layer.outputs)), np.zeros(len(layer.scales))
    _multiply(
        np.ascontiguousarray(layer.codes),
        layer.bits,
        np.ascontiguousarray(rounded(layer.scales, FLOAT16), FLOAT32),
        np.ascontiguousarray(layer.zero_points()),
        layer.g_idx,
        sorting_order(layer.g_idx),
        np.ascontiguousarray(inputs, FLOAT64),
        RUN_ROWS[layer.bits],
        _LANE_BY_LANE if exllamav2 else _IN_FLOAT32 if layer.bits == 4 else _IN_FLOAT16,
        outputs,
        peaks,
    )
    return Emulation(rounded(outputs, FLOAT16), peaks)


@hot_loop
def _multiply(
    codes: Array,
    bits: int,
    scales: Array,
    zeros: Array,
    g_idx: Array,
    order: Array,
    inputs: Array,
    run: int,
    joining: int,
    outputs: Array,
    peaks: Array,
) -> None:
    # float64 holds a float16 product and sum exactly, so one rounding of it is a fused multiply-add.
    def half(value: Any) -> Any:
        binade = np.int64(np.float64(value).view(np.int64) & 0x7FF0000000000000).view(np.float64)
        shifter = min(max(binade, 2.0**-14), 2.0**16) * 1.5 * 2.0**42
        nearest = (value + shifter) - shifter
        return np.copysign(np.inf if abs(nearest) > FLOAT16_MAX else nearest, value)

    rows, columns, mask = len(order), outputs.shape[1], (1 << bits) - 1
    lanes, exact, block, top = np.empty((2, columns)), np.empty((2, columns)), np.empty((2, columns)), np.empty(columns)
    for token in range(len(inputs)):
        result = outputs[token]
        for block_start in range(0, rows, _BLOCK_ROWS):
            block[:] = 0
            for start in range(block_start, min(block_start + _BLOCK_ROWS, rows), run):
                lanes[:], exact[:], top[:] = 0, 0, 0
                for row in range(start, min(start + run, rows)):
                    position = np.int64(order[row]) * bits
                    low, high, shift = codes[position >> 5], codes[(position + bits - 1) >> 5], position & 31
                    zero, lane, unrounded = zeros[g_idx[order[row]]], lanes[row & 1], exact[row & 1]
                    value = inputs[token, order[row]]
                    stored = half(value)
                    for n in range(columns):
                        step = ((((np.int64(high[n]) << 32) | np.int64(low[n])) >> shift) & mask) - zero[n]
                        lane[n] = half(step * stored + lane[n])
                        unrounded[n] += step * value
                        top[n] = max(top[n], abs(unrounded[n]))
                group = g_idx[order[start]]
                for n in range(columns):
                    even, odd, scale = lanes[0, n], lanes[1, n], np.float64(scales[group, n])
                    if joining == _IN_FLOAT32:
                        block[0, n] = np.float32(np.float64(np.float32(even + odd)) * scale + block[0, n])
                    elif joining == _IN_FLOAT16:
                        block[0, n] = half(half(even + odd) * scale + block[0, n])
                        top[n] = max(top[n], abs(exact[0, n] + exact[1, n]))
                    else:
                        block[0, n] = half(even * scale + block[0, n])
                        block[1, n] = half(odd * scale + block[1, n])
                peaks[group] = max(peaks[group], top.max())
            for n in range(columns):
                result[n] = half(result[n] + half(block[0, n] + block[1, n]))
