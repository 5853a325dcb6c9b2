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
RUN_ROWS = {2: 16, 3: 32, 4: 8}  # by bit width; at 8 bits it sums in float32
_BLOCK_ROWS = 128
_FLOAT16_ROUNDING = 2.0**-11  # the most that one rounding adds, as a share
# How a run's lanes join the sum of its block.
_IN_FLOAT32 = 0
_IN_FLOAT16 = 1
_LANE_BY_LANE = 2


class Emulation(NamedTuple):
    """What the kernel gives, and how large its sums grew on the way."""

    outputs: Array  # [tokens, N] float16
    group_peaks: Array  # [G]: the largest unscaled sum, as it would be if float16 had no top


def lane_bounds(spec: Spec, inputs: Array, order: Array | None) -> Array:
    """For each token, a value that no unscaled sum exceeds. It needs no weights. `order` sorts an act-order layer."""
    run = RUN_ROWS[spec.bits]
    lane_rows = run // 2
    if order is not None:
        inputs = inputs[:, order]
    magnitudes = np.pad(np.abs(inputs), ((0, 0), (0, -spec.inputs % run)))
    sums = magnitudes.reshape(len(inputs), -1, lane_rows, 2).sum(axis=2)  # [tokens, runs, lanes]
    if spec.bits != 4:  # the other widths add their two lanes in float16 too
        sums = sums.sum(axis=2, keepdims=True)
    largest_step = spec.midpoint if spec.symmetric else 1 << spec.bits
    # One rounding for each row of a lane, one for the activation, and one for adding the lanes.
    growth = (1 + _FLOAT16_ROUNDING) ** (lane_rows + 2)
    bounds: Array = sums.max(axis=(1, 2)) * largest_step * growth
    return bounds


def emulate(layer: Layer, inputs: Array, sums_by_lane: bool = False) -> Emulation:
    """Multiply `inputs`, [tokens, K], by a layer as the kernel does.

    Blocks are added in ascending order; on a GPU their order is not fixed.
    """
    if inputs.shape[1:] != (layer.inputs,):
        raise ValueError(f"inputs {inputs.shape} do not fit a layer of {layer.inputs} inputs")
    outputs = np.zeros((len(inputs), layer.outputs))
    peaks = np.zeros(len(layer.scales))
    _multiply(
        np.ascontiguousarray(layer.codes),
        layer.bits,
        np.ascontiguousarray(rounded(layer.scales, FLOAT16), FLOAT32),
        np.ascontiguousarray(layer.zero_points()),
        layer.g_idx,
        sorting_order(layer.g_idx),
        np.ascontiguousarray(inputs, FLOAT64),
        RUN_ROWS[layer.bits],
        _joining(layer.bits, sums_by_lane),
        outputs,
        peaks,
    )
    return Emulation(rounded(outputs, FLOAT16), peaks)


def _joining(bits: int, sums_by_lane: bool) -> int:
    if sums_by_lane:
        return _LANE_BY_LANE
    return _IN_FLOAT32 if bits == 4 else _IN_FLOAT16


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
    """Add the kernel's products to `outputs`, and raise `peaks` to each group's largest unscaled sum.

    float64 holds a float16 product and sum exactly, so one rounding of it is a fused multiply-add.
    """

    def half(value: Any) -> Any:
        """Round to float16, by adding and taking away a number whose last place is float16's at this size."""
        binade = np.int64(np.float64(value).view(np.int64) & 0x7FF0000000000000).view(np.float64)
        shifter = min(max(binade, 2.0**-14), 2.0**16) * 1.5 * 2.0**42
        nearest = (value + shifter) - shifter
        return np.copysign(np.inf if abs(nearest) > FLOAT16_MAX else nearest, value)

    rows = len(order)
    columns = outputs.shape[1]
    mask = (1 << bits) - 1
    lanes = np.empty((2, columns))  # a run's two sums, as the kernel rounds them
    exact = np.empty((2, columns))  # the same, with no rounding and no overflow
    top = np.empty(columns)  # the largest that those have been
    block = np.empty((2, columns))  # the block's scaled sum; the second row is used only lane by lane
    for token in range(len(inputs)):
        result = outputs[token]
        for block_start in range(0, rows, _BLOCK_ROWS):
            block[:] = 0
            for start in range(block_start, min(block_start + _BLOCK_ROWS, rows), run):
                lanes[:] = 0
                exact[:] = 0
                top[:] = 0
                # Sum the run's rows, unscaled.
                for row in range(start, min(start + run, rows)):
                    position = np.int64(order[row]) * bits
                    low = codes[position >> 5]
                    high = codes[(position + bits - 1) >> 5]  # a 3-bit code may straddle two words
                    shift = position & 31
                    zero = zeros[g_idx[order[row]]]
                    lane = lanes[row & 1]
                    unrounded = exact[row & 1]
                    value = inputs[token, order[row]]
                    stored = half(value)
                    for n in range(columns):
                        step = ((((np.int64(high[n]) << 32) | np.int64(low[n])) >> shift) & mask) - zero[n]
                        lane[n] = half(step * stored + lane[n])
                        unrounded[n] += step * value
                        top[n] = max(top[n], abs(unrounded[n]))
                # Scale the lanes, and add them to the block.
                group = g_idx[order[start]]
                for n in range(columns):
                    even = lanes[0, n]
                    odd = lanes[1, n]
                    scale = np.float64(scales[group, n])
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
