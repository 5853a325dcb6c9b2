"""Store the same weights under other settings: finer groups, wider codes, mirrored zero points."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np

from gptqkit.formats.dtypes import BFLOAT16, FLOAT16, Array, name_of, raw_bits, rounded
from gptqkit.formats.fields import word_count
from gptqkit.formats.jit import hot_loop
from gptqkit.formats.layer import Layer, Spec, in_order, none_if_symmetric, sorting_order
from gptqkit.formats.model import Linear

u32 = np.uint32
_KERNEL_GROUP_SIZES = (256, 128, 64, 32, 16)


@lru_cache(maxsize=4096)
def variants(spec: Spec) -> list[Spec]:
    """Every spec that can hold these weights, the smallest and least changed first."""
    options = [
        coded._replace(group_size=size, scale_dtype=dtype, word_bits=32)
        for dtype in dict.fromkeys((spec.scale_dtype, FLOAT16 if spec.scales_fit_fp16 else BFLOAT16))
        for coded in _codings(spec)
        for size in _group_sizes(spec)
    ]
    # A cast may round, so it comes after everything exact.
    return sorted(options, key=lambda option: (option.scale_dtype != spec.scale_dtype, option.packed_bytes))


def _codings(spec: Spec) -> Iterator[Spec]:
    yield spec
    if spec.zero_at_floor:
        yield spec._replace(zero_at_floor=False)
    for bits in (4, 8):
        if bits > spec.bits:
            yield spec._replace(bits=bits, symmetric=True, zero_at_floor=False, zero_past_top=False)


def _group_sizes(spec: Spec) -> list[int]:
    sizes = [spec.group_size]
    if spec.groups == 1:
        sizes += [-1, *_KERNEL_GROUP_SIZES]
    elif spec.full_groups:
        sizes += [size for size in _KERNEL_GROUP_SIZES if spec.group_size % size == 0]
    return list(dict.fromkeys(sizes))


def changes(before: Spec, after: Spec) -> dict[str, str]:
    """The rewrites between two specs, by kind."""
    found = {}
    if 0 < after.group_size < (before.inputs if before.groups == 1 else before.group_size):
        found["split-groups"] = f"group size {before.group_size} to {after.group_size}"
    if after.bits != before.bits:
        found["widen"] = f"{'' if before.symmetric else 'asymmetric '}{before.bits} bits to symmetric {after.bits}"
    elif before.zero_at_floor and not after.zero_at_floor:
        found["mirror"] = "groups with a zero point of 0 negated, so that v1 can hold them"
    if after.scale_dtype != before.scale_dtype:
        found["cast"] = f"scales from {name_of(before.scale_dtype)} to {name_of(after.scale_dtype)}"
    return found


def with_spec(linear: Linear, spec: Spec) -> Linear:
    """`spec` is one of the module's `variants`."""
    before = linear.spec

    def layer() -> Layer:
        result = linear.layer()
        if spec.bits != before.bits:
            result = widen(result, spec.bits)
        elif before.zero_at_floor and not spec.zero_at_floor:
            result = mirror(result)
        if spec.group_size != before.group_size:
            result = split_groups(result, spec)
        return replace(result, scales=rounded(result.scales, spec.scale_dtype))

    return linear if spec == before else linear.derive(spec, layer)


def split_groups(layer: Layer, spec: Spec) -> Layer:
    """Repeat each group's scale and zero point for each of its pieces."""
    order = sorting_order(layer.g_idx)
    sorted_groups = in_order(spec.inputs, spec.group_size)
    g_idx, parent = np.empty_like(layer.g_idx), np.empty(spec.groups, np.int32)
    g_idx[order] = sorted_groups
    parent[sorted_groups] = layer.g_idx[order]
    return Layer(
        layer.bits, layer.codes, layer.scales[parent], None if layer.zeros is None else layer.zeros[parent], g_idx
    )


def widen(layer: Layer, bits: int) -> Layer:
    """code - zero fits a wider field around its midpoint, so the result is symmetric."""
    offsets = (1 << (bits - 1)) - layer.zero_points()
    return Layer(bits, _recoded(layer, bits, np.zeros_like(offsets), offsets), layer.scales, None, layer.g_idx)


def mirror(layer: Layer) -> Layer:
    """s (q - 0) = -s ((top - q) - top): a zero point of 0 becomes the top value, which v1 can store."""
    zeros, top = layer.zero_points(), (1 << layer.bits) - 1
    flips = np.where(zeros == 0, top, 0).astype(np.int16)
    signs = (zeros == 0).astype(raw_bits(layer.scales).dtype) << (8 * layer.scales.itemsize - 1)
    scales = (raw_bits(layer.scales) ^ signs).view(layer.scales.dtype)
    codes = _recoded(layer, layer.bits, flips, np.zeros_like(flips))
    return Layer(layer.bits, codes, scales, none_if_symmetric(zeros | flips, layer.bits), layer.g_idx)


def _recoded(layer: Layer, bits: int, flips: Array, offsets: Array) -> Array:
    result = np.zeros((word_count(layer.inputs, bits), layer.outputs), u32)
    codes, flips, offsets = map(np.ascontiguousarray, (layer.codes, flips, offsets))
    _recode(codes, layer.bits, layer.g_idx, flips, offsets, bits, result)
    return result


@hot_loop
def _recode(codes: Array, bits: int, g_idx: Array, flips: Array, offsets: Array, new_bits: int, result: Array) -> None:
    """Each code becomes (code XOR flip) + offset, by its group."""
    mask = u32((1 << bits) - 1)
    values = np.empty(codes.shape[1], u32)
    for k in range(g_idx.shape[0]):
        start, target = k * bits, k * new_bits
        low, high = codes[start >> 5], codes[(start + bits - 1) >> 5]
        down, up = u32(start & 31), u32(1 << (32 - (start & 31)))
        flip, offset, out, place = flips[g_idx[k]], offsets[g_idx[k]], result[target >> 5], u32(1 << (target & 31))
        for n in range(values.shape[0]):
            code = u32(u32(low[n] >> down) | u32(high[n] * up)) & mask
            values[n] = u32(u32(code ^ u32(flip[n])) + u32(offset[n]))
        for n in range(values.shape[0]):
            out[n] |= u32(values[n] * place)
        if (target & 31) + new_bits > 32:
            out, shift = result[(target >> 5) + 1], u32(-target & 31)
            for n in range(values.shape[0]):
                out[n] |= u32(values[n] >> shift)
