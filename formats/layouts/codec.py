"""A codec is one layer's byte layout."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from gptqkit.formats.bands import band_reader
from gptqkit.formats.dtypes import INT32, Array, DType, Shape
from gptqkit.formats.faults import CheckpointError, unreadable
from gptqkit.formats.fields import gather_fields
from gptqkit.formats.gathering import gather_inputs
from gptqkit.formats.kernels.reasons import Reason
from gptqkit.formats.layer import Groups, Layer, Spec, in_order, inverse, sorting_order
from gptqkit.formats.layouts.rules import G_IDX_INVALID
from gptqkit.formats.layouts.strips import Axis, Cut, cut_up
from gptqkit.formats.model import Linear, Place
from gptqkit.formats.rule import Rule
from gptqkit.formats.unpacking import select_fields

# The dtype and shape of each tensor that is to be written, by part or by name.
Outline: TypeAlias = dict[str, tuple[DType, Shape]]

# The part of a kernel's layout that says which input each stored row takes.
PERM = "perm"


class DecodeError(Exception):
    """Stored values that no sound layer has. A codec knows the part, but not where it is stored."""

    def __init__(
        self, rule: Rule, part: str, message: str, cause: str, data: Mapping[str, object] | None = None
    ) -> None:
        super().__init__(message)
        self.rule = rule
        self.part = part
        self.message = message
        self.cause = cause
        self.data = data

    def at(self, place: Place) -> CheckpointError:
        """The same error, placed in a checkpoint."""
        return unreadable(self.rule, self.message, place.file, place.tensor, cause=self.cause, data=self.data)


class Codec(ABC):
    """Packs a layer into parts, and unpacks them: "codes", "scales", and others such as "zeros" and "g_idx".

    Decoders are written from the kernel's side and use none of the packer's tables, so that one mistake cannot
    cancel itself in the proof.
    """

    name: str
    suffixes: Mapping[str, str]  # each part's tensor name, after the module's
    scale_dtypes: tuple[DType, ...] | None = None  # None: any
    order_part = "g_idx"  # the part that a layer's g_idx is decoded from
    axis: Axis | None = None  # what the rows of its codes run over. Without it, even a large layer is handled whole
    keeps_codes = False  # it stores them just as a Layer holds them

    @abstractmethod
    def refusals(self, spec: Spec) -> list[Reason]:
        """Every reason why it cannot hold such a layer."""

    @abstractmethod
    def outline(self, spec: Spec) -> Outline:
        """The dtype and shape of each part that such a layer has."""

    @abstractmethod
    def pack(self, layer: Layer, spec: Spec) -> dict[str, Array]:
        """The values of each part of the outline."""

    @abstractmethod
    def unpack_groups(self, parts: Mapping[str, Array], spec: Spec) -> Groups:
        """The scales, zero points and g_idx. `parts` may lack the codes."""

    @abstractmethod
    def unpack_codes(self, parts: Mapping[str, Array], spec: Spec) -> Array:
        """The codes, as a Layer holds them."""

    def unpack(self, parts: Mapping[str, Array], spec: Spec) -> Layer:
        groups = self.unpack_groups(parts, spec)
        return Layer(spec.bits, self.unpack_codes(parts, spec), groups.scales, groups.zeros, groups.g_idx)

    def pack_in_blocks(self, linear: Linear) -> Iterator[tuple[str, Array]]:
        """What `pack` gives for a module, as each part's blocks in order. A large one is packed a strip at a time."""
        spec = linear.spec
        if self.keeps_codes or not cuts_of(self, spec):
            yield from self.pack(linear.layer(), spec).items()
            return
        rows_left = {part: shape[0] for part, (_, shape) in self.outline(spec).items()}
        for parts in self.pack_strips(linear):
            for part, values in parts.items():
                if rows_left[part]:  # a part that is the same in every strip is complete after the first
                    rows_left[part] -= len(values)
                    yield part, values

    def pack_strips(self, linear: Linear) -> Iterator[dict[str, Array]]:
        """The parts of each strip in turn."""
        cuts = cuts_of(self, linear.spec)
        if self.axis is Axis.INPUTS:
            band = band_reader(linear)
            return (self.pack(band(cut.inputs), cut.spec) for cut in cuts)
        layer = linear.layer()
        return (self.pack(_with_groups(layer.codes[:, cut.outputs], layer.g_idx, layer, cut), cut.spec) for cut in cuts)


@lru_cache(maxsize=256)
def cuts_of(codec: Codec, spec: Spec) -> list[Cut]:
    """Where the strips of a layer lie, if it has any. Do not change the result."""
    return cut_up(spec, codec.axis, codec.outline) if codec.axis else []


def _sorted_strips(layer: Layer, cuts: list[Cut], order: Array) -> Iterator[Layer]:
    """The strips of a layer whose inputs are stored in this order. It may overwrite the layer's codes."""
    picks = [order[cut.inputs] for cut in cuts]
    if cuts[0].spec.outputs == layer.outputs:
        gathered = gather_inputs(layer.codes, picks, layer.bits)
    else:
        gathered = (gather_fields(layer.codes[:, cut.outputs], order, layer.bits) for cut in cuts)
    for cut, pick, codes in zip(cuts, picks, gathered, strict=True):
        yield _with_groups(codes, layer.g_idx[pick], layer, cut)


def _with_groups(codes: Array, g_idx: Array, whole: Layer, cut: Cut) -> Layer:
    """A strip's codes, with those of the whole layer's groups that they use."""
    first = int(g_idx.min())
    groups = slice(first, first + cut.spec.groups)
    zeros = None if whole.zeros is None else whole.zeros[groups, cut.outputs]
    return Layer(whole.bits, codes, whole.scales[groups, cut.outputs], zeros, g_idx - first)


class KernelCodec(Codec):
    """A kernel's own layout. The kernel sees an in-order layer; act-order is sorted rows plus a permutation.

    This class does the sorting, so a subclass deals only with rows in order.
    """

    order_part = PERM

    def __init__(self, name: str, stem: str) -> None:
        self.name = name
        # The stem keeps a GPTQ loader from taking these tensors for its own.
        self.suffixes = {
            "codes": f"{stem}_qweight",
            "scales": f"{stem}_scales",
            "zeros": f"{stem}_qzeros",
            PERM: f"{stem}_perm",
        }

    @abstractmethod
    def sorted_outline(self, spec: Spec) -> Outline:
        """The dtype and shape of each part but the permutation."""

    @abstractmethod
    def pack_sorted(self, layer: Layer, spec: Spec) -> dict[str, Array]:
        """The parts of a layer whose rows are in order."""

    @abstractmethod
    def unpack_scales(self, parts: Mapping[str, Array], spec: Spec) -> tuple[Array, Array | None]:
        """The scales and the zero points, as Groups holds them."""

    @abstractmethod
    def unpack_sorted(self, codes: Array, spec: Spec) -> Array:
        """The codes as a Layer holds them, with the rows still in their stored order."""

    def outline(self, spec: Spec) -> Outline:
        outline = self.sorted_outline(spec)
        if spec.act_order:
            outline[PERM] = (INT32, (spec.inputs,))
        return outline

    def pack(self, layer: Layer, spec: Spec) -> dict[str, Array]:
        if not spec.act_order:
            return self.pack_sorted(layer, spec)
        perm = sorting_order(layer.g_idx)
        codes = gather_fields(layer.codes, perm, spec.bits)
        sorted_layer = Layer(spec.bits, codes, layer.scales, layer.zeros, layer.g_idx[perm])
        return self.pack_sorted(sorted_layer, spec) | {PERM: perm}

    def pack_strips(self, linear: Linear) -> Iterator[dict[str, Array]]:
        if not linear.spec.act_order:
            yield from super().pack_strips(linear)
            return
        layer = linear.layer()
        perm = sorting_order(layer.g_idx)
        yield {PERM: perm}
        cuts = cuts_of(self, linear.spec)
        for cut, strip in zip(cuts, _sorted_strips(layer, cuts, perm), strict=True):
            yield self.pack_sorted(strip, cut.spec)

    def unpack_groups(self, parts: Mapping[str, Array], spec: Spec) -> Groups:
        g_idx = in_order(spec.inputs, spec.group_size)
        if PERM in parts:
            # The kernel feeds input perm[r] to stored row r, whose group is r // group_size.
            g_idx = g_idx[inverse(checked_permutation(parts[PERM]))]
        scales, zeros = self.unpack_scales(parts, spec)
        return Groups(scales, zeros, g_idx)

    def unpack_codes(self, parts: Mapping[str, Array], spec: Spec) -> Array:
        codes = self.unpack_sorted(parts["codes"], spec)
        if PERM in parts:
            return select_fields(codes, inverse(parts[PERM]), spec.bits)
        return codes


def checked_permutation(perm: Array) -> Array:
    """Return `perm` if it names every input once."""
    in_range = perm[(perm >= 0) & (perm < len(perm))]
    unused = np.flatnonzero(np.bincount(in_range, minlength=len(perm)) == 0)
    if len(unused):
        message = f"The order of the inputs is not a permutation: input {unused[0]} is never used."
        raise DecodeError(G_IDX_INVALID, PERM, message, "not a permutation", {"input": int(unused[0])})
    return perm


def stored_g_idx(parts: Mapping[str, Array], spec: Spec) -> Array:
    """The part "g_idx" as int32, checked to be in range. Without it, the rows are in order."""
    usual = in_order(spec.inputs, spec.group_size)
    g_idx = parts.get("g_idx")
    # A survey knows the shared array by its identity, and has nothing more to do.
    if g_idx is None or g_idx.tobytes() == usual.tobytes():
        return usual
    if g_idx.min() < 0 or g_idx.max() >= spec.groups:
        outside = np.flatnonzero((g_idx < 0) | (g_idx >= spec.groups))
        row = int(outside[0])
        message = (
            f"g_idx[{row}] is {g_idx[row]}, out of range for the scales, whose last group is {spec.groups - 1}."
            f" Entries out of range: {len(outside):,}."
        )
        data = {"row": row, "group": int(g_idx[row]), "entries": len(outside)}
        raise DecodeError(G_IDX_INVALID, "g_idx", message, "out of range", data)
    return g_idx.astype(np.int32, copy=False)
