"""Compare a large module with the strips of another, so that at most one of the two is whole in memory."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from gptqkit.formats.dtypes import Array
from gptqkit.formats.layer import Layer, Strip
from gptqkit.formats.model import Linear
from gptqkit.formats.unpacking import NibbleRows, select_fields
from gptqkit.validators.proof.values import Difference, compare_layers

_WORD_BITS = 32


def compare_with_strips(
    left: Linear, right: Iterable[Strip], inputs: Array | None = None, outputs: Array | None = None
) -> Difference:
    """Compare every weight of `left` with its counterpart in the strips. The difference's index is the left's [k, n].

    If the right side's inputs or outputs were reordered, `inputs` or `outputs` gives the left's number for each.
    """
    parts = _Parts(left)
    difference = Difference()
    # Strips share all their inputs or all their outputs, so counting along both shows that each weight came once.
    weights_of_input = np.zeros(left.spec.inputs, np.int64)
    weights_of_output = np.zeros(left.spec.outputs, np.int64)
    for strip in right:
        rows = strip.inputs if inputs is None else inputs[strip.inputs]
        columns = strip.outputs if outputs is None else outputs[strip.outputs]
        weights_of_input[rows] += len(columns)
        weights_of_output[columns] += len(rows)
        found = compare_layers(parts.at(rows, columns), strip.layer)
        if found.count:
            k, n = found.index
            found = replace(found, index=(int(rows[k]), int(columns[n])))
        difference += found
    if (weights_of_input != left.spec.outputs).any() or (weights_of_output != left.spec.inputs).any():
        raise ValueError("the strips do not hold each weight once")
    return difference


class _Parts:
    """Reads parts of a module: its own strips as long as those are what is asked for, and then out of the whole."""

    def __init__(self, linear: Linear) -> None:
        self._linear = linear
        self._strips = linear.strips() if linear.strips and not linear.spec.act_order else iter(())
        self._whole: _WholeLayer | None = None

    def at(self, rows: Array, columns: Array) -> Layer:
        if self._whole is None:
            strip = next(self._strips, None)
            if strip and np.array_equal(strip.inputs, rows) and np.array_equal(strip.outputs, columns):
                return strip.layer
            is_scattered = len(columns) == self._linear.spec.outputs and not _is_run(rows)
            self._whole = _WholeLayer(self._linear.layer(), is_scattered)
        return self._whole.part(rows, columns)


class _WholeLayer:
    """A layer to take parts from. Where those are scattered inputs, it may rearrange the layer's codes for that."""

    def __init__(self, layer: Layer, is_scattered: bool) -> None:
        self._layer = layer
        fills_words = layer.bits == 4 and not layer.inputs % 8 and not layer.outputs % 8
        self._rows = NibbleRows(layer.codes) if is_scattered and fills_words else None

    def part(self, rows: Array, columns: Array) -> Layer:
        """These inputs and outputs alone, with the groups from the first that they use to the last."""
        layer = self._layer
        g_idx = layer.g_idx[rows]
        groups = slice(int(g_idx.min()), int(g_idx.max()) + 1)
        scales = _columns(layer.scales[groups], columns)
        zeros = None if layer.zeros is None else _columns(layer.zeros[groups], columns)
        return Layer(layer.bits, self._codes(rows, columns), scales, zeros, g_idx - groups.start)

    def _codes(self, rows: Array, columns: Array) -> Array:
        if self._rows:
            return _columns(self._rows.select(rows), columns)
        layer = self._layer
        # The selection that leaves less goes first.
        if len(columns) < layer.outputs:
            return _inputs(_columns(layer.codes, columns), rows, layer.bits)
        return _columns(_inputs(layer.codes, rows, layer.bits), columns)


def _inputs(codes: Array, index: Array, bits: int) -> Array:
    """The codes of these inputs. A run that fills whole words needs no copy."""
    first_word, first_bit = divmod(int(index[0]) * bits, _WORD_BITS)
    words, spare_bits = divmod(len(index) * bits, _WORD_BITS)
    if _is_run(index) and not first_bit and not spare_bits:
        return codes[first_word : first_word + words]
    return select_fields(codes, index, bits)


def _columns(values: Array, index: Array) -> Array:
    if _is_run(index):
        return values[:, index[0] : index[-1] + 1]
    return values.take(index, axis=1)


def _is_run(index: Array) -> bool:
    return bool((index[1:] - index[:-1] == 1).all())
