"""Round act-order modules again, to in-order symmetric 8 bits. This is the only lossy rewrite."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from gptqkit.converter.rewrites.draft import Draft
from gptqkit.formats.dequantize import Dequantizer
from gptqkit.formats.dtypes import FLOAT16, Array, DType, raw_bits, rounded, widened
from gptqkit.formats.jit import hot_loop
from gptqkit.formats.layer import Layer, Spec, in_order
from gptqkit.formats.model import Linear
from gptqkit.formats.rewrite_kinds import RewriteKind

_BITS = 8
_CODES_PER_WORD = 4
_STEPS_FROM_MIDPOINT = 127
_LARGEST_GROUP = 128
_USUAL_GROUP_SIZES = (128, 64, 32)


def requantize(draft: Draft, modules: Iterable[str]) -> Draft:
    """Requantize the modules. One whose inputs make no whole groups is left as it is."""
    replacements = {}
    for name in modules:
        linear = draft.model.linears[name]
        if spec := _new_spec(linear.spec):
            replacements[name] = linear.derive(spec, partial(_requantized, linear, spec))
    draft = replace(draft.replacing(replacements), lossy=draft.lossy.union(replacements))
    detail = "act-order modules rounded again, to in-order 8 bits"
    return draft.noting(RewriteKind.REQUANTIZE, detail, len(replacements))


def _new_spec(spec: Spec) -> Spec | None:
    """The 8-bit spec, with the module's own group size if that will do."""
    dtype = FLOAT16 if spec.scales_fit_fp16 else spec.scale_dtype
    for size in (spec.group_size, *_USUAL_GROUP_SIZES):
        if 0 < size <= _LARGEST_GROUP and spec.inputs % size == 0 and size % _CODES_PER_WORD == 0:
            return Spec(_BITS, spec.inputs, spec.outputs, size, dtype, scales_fit_fp16=dtype == FLOAT16)
    return None


def _requantized(linear: Linear, spec: Spec) -> Layer:
    """Dequantize one new group at a time, and round each weight to the nearest code."""
    source = Dequantizer(linear.layer())
    codes = np.empty((spec.inputs // _CODES_PER_WORD, spec.outputs), np.uint32)
    scales = np.empty((spec.groups, spec.outputs), spec.scale_dtype)
    for group in range(spec.groups):
        start = group * spec.group_size
        stop = start + spec.group_size
        weights = source.window(slice(start, stop))
        scale = _scales_for(weights, spec.scale_dtype)
        scales[group] = scale
        _round_to_bytes(weights, widened(scale), codes[start // _CODES_PER_WORD : stop // _CODES_PER_WORD])
    return Layer(_BITS, codes, scales, None, in_order(spec.inputs, spec.group_size))


def _scales_for(weights: Array, dtype: DType) -> Array:
    """For each output, the smallest scale that reaches all of one group's weights."""
    needed = _largest_magnitudes(weights) / _STEPS_FROM_MIDPOINT
    scales = rounded(needed, dtype).copy()
    # One step up where rounding went down, so that no code is clipped and no scale is zero.
    raw_bits(scales)[(widened(scales) < needed) | (needed == 0)] += 1
    return scales


@hot_loop
def _largest_magnitudes(weights: Array) -> Array:
    """Each column's largest absolute value."""
    largest: Array = np.zeros_like(weights[0])
    for k in range(weights.shape[0]):
        row = weights[k]
        for n in range(row.shape[0]):
            largest[n] = abs(row[n]) if abs(row[n]) > largest[n] else largest[n]
    return largest


@hot_loop
def _round_to_bytes(weights: Array, scale: Array, words: Array) -> None:
    """Fill `words` with the weights' 8-bit codes, four rows to a word."""
    words[:] = 0
    for k in range(weights.shape[0]):
        row = weights[k]
        out = words[k >> 2]
        place = np.uint32(1 << 8 * (k & 3))
        for n in range(row.shape[0]):
            # 128 is the zero point, and the half makes truncation round to the nearest.
            out[n] |= np.uint32(np.uint32(np.int32(row[n] / scale[n] + np.float32(128.5)) & 0xFF) * place)
