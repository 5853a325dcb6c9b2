"""A layer's weights as exact floats."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gptqkit.formats.dtypes import FLOAT32, FLOAT64, Array, DType, rounded, widened
from gptqkit.formats.fields import transposed
from gptqkit.formats.jit import hot_loop
from gptqkit.formats.layer import Layer
from gptqkit.formats.tensor import row_ranges

u32 = np.uint32


class Operands(NamedTuple):
    """A layer as the compiled loops take it: contiguous, with wide scales and explicit zero points."""

    codes: Array
    bits: int
    scales: Array
    zeros: Array
    g_idx: Array


class Dequantizer:
    """Any window of W, [K, N], with no rounding: float32 for 16-bit scales, float64 for wider ones."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        exact = FLOAT32 if layer.scales.itemsize == 2 else FLOAT64
        self.operands = Operands(
            codes=np.ascontiguousarray(layer.codes),
            bits=layer.bits,
            scales=np.ascontiguousarray(widened(layer.scales), exact),
            zeros=np.ascontiguousarray(layer.zero_points()),
            g_idx=layer.g_idx,
        )

    def window(self, rows: slice = slice(None), columns: slice = slice(None)) -> Array:
        """The weights of these inputs and outputs."""
        top, bottom, _ = rows.indices(self._layer.inputs)
        left, right, _ = columns.indices(self._layer.outputs)
        result = np.empty((bottom - top, right - left), self.operands.scales.dtype)
        _dequantize(*self.operands, top, left, result)
        return result


def dense_blocks(layer: Layer, dtype: DType, inputs_first: bool) -> Iterator[Array]:
    """The weight as a float module stores it, rounded once: [N, K], or [K, N] for GPT-2's Conv1D."""
    weights = Dequantizer(layer)
    if inputs_first:
        for start, stop in row_ranges((layer.inputs, layer.outputs)):
            yield rounded(weights.window(rows=slice(start, stop)), dtype)
    else:
        for start, stop in row_ranges((layer.outputs, layer.inputs)):
            yield transposed(rounded(weights.window(columns=slice(start, stop)), dtype))


@hot_loop
def _dequantize(
    codes: Array, bits: int, scales: Array, zeros: Array, g_idx: Array, top: int, left: int, result: Array
) -> None:
    """Fill `result` with the weights from input `top` and output `left` on."""
    mask = u32((1 << bits) - 1)
    for row in range(result.shape[0]):
        position = (top + row) * bits
        low, high = codes[position >> 5, left:], codes[(position + bits - 1) >> 5, left:]
        # Unless the field straddles two words, `high * up` lies outside the mask.
        down, up = u32(position & 31), u32(1 << (32 - (position & 31)))
        scale, zero, out = scales[g_idx[top + row], left:], zeros[g_idx[top + row], left:], result[row]
        for n in range(out.shape[0]):
            code = u32(u32(low[n] >> down) | u32(high[n] * up)) & mask
            out[n] = scale[n] * np.float32(np.int32(np.int32(code) - np.int32(zero[n])))
