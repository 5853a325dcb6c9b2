"""A codec is one layer's byte layout."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from gptqkit.formats.dtypes import INT32, Array, DType, Shape, name_of
from gptqkit.formats.faults import Fault, unreadable
from gptqkit.formats.fields import gather_fields
from gptqkit.formats.kernels.reasons import Reason
from gptqkit.formats.layer import Groups, Layer, Spec, in_order, inverse, sorting_order
from gptqkit.formats.layouts.rules import CONFIG_TENSOR_MISMATCH, G_IDX_INVALID, MISSING_TENSOR, PACKING_MISMATCH
from gptqkit.formats.model import Linear, Place
from gptqkit.formats.rule import Rule
from gptqkit.formats.tensor import Tensor

Outline: TypeAlias = dict[str, tuple[DType, Shape]]


class DecodeError(Exception):
    """Stored values that no sound layer has."""

    def __init__(self, rule: Rule, part: str, message: str) -> None:
        super().__init__(message)
        self.rule, self.part, self.message = rule, part, message


class Codec(ABC):
    """Works on parts: "codes", "scales", and where it has them "zeros", "g_idx" and "shape".

    Decoders are written from the kernel's side and use none of the packer's tables, so that one mistake cannot
    cancel itself in the proof.
    """

    name: str
    suffixes: Mapping[str, str]  # each part's tensor name, after the module's
    scale_dtypes: tuple[DType, ...] | None = None  # None: any

    @abstractmethod
    def refusals(self, spec: Spec) -> list[Reason]:
        """Every reason why it cannot hold such a layer."""

    @abstractmethod
    def outline(self, spec: Spec) -> Outline: ...

    @abstractmethod
    def pack(self, layer: Layer, spec: Spec) -> dict[str, Array]: ...

    @abstractmethod
    def unpack_groups(self, parts: Mapping[str, Array], spec: Spec) -> Groups:
        """`parts` lacks the codes."""

    @abstractmethod
    def unpack_codes(self, parts: Mapping[str, Array], spec: Spec) -> Array: ...

    def unpack(self, parts: Mapping[str, Array], spec: Spec) -> Layer:
        groups = self.unpack_groups(parts, spec)
        return Layer(spec.bits, self.unpack_codes(parts, spec), groups.scales, groups.zeros, groups.g_idx)

    def linear(self, name: str, spec: Spec, stored: Mapping[str, Tensor]) -> Linear:
        """The module whose parts are these tensors."""

        def places(part: str) -> Place | None:
            return (stored[part].file, f"{name}.{self.suffixes[part]}") if part in stored else None

        def groups() -> Groups:
            try:
                return self.unpack_groups({part: stored[part].read() for part in stored if part != "codes"}, spec)
            except DecodeError as error:
                raise unreadable(error.rule, error.message, *(places(error.part) or (None, name))) from None

        def layer() -> Layer:
            try:
                return self.unpack({part: tensor.read() for part, tensor in stored.items()}, spec)
            except DecodeError as error:
                raise unreadable(error.rule, error.message, *(places(error.part) or (None, name))) from None

        return Linear(name, spec, groups, layer, places)

    def misfits(self, name: str, stored: Mapping[str, Tensor], expected: Outline) -> list[Fault]:
        """Where a module's stored parts are not the `expected` ones."""
        faults = []
        file = next(iter(stored.values())).file
        for part in sorted(expected.keys() | stored.keys()):
            tensor, place = stored.get(part), f"{name}.{self.suffixes[part]}"
            if tensor is None:
                faults.append(Fault(MISSING_TENSOR, "The packed module lacks this tensor.", file, place, fatal=True))
            elif part not in expected:
                message = "The config says that the module has no such tensor."
                faults.append(Fault(CONFIG_TENSOR_MISMATCH, message, tensor.file, place, fatal=True))
            elif (tensor.dtype, tensor.shape) != expected[part]:
                (dtype, shape), found = expected[part], f"{name_of(tensor.dtype)} {list(tensor.shape)}"
                message = f"It is {found}, but the module needs {name_of(dtype)} {list(shape)}."
                faults.append(Fault(PACKING_MISMATCH, message, tensor.file, place, fatal=True))
        return faults


class KernelCodec(Codec):
    """A kernel's own layout. The kernel sees an in-order layer; act-order is sorted rows plus a permutation."""

    def __init__(self, name: str, stem: str) -> None:
        self.name = name
        self.suffixes = {
            "codes": f"{stem}_qweight",
            "scales": f"{stem}_scales",
            "zeros": f"{stem}_qzeros",
            "g_idx": f"{stem}_perm",
        }

    @abstractmethod
    def sorted_outline(self, spec: Spec) -> Outline: ...

    @abstractmethod
    def pack_sorted(self, layer: Layer, spec: Spec) -> dict[str, Array]: ...

    @abstractmethod
    def unpack_scales(self, parts: Mapping[str, Array], spec: Spec) -> tuple[Array, Array | None]:
        """Scales and zero points."""

    @abstractmethod
    def unpack_sorted(self, codes: Array, spec: Spec) -> Array: ...

    def outline(self, spec: Spec) -> Outline:
        return self.sorted_outline(spec) | ({"g_idx": (INT32, (spec.inputs,))} if spec.act_order else {})

    def pack(self, layer: Layer, spec: Spec) -> dict[str, Array]:
        if not spec.act_order:
            return self.pack_sorted(layer, spec)
        order = sorting_order(layer.g_idx)
        codes = gather_fields(layer.codes, order, spec.bits)
        layer = Layer(spec.bits, codes, layer.scales, layer.zeros, layer.g_idx[order])
        return self.pack_sorted(layer, spec) | {"g_idx": order}

    def unpack_groups(self, parts: Mapping[str, Array], spec: Spec) -> Groups:
        g_idx = in_order(spec.inputs, spec.group_size)
        if "g_idx" in parts:
            # The kernel feeds input perm[r] to stored row r, whose group is r // group_size.
            g_idx = g_idx[inverse(checked_permutation(parts["g_idx"]))]
        return Groups(*self.unpack_scales(parts, spec), g_idx)

    def unpack_codes(self, parts: Mapping[str, Array], spec: Spec) -> Array:
        codes = self.unpack_sorted(parts["codes"], spec)
        return gather_fields(codes, inverse(parts["g_idx"]), spec.bits) if "g_idx" in parts else codes


def checked_permutation(order: Array) -> Array:
    valid = order[(order >= 0) & (order < len(order))]
    absent = np.flatnonzero(np.bincount(valid, minlength=len(order)) == 0)
    if len(absent):
        raise DecodeError(G_IDX_INVALID, "g_idx", f"It is not a permutation: input {absent[0]} is never used.")
    return order


def checked_g_idx(g_idx: Array, spec: Spec) -> Array:
    usual = in_order(spec.inputs, spec.group_size)
    if g_idx.tobytes() == usual.tobytes():
        return usual
    if g_idx.min() < 0 or g_idx.max() >= spec.groups:
        outside = np.flatnonzero((g_idx < 0) | (g_idx >= spec.groups))
        message = (
            f"g_idx[{outside[0]}] is {g_idx[outside[0]]}, out of range for the {spec.groups} group(s) that the scales"
            f" have ({len(outside)} such entries)."
        )
        raise DecodeError(G_IDX_INVALID, "g_idx", message)
    return g_idx.astype(np.int32, copy=False)
