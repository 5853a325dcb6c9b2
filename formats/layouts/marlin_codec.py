"""Marlin's bytes: codes in 16 x 64 tensor-core tiles, with K and N padded to the kernel's sizes K' and N'.

codes int32 [K'/16, N'*b/2]; scales [G', N'], permuted; zero points int32 [G', N'/8], 4-bit only. The bias is not
padded or permuted on disk.
"""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gptqkit.formats.dtypes import BFLOAT16, FLOAT16, INT32, Array, DType, Shape, raw_bits
from gptqkit.formats.fields import pack_rows, round_up, unpack_rows, word_count
from gptqkit.formats.kernels.reasons import Limit, Reason, SpecCheck
from gptqkit.formats.layer import ONE_GROUP, Layer, Spec, none_if_symmetric
from gptqkit.formats.layouts import marlin_loops
from gptqkit.formats.layouts.codec import DecodeError, KernelCodec, Outline
from gptqkit.formats.layouts.rules import PADDING_NOT_ZERO
from gptqkit.formats.layouts.strips import Axis

TILE_INPUTS = 16
TILE_OUTPUTS = 64
_ZERO_BITS = 4  # the only width at which the kernel has zero points


class Sizes(NamedTuple):
    """A matrix's K and N."""

    inputs: int
    outputs: int


_THREAD_TILES = (Sizes(128, 64), Sizes(64, 128))
_EXPERT_TILE = 64


def _to_whole_groups(size: int, tile: int, spec: Spec) -> int:
    """Round up to whole tiles and whole groups."""
    if spec.group_size == ONE_GROUP:
        return round_up(size, tile)
    return round_up(size, math.lcm(tile, spec.group_size))


def linear_padding(spec: Spec) -> Sizes:
    """Pad for whichever of the kernel's two thread tiles wastes less, as vLLM does."""
    options = [
        Sizes(_to_whole_groups(spec.inputs, tile.inputs, spec), round_up(spec.outputs, tile.outputs))
        for tile in _THREAD_TILES
    ]
    return min(options, key=lambda sizes: (sizes.inputs * sizes.outputs, sizes.inputs + sizes.outputs))


def expert_feeder_padding(spec: Spec) -> Sizes:
    """Pad an expert's gate or up. Its outputs are down's inputs, so they too are padded to whole groups."""
    return Sizes(_to_whole_groups(spec.inputs, _EXPERT_TILE, spec), _to_whole_groups(spec.outputs, _EXPERT_TILE, spec))


def expert_down_padding(spec: Spec) -> Sizes:
    """Pad an expert's down."""
    return Sizes(_to_whole_groups(spec.inputs, _EXPERT_TILE, spec), round_up(spec.outputs, _EXPERT_TILE))


def no_padding(spec: Spec) -> Sizes:
    return Sizes(spec.inputs, spec.outputs)


@lru_cache(maxsize=4096)
def _with_padding(spec: Spec, padding: Callable[[Spec], Sizes]) -> Spec:
    sizes = padding(spec)
    return spec._replace(inputs=sizes.inputs, outputs=sizes.outputs)


def _padded(values: Array, rows: int, columns: int) -> Array:
    """A contiguous matrix of this shape, with zeros below and to the right of the values."""
    if values.shape == (rows, columns):
        return np.ascontiguousarray(values)
    result = np.zeros((rows, columns), values.dtype)
    result[: values.shape[0], : values.shape[1]] = values
    return result


def _unpadded(values: Array, rows: int, columns: int, part: str) -> Array:
    """The top left corner of a matrix whose other values must be zero."""
    if values.shape == (rows, columns):
        return values
    if raw_bits(values)[rows:].any() or raw_bits(values)[:, columns:].any():
        raise DecodeError(PADDING_NOT_ZERO, part, "The tile padding holds a value that is not zero.", "tile padding")
    return np.ascontiguousarray(values[:rows, :columns])


def permute_single(values: Array) -> Array:
    """Put the scales of a one-group layer, or a bias at run time, into the kernel's order."""
    return values.reshape(-1, 4, 4, 2).swapaxes(1, 2).reshape(values.shape)


def permute_grouped(values: Array) -> Array:
    """Put the scales of a layer with several groups into the kernel's order."""
    return values.reshape(-1, 8, 8).swapaxes(1, 2).reshape(values.shape)


# The kernel's view: which output each stored position is applied to, within a run of 64.
_GROUPED_OUTPUT = [lane + 8 * fragment for lane in range(8) for fragment in range(8)]
_SINGLE_OUTPUT = [
    32 * half + 2 * lane + 8 * fragment + element
    for half in range(2)
    for lane in range(4)
    for fragment in range(4)
    for element in range(2)
]
_ZERO_OUTPUT = [lane + 16 * (field % 4) + 8 * (field // 4) for lane in range(8) for field in range(8)]
# For each output, its stored position.
_GROUPED_POSITION = np.argsort(_GROUPED_OUTPUT)
_SINGLE_POSITION = np.argsort(_SINGLE_OUTPUT)
_ZERO_POSITION = np.argsort(_ZERO_OUTPUT)


def _by_output(stored: Array, positions: Array) -> Array:
    """Move each stored value to the output that the kernel applies it to."""
    return stored.reshape(-1, TILE_OUTPUTS).take(positions, axis=1).reshape(stored.shape)


def _tiles_shape(padded: Spec) -> Shape:
    """One row of words for every 16 inputs."""
    return padded.inputs // TILE_INPUTS, word_count(TILE_INPUTS * padded.outputs, padded.bits)


class MarlinCodec(KernelCodec):
    """Marlin's tensors, with one way of padding them."""

    scale_dtypes: tuple[DType, ...] = (FLOAT16, BFLOAT16)
    axis = Axis.INPUTS

    def __init__(self, name: str, padding: Callable[[Spec], Sizes], suffixes: Mapping[str, str] | None = None) -> None:
        super().__init__(name, "marlin")
        self.suffixes = suffixes or self.suffixes
        self._padding = padding

    def padded(self, spec: Spec) -> Spec:
        """The layer that the kernel sees."""
        return _with_padding(spec, self._padding)

    def refusals(self, spec: Spec) -> list[Reason]:
        check = SpecCheck(spec).bits(4, 8).group_size(ONE_GROUP, 32, 64, 128).whole_groups().multiples(8)
        text = "the layer is asymmetric, and Marlin has zero points only at 4 bits"
        check.require(spec.symmetric or spec.bits == _ZERO_BITS, text, Limit.ASYMMETRIC)
        return check.zeros_fit_fields().scales(self.scale_dtypes).reasons

    def sorted_outline(self, spec: Spec) -> Outline:
        padded = self.padded(spec)
        outline: Outline = {
            "codes": (INT32, _tiles_shape(padded)),
            "scales": (spec.scale_dtype, (padded.groups, padded.outputs)),
        }
        if not spec.symmetric:
            outline["zeros"] = (INT32, (padded.groups, word_count(padded.outputs, _ZERO_BITS)))
        return outline

    def pack_sorted(self, layer: Layer, spec: Spec) -> dict[str, Array]:
        padded = self.padded(spec)
        tiles = np.empty(_tiles_shape(padded), np.uint32)
        tile = marlin_loops.tile_4bit if spec.bits == 4 else marlin_loops.tile_8bit
        tile(_padded(layer.codes, word_count(padded.inputs, spec.bits), padded.outputs), tiles)
        scales = raw_bits(_padded(layer.scales, padded.groups, padded.outputs))
        permute = permute_single if padded.groups == 1 else permute_grouped
        parts = {"codes": tiles.view(np.int32), "scales": permute(scales).view(spec.scale_dtype)}
        if not spec.symmetric:
            zeros = permute_grouped(_padded(layer.zero_points(), padded.groups, padded.outputs))
            evens_first = zeros.reshape(-1, 4, 2).swapaxes(1, 2).reshape(zeros.shape)
            parts["zeros"] = pack_rows(evens_first, _ZERO_BITS).view(np.int32)
        return parts

    def unpack_scales(self, parts: Mapping[str, Array], spec: Spec) -> tuple[Array, Array | None]:
        # The kernel picks the form by the rows it is handed, not by the config.
        positions = _SINGLE_POSITION if len(parts["scales"]) == 1 else _GROUPED_POSITION
        scales = _by_output(parts["scales"], positions)
        zeros = None
        if "zeros" in parts:
            padded_zeros = _by_output(unpack_rows(parts["zeros"], _ZERO_BITS, scales.shape[1]), _ZERO_POSITION)
            zeros = none_if_symmetric(_unpadded(padded_zeros, spec.groups, spec.outputs, "zeros"), _ZERO_BITS)
        return _unpadded(scales, spec.groups, spec.outputs, "scales"), zeros

    def unpack_sorted(self, codes: Array, spec: Spec) -> Array:
        words_per_tile_row = word_count(TILE_INPUTS, spec.bits)  # for one output
        result = np.empty((len(codes) * words_per_tile_row, codes.shape[1] // words_per_tile_row), np.uint32)
        read = marlin_loops.read_4bit if spec.bits == 4 else marlin_loops.read_8bit
        read(codes.view(np.uint32), result)
        return _unpadded(result, word_count(spec.inputs, spec.bits), spec.outputs, "codes")
