"""Store the same weights under other settings: finer groups, wider codes, mirrored zero points."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product

from gptqkit.formats.dtypes import BFLOAT16, FLOAT16, DType, name_of, rounded
from gptqkit.formats.layer import Layer, Spec
from gptqkit.formats.model import Linear
from gptqkit.formats.transforms import mirror, split_groups, widen, widened_spec

_KERNEL_GROUP_SIZES = (256, 128, 64, 32, 16)
_KERNEL_WIDTHS = (4, 8)


@lru_cache(maxsize=4096)
def variants(spec: Spec) -> list[Spec]:
    """Every spec that can hold these weights, the smallest and least changed first."""
    options = [
        coding._replace(group_size=size, scale_dtype=dtype, word_bits=32)
        for dtype, coding, size in product(_scale_dtypes(spec), _codings(spec), _group_sizes(spec))
    ]
    # A cast may round, so it comes after everything exact.
    return sorted(options, key=lambda option: (option.scale_dtype != spec.scale_dtype, option.packed_bytes))


def _scale_dtypes(spec: Spec) -> list[DType]:
    """The scales' own float type, and the half-precision one that holds their range."""
    half = FLOAT16 if spec.scales_fit_fp16 else BFLOAT16
    if half == spec.scale_dtype:
        return [half]
    return [spec.scale_dtype, half]


def _codings(spec: Spec) -> Iterator[Spec]:
    """The codes as they are, mirrored, and widened."""
    yield spec
    if spec.zero_at_floor:
        yield spec._replace(zero_at_floor=False)
    for bits in _KERNEL_WIDTHS:
        if bits > spec.bits:
            yield widened_spec(spec, bits)


def _group_sizes(spec: Spec) -> list[int]:
    """The layer's own group size, and those into which its groups can be split."""
    sizes = [spec.group_size]
    if spec.groups == 1:
        sizes += [-1, *_KERNEL_GROUP_SIZES]
    elif spec.full_groups:
        sizes += [size for size in _KERNEL_GROUP_SIZES if spec.group_size % size == 0]
    return list(dict.fromkeys(sizes))


def changes(before: Spec, after: Spec) -> dict[str, str]:
    """The rewrites between two specs: each one's name, with its details for the report."""
    found = {}
    rows_in_a_group = before.inputs if before.groups == 1 else before.group_size
    if 0 < after.group_size < rows_in_a_group:
        found["split-groups"] = f"group size {before.group_size} to {after.group_size}"
    if after.bits != before.bits:
        asymmetric = "" if before.symmetric else "asymmetric "
        found["widen"] = f"{asymmetric}{before.bits} bits to symmetric {after.bits}"
    elif before.zero_at_floor and not after.zero_at_floor:
        found["mirror"] = "groups with a zero point of 0 negated, so that v1 can hold them"
    if after.scale_dtype != before.scale_dtype:
        found["cast"] = f"scales from {name_of(before.scale_dtype)} to {name_of(after.scale_dtype)}"
    return found


def with_spec(linear: Linear, spec: Spec) -> Linear:
    """The module rewritten to one of its `variants`."""
    before = linear.spec
    if spec == before:
        return linear

    def layer() -> Layer:
        result = linear.layer()
        if spec.bits != before.bits:
            result = widen(result, spec.bits)
        elif before.zero_at_floor and not spec.zero_at_floor:
            result = mirror(result)
        if spec.group_size != before.group_size:
            result = split_groups(result, spec.group_size)
        return replace(result, scales=rounded(result.scales, spec.scale_dtype))

    return linear.derive(spec, layer)
