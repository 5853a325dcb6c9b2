"""The proof's own dequantizer, and its own selection of a layer's inputs and outputs.

The writers have theirs in formats/dequantize.py and formats/transforms.py. Nothing here may call those: a mistake that
is made on both sides cancels itself.
"""

import numpy as np

from gptqkit.formats.dtypes import FLOAT32, FLOAT64, Array
from gptqkit.formats.jit import hot_loop
from gptqkit.formats.layer import Layer
from gptqkit.formats.unpacking import select_fields
from gptqkit.validators.proof.floats import numbers_of

u32 = np.uint32
_WORD_BITS = 32


class ExactWeights:
    """Any window of W, [K, N], with no rounding: float32 for 16-bit scales, float64 for wider ones."""

    def __init__(self, layer: Layer) -> None:
        exact = FLOAT32 if layer.scales.itemsize == 2 else FLOAT64
        self._layer = layer
        self._words = np.ascontiguousarray(layer.codes)
        self._scales = np.ascontiguousarray(numbers_of(layer.scales), exact)
        self._zeros = np.ascontiguousarray(zero_points_of(layer))

    def window(self, rows: slice = slice(None), columns: slice = slice(None)) -> Array:
        """The weights of these inputs and outputs."""
        layer = self._layer
        inputs = range(layer.inputs)[rows]
        outputs = range(layer.outputs)[columns]
        weights = np.empty((len(inputs), len(outputs)), self._scales.dtype)
        if weights.size:
            groups = np.ascontiguousarray(layer.g_idx[rows])
            first_bit = inputs.start * layer.bits
            _read_streams(self._words, layer.bits, first_bit, outputs.start, groups, self._scales, self._zeros, weights)
        return weights


def zero_points_of(layer: Layer) -> Array:
    """The zero points, which in a symmetric layer lie halfway up the range of the codes."""
    if layer.zeros is None:
        return np.full(layer.scales.shape, 2**layer.bits // 2, np.int16)
    return layer.zeros


def select_inputs(layer: Layer, index: Array) -> Layer:
    """These inputs alone, in this order."""
    codes = select_fields(layer.codes, index, layer.bits)
    return Layer(layer.bits, codes, layer.scales, layer.zeros, layer.g_idx.take(index))


def select_outputs(layer: Layer, index: Array) -> Layer:
    """These outputs alone, in this order."""
    zeros = None if layer.zeros is None else layer.zeros.take(index, axis=1)
    return Layer(layer.bits, layer.codes.take(index, axis=1), layer.scales.take(index, axis=1), zeros, layer.g_idx)


@hot_loop
def _read_streams(
    words: Array, bits: int, first_bit: int, start: int, groups: Array, scales: Array, zeros: Array, weights: Array
) -> None:
    """Fill `weights` from output `start` on, reading each column as a stream that gives up its lowest bits."""
    width = weights.shape[1]
    stop = start + width
    mask = u32(2**bits - 1)
    word_row, skipped = divmod(first_bit, _WORD_BITS)
    unread = np.empty(width, u32)  # what is left of each column's current word
    for n in range(width):
        unread[n] = words[word_row, start + n] >> skipped
    unread_bits = _WORD_BITS - skipped
    for row in range(weights.shape[0]):
        scale = scales[groups[row], start:stop]
        zero = zeros[groups[row], start:stop]
        result = weights[row]
        if unread_bits >= bits:
            used = u32(bits)
            for n in range(width):
                code = np.int32(unread[n] & mask)
                unread[n] = unread[n] >> used
                result[n] = (np.float32(code) - np.float32(zero[n])) * scale[n]
        else:  # the next word gives the rest of the code, or all of it
            word_row += 1
            word = words[word_row, start:stop]
            place = u32(2**unread_bits)
            used = u32(bits - unread_bits)
            for n in range(width):
                code = np.int32(u32(unread[n] + u32(word[n] * place)) & mask)
                unread[n] = word[n] >> used
                result[n] = (np.float32(code) - np.float32(zero[n])) * scale[n]
            unread_bits += _WORD_BITS
        unread_bits -= bits
