"""Bring two models to the same names, so that their modules pair up."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.blueprint import Blueprint
from gptqkit.formats.architectures.standard_names import standard_names, with_names
from gptqkit.formats.architectures.table import blueprint_of
from gptqkit.formats.architectures.tower_nesting import nested_tower_names
from gptqkit.formats.dtypes import Array
from gptqkit.formats.layer import Layer
from gptqkit.formats.layouts.packed_embedding import has_tokens_as_inputs, is_embedding
from gptqkit.formats.loader_tensors import applied_activation_scales, loader_tensors
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.tensor import Tensor
from gptqkit.validators.proof.matrix import Matrix, select_along, sizes_of
from gptqkit.validators.proof.stacks import with_experts_apart
from gptqkit.validators.proof.weights import select_outputs


@dataclass(frozen=True)
class Side:
    """One model under the names that both share."""

    model: Model
    blueprint: Blueprint | None
    stored_as: dict[str, str]  # the stored name of each module or tensor whose name was changed
    loader_tensors: list[str]  # those that only some loaders apply
    divisors: dict[str, Tensor]  # the activation scales that its loader applies, by the module whose inputs they divide
    stacked_layers: int  # those whose experts it stacks, where the other side has them apart

    def stored_name(self, name: str) -> str:
        return self.stored_as.get(name, name)


@dataclass(frozen=True)
class Pair:
    """The two models of a proof. In a conversion, the left is the source."""

    left: Side
    right: Side
    lossy: frozenset[str]  # modules that were requantized on request, and are measured instead

    def inputs_first(self, module: str) -> bool:
        """Whether the module's weight is stored as [K, N] when it is dense."""
        sides = (self.left, self.right)
        if is_embedding(module) and any(has_tokens_as_inputs(side.model, module) for side in sides):
            return True
        return roles.stores_inputs_first(self.left.model.decoder_type, module)

    def sizes(self, name: str, module: Linear | Tensor) -> tuple[int, ...]:
        """A module's (K, N), from the headers."""
        return sizes_of(module, isinstance(module, Linear) or self.inputs_first(name))

    def load(self, module: str) -> tuple[Matrix, Matrix]:
        """Both weights of a module that both sides have."""
        inputs_first = self.inputs_first(module)
        return _loaded(self.left, module, inputs_first), _loaded(self.right, module, inputs_first)

    def load_from(self, side: Side, module: str) -> Matrix:
        """The weight of a module that this side has."""
        return _loaded(side, module, self.inputs_first(module))


def _loaded(side: Side, module: str, inputs_first: bool) -> Matrix:
    stored = side.model.module(module)
    assert stored is not None
    return Matrix.load(stored, inputs_first)


class _Renamed(NamedTuple):
    """A model under its standard names, with the stored name behind each new one."""

    model: Model
    stored_as: dict[str, str]


def pair_up(left: Model, right: Model, lossy: Collection[str]) -> Pair:
    """Undo the renamings that a producer or a conversion makes, on both sides."""
    standard = _shared_names(left) if lossy else {}
    standard_lossy = frozenset(standard.get(name, name) for name in lossy)
    first = _with_standard_names(left)
    second = _with_standard_names(right)
    return Pair(_side(first, second.model), _side(second, first.model), standard_lossy)


def _side(renamed: _Renamed, other: Model) -> Side:
    model = renamed.model
    stored_as = dict(renamed.stored_as)
    if roles.fuses_gate_up(model.decoder_type):
        model, halves = _with_gate_and_up_apart(model, other)
        stored_as |= halves
    unstacked = with_experts_apart(model, other)
    model = unstacked.model
    stored_as |= {view: stored_as.get(stack, stack) for view, stack in unstacked.stored_as.items()}
    blueprint = blueprint_of(model)
    applied = applied_activation_scales(model)
    divisors = {module: model.tensors[name] for module, name in applied.items()}
    # Activation scales that the other side lacks are accounted for with the module that they divide.
    absorbed = set(applied.values()) - other.tensors.keys()
    if absorbed:
        model = replace(model, tensors={name: tensor for name, tensor in model.tensors.items() if name not in absorbed})
    return Side(model, blueprint, stored_as, loader_tensors(model, blueprint), divisors, unstacked.layers)


def _shared_names(model: Model) -> dict[str, str]:
    """The standard names, with a vision tower in one of its two nestings."""
    standard = standard_names(model)
    nested = nested_tower_names(with_names(model, standard))
    stored_as = {new: old for old, new in standard.items()}
    return standard | {stored_as.get(name, name): new for name, new in nested.items()}


def _with_standard_names(model: Model) -> _Renamed:
    standard = _shared_names(model)
    if not standard:
        return _Renamed(model, {})
    linears = {standard.get(name, name): linear for name, linear in model.linears.items()}
    tensors = {standard.get(name, name): tensor for name, tensor in model.tensors.items()}
    stored_as = {new: old for old, new in standard.items()}
    return _Renamed(replace(model, linears=linears, tensors=tensors), stored_as)


def _with_gate_and_up_apart(model: Model, other: Model) -> tuple[Model, dict[str, str]]:
    """Split each gate_up_proj that the other model keeps in two. Also gives the stored name behind each half."""
    linears = dict(model.linears)
    tensors = dict(model.tensors)
    stored_as: dict[str, str] = {}
    for name in [*model.linears, *model.tensors]:
        block, fused, suffix = name.partition(".gate_up_proj")
        gate = f"{block}.gate_proj"
        if not fused or other.module(gate) is None or model.module(gate) is not None:
            continue
        halves = (gate + suffix, f"{block}.up_proj{suffix}")
        if name in linears:
            linears.update(zip(halves, _halves_of_linear(linears.pop(name)), strict=True))
        elif tensors[name].shape:
            tensors.update(zip(halves, _halves_of_tensor(tensors.pop(name)), strict=True))
        stored_as |= dict.fromkeys(halves, name)
    return replace(model, linears=linears, tensors=tensors), stored_as


def _halves_of_linear(linear: Linear) -> list[Linear]:
    def layer(outputs: Array) -> Layer:
        return select_outputs(linear.layer(), outputs)

    halves = np.array_split(np.arange(linear.spec.outputs), 2)
    return [linear.derive(linear.spec._replace(outputs=len(half)), partial(layer, half)) for half in halves]


def _halves_of_tensor(tensor: Tensor) -> list[Tensor]:
    return [select_along(tensor, half, 0) for half in np.array_split(np.arange(tensor.shape[0]), 2)]
