"""The canonical quantized layer. Every layout packs it and unpacks to it.

W[k, n] = scales[g_idx[k], n] * (code[k, n] - zeros[g_idx[k], n]), for K inputs and N outputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from gptqkit.formats.dtypes import Array, DType
from gptqkit.formats.fields import divide_up, word_count

BIT_WIDTHS = (2, 3, 4, 8)
ONE_GROUP = -1  # the group size of a layer that has one scale for each output


class Spec(NamedTuple):
    """All that a layout or an engine needs to judge a layer.

    Headers give the first five fields. The rest start as the config's claims; a survey sets them from the values.
    """

    bits: int
    inputs: int
    outputs: int
    group_size: int  # or ONE_GROUP
    scale_dtype: DType
    symmetric: bool = True
    act_order: bool = False
    full_groups: bool = True  # every group but the last has group_size rows
    zero_at_floor: bool = False  # some zero point is 0
    zero_past_top: bool = False  # some zero point is 2^bits, as only an unwrapped v1 field gives
    scales_fit_fp16: bool = True  # none overflows or vanishes in float16
    word_bits: int = 32  # of plain GPTQ's words, as stored

    @property
    def groups(self) -> int:
        if self.group_size == ONE_GROUP:
            return 1
        return divide_up(self.inputs, self.group_size)

    @property
    def midpoint(self) -> int:
        """The zero point of a symmetric layer."""
        return 1 << (self.bits - 1)

    @property
    def short_last_group(self) -> bool:
        return self.group_size != ONE_GROUP and self.inputs % self.group_size != 0

    @property
    def packed_bytes(self) -> int:
        """The size of its codes, scales and any zero points."""
        return _packed_bytes(self)


@lru_cache(maxsize=4096)  # thousands of experts share a few specs
def _packed_bytes(spec: Spec) -> int:
    per_code = spec.bits / 8
    per_group: float = spec.scale_dtype.itemsize
    if not spec.symmetric:
        per_group += per_code
    return int(spec.outputs * (spec.inputs * per_code + spec.groups * per_group))


class Groups(NamedTuple):
    """A layer without its codes: a few percent of its bytes."""

    scales: Array  # [G, N] floats
    zeros: Array | None  # [G, N] int16 true zero points; None when all are the midpoint
    g_idx: Array  # [K] int32, each in range
    all_ones_fields: int = 0  # v1 zero points that readers disagree about
    smeared: bool = False  # and they run to the ends of their words


@dataclass(slots=True)  # a frozen one takes twice as long to make
class Layer:
    """A layer's values. `scales`, `zeros` and `g_idx` are as in Groups."""

    bits: int
    codes: Array  # [ceil(K * bits / 32), N] uint32; each column is one bit stream, in input order
    scales: Array
    zeros: Array | None
    g_idx: Array

    def __post_init__(self) -> None:
        # The hot loops rely on this instead of checking bounds.
        codes_fit = self.codes.shape == (word_count(len(self.g_idx), self.bits), self.scales.shape[1])
        zeros_fit = self.zeros is None or self.zeros.shape == self.scales.shape
        if not (codes_fit and zeros_fit):
            raise ValueError(f"codes {self.codes.shape} do not fit {self.inputs} inputs and scales {self.scales.shape}")

    @property
    def inputs(self) -> int:
        return len(self.g_idx)

    @property
    def outputs(self) -> int:
        return int(self.scales.shape[1])

    def zero_points(self) -> Array:
        """The zero points as an array, even if the layer is symmetric."""
        if self.zeros is None:
            return np.full(self.scales.shape, 1 << (self.bits - 1), np.int16)
        return self.zeros


# Gives the layer that a run of a module's inputs make.
BandReader: TypeAlias = Callable[[slice], Layer]


class Strip(NamedTuple):
    """Some of a large module's weights: a layer whose rows and columns are these inputs and outputs of the module."""

    inputs: Array
    outputs: Array
    layer: Layer
    module_groups: Groups  # those of the whole module


@lru_cache(maxsize=64)
def in_order(inputs: int, group_size: int) -> Array:
    """The g_idx of a layer without act-order. Shared, so never write to it."""
    if group_size == ONE_GROUP:
        return np.zeros(inputs, np.int32)
    return np.arange(inputs, dtype=np.int32) // group_size


def is_shuffled(g_idx: Array) -> bool:
    """Whether some row belongs to an earlier group than the row before it."""
    return bool(np.count_nonzero(g_idx[1:] < g_idx[:-1]))


def is_out_of_order(g_idx: Array, spec: Spec) -> bool:
    """`is_shuffled`, which is quick for the shared array that codecs return for rows in order."""
    return g_idx is not in_order(spec.inputs, spec.group_size) and is_shuffled(g_idx)


def sorting_order(g_idx: Array) -> Array:
    """The stable sort of the rows by group."""
    keys = g_idx.astype(np.uint16) if len(g_idx) <= 1 << 16 else g_idx  # 16-bit keys get a radix sort
    return np.argsort(keys, kind="stable").astype(np.int32)


def inverse(order: Array) -> Array:
    """The permutation that undoes this one."""
    result = np.empty_like(order)
    result[order] = np.arange(len(order), dtype=order.dtype)
    return result


def none_if_symmetric(zeros: Array, bits: int) -> Array | None:
    """The zero points as Groups holds them: None if all are the midpoint."""
    midpoint = 1 << (bits - 1)
    return None if (zeros == midpoint).all() else zeros
