"""Rewrites that round: store a module dense, cast to another float type, or requantize."""

from collections.abc import Iterable
from functools import partial

import numpy as np

from gptqkit.converter.rewrites.draft import Draft
from gptqkit.converter.rewrites.scheme import with_spec
from gptqkit.formats.dequantize import Dequantizer
from gptqkit.formats.dtypes import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    Array,
    DType,
    is_float,
    name_of,
    raw_bits,
    rounded,
    widened,
)
from gptqkit.formats.jit import hot_loop
from gptqkit.formats.layer import Layer, Spec, in_order
from gptqkit.formats.layouts.dense import dense_weight
from gptqkit.formats.model import Linear
from gptqkit.formats.tensor import mapped


def store_dense(draft: Draft, modules: Iterable[str], why: str, dtype: DType | None = None) -> None:
    model = draft.model
    for name in modules:
        linear = model.linears.pop(name)
        # float16 keeps three more bits than bfloat16, and engines cast dense weights as they load them.
        finer = model.dtype == BFLOAT16 and linear.spec.scale_dtype == FLOAT16 and linear.spec.scales_fit_fp16
        chosen = dtype or (FLOAT16 if finer else model.dtype)
        model.tensors[f"{name}.weight"] = dense_weight(linear, chosen, model.model_type)
        draft.note("store-dense", f"{why}, as {name_of(chosen)}")


def cast(draft: Draft, dtype: DType, scales: bool) -> None:
    model = draft.model
    largest = max(model.tensors.values(), key=lambda tensor: tensor.nbytes, default=None)
    for name, tensor in model.tensors.items():
        # float32 in a 16-bit model, such as a router's correction bias, was kept so on purpose.
        deliberate = tensor.dtype == FLOAT32 and largest is not None and largest.dtype != FLOAT32
        if is_float(tensor.dtype) and tensor.dtype != dtype and not deliberate:
            model.tensors[name] = mapped(tensor, dtype, partial(rounded, dtype=dtype))
            draft.note("cast", f"tensors from {name_of(tensor.dtype)} to {name_of(dtype)}")
    for name, linear in model.linears.items() if scales else ():
        if linear.spec.scale_dtype != dtype:
            model.linears[name] = with_spec(linear, linear.spec._replace(scale_dtype=dtype))
            draft.note("cast", f"scales from {name_of(linear.spec.scale_dtype)} to {name_of(dtype)}")
    model.config = model.config.with_dtype(dtype)


def requantize(draft: Draft, modules: Iterable[str]) -> None:
    """Round to in-order symmetric 8 bits. Lossy."""
    for name in modules:
        linear = draft.model.linears[name]
        sizes = (linear.spec.group_size, 128, 64, 32)
        size = next(
            (size for size in sizes if 0 < size <= 128 and linear.spec.inputs % size == 0 and size % 4 == 0), None
        )
        if size is not None:
            dtype = FLOAT16 if linear.spec.scales_fit_fp16 else linear.spec.scale_dtype
            spec = Spec(8, linear.spec.inputs, linear.spec.outputs, size, dtype, scales_fit_fp16=dtype == FLOAT16)
            draft.model.linears[name] = linear.derive(spec, partial(_requantized, linear, spec))
            draft.lossy.add(name)
            draft.note("requantize", "act-order modules rounded again, to in-order 8 bits")


def _requantized(linear: Linear, spec: Spec) -> Layer:
    source, size = Dequantizer(linear.layer()), spec.group_size
    codes = np.empty((spec.inputs // 4, spec.outputs), np.uint32)
    scales = np.empty((spec.groups, spec.outputs), spec.scale_dtype)
    for group in range(spec.groups):
        weights = source.window(slice(group * size, (group + 1) * size))
        needed = _largest_magnitudes(weights) / 127
        scale = rounded(needed, spec.scale_dtype).copy()
        # One step up where rounding went down, so that no code is clipped and no scale is zero.
        raw_bits(scale)[(widened(scale) < needed) | (needed == 0)] += 1
        scales[group] = scale
        _round_to_bytes(weights, widened(scale), codes[group * size // 4 : (group + 1) * size // 4])
    return Layer(8, codes, scales, None, in_order(spec.inputs, size))


@hot_loop
def _largest_magnitudes(weights: Array) -> Array:
    largest: Array = np.zeros_like(weights[0])
    for k in range(weights.shape[0]):
        row = weights[k]
        for n in range(row.shape[0]):
            largest[n] = abs(row[n]) if abs(row[n]) > largest[n] else largest[n]
    return largest


@hot_loop
def _round_to_bytes(weights: Array, scale: Array, words: Array) -> None:
    words[:] = 0
    for k in range(weights.shape[0]):
        row, out, place = weights[k], words[k >> 2], np.uint32(1 << 8 * (k & 3))
        for n in range(row.shape[0]):
            out[n] |= np.uint32(np.uint32(np.int32(row[n] / scale[n] + np.float32(128.5)) & 0xFF) * place)
