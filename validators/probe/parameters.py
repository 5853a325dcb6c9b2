"""Find, for each parameter of transformers' model, the weights in the checkpoint that fill it.

The two need not be cut alike: transformers stacks experts and may fuse gate with up, where a checkpoint has a module
for each.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch

from gptqkit.formats.architectures import roles
from gptqkit.formats.dtypes import FLOAT32
from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.layouts.dense import dense_weight
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.tensor import Tensor

_FUSED = "gate_up_proj"
_HALVES = ("gate_proj", "up_proj")
_HALF_OF = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1}


class Region(NamedTuple):
    """A whole parameter, or the part of it that one stored module fills."""

    parameter: str
    expert: int | None = None  # one of a stack of experts
    half: int | None = None  # the gate (0) or up (1) half of a fused projection
    transposed: bool = False  # for stacked experts that the model holds inputs first, as Llama 4 does

    def within(self, whole: Any) -> Any:
        """A view of this region in the parameter's tensor."""
        view = whole
        if self.expert is not None:
            view = view[self.expert]
        if self.transposed:
            view = view.T
        if self.half is not None:
            view = view.chunk(2)[self.half]
        return view

    def overlaps(self, other: "Region") -> bool:
        """Whether two regions of one parameter share any value."""
        same_expert = self.expert is None or other.expert is None or self.expert == other.expert
        same_half = self.half is None or other.half is None or self.half == other.half
        return same_expert and same_half


class StoredWeight(NamedTuple):
    """A tensor or a packed module of the checkpoint, and the region that it fills."""

    region: Region
    name: str  # as stored, without `.weight`
    tensor: Tensor  # of a packed module, its dequantized weight
    linear: Linear | None  # None unless it is packed


def locate_weights(model: Model, skeleton: Any, placeholders: dict[str, Any]) -> dict[str, list[StoredWeight]]:
    """The weights of every parameter and stored buffer. Raises CannotRunError if a parameter has none that fit.

    `placeholders` is the skeleton's state dict.
    """
    locator = _Locator(model, skeleton, placeholders)
    located = {}
    for parameter, placeholder in placeholders.items():
        weights = locator.find(parameter)
        if weights or isinstance(placeholder, torch.nn.Parameter):  # transformers computes a buffer that is not stored
            _check_fit(model.folder.title, parameter, placeholder, weights)
            located[parameter] = weights
    return located


class _Locator:
    """Looks up a parameter under each name and each division that a checkpoint may give it."""

    def __init__(self, model: Model, skeleton: Any, placeholders: dict[str, Any]) -> None:
        self._model = model
        self._skeleton = skeleton
        self._placeholders = placeholders
        self._tensor_names = {self._key(name): name for name in model.tensors}
        self._linears = {self._key(f"{name}.weight"): linear for name, linear in model.linears.items()}
        self._tied_names: dict[int, list[str]] = {}
        for name, placeholder in placeholders.items():
            self._tied_names.setdefault(id(placeholder), []).append(name)

    def find(self, parameter: str) -> list[StoredWeight]:
        """The weights that fill a parameter, or an empty list."""
        identity = id(self._placeholders[parameter])
        for name in (parameter, *self._tied_names[identity]):
            if weights := self._find_under(name, parameter):
                return weights
        return self._find_under(self._saved_names.get(identity, parameter), parameter)

    def _key(self, name: str) -> str:
        """One spelling for the names of one tensor."""
        standard = roles.standard_name(self._model.decoder_type, name)
        return standard.removeprefix(f"{self._skeleton.base_model_prefix}.")

    @cached_property
    def _saved_names(self) -> dict[int, str]:
        """By a placeholder's identity, its name on disk: transformers renames some parameters as it loads them."""
        return {id(placeholder): name for name, placeholder in self._as_saved(self._placeholders).items()}

    def _as_saved(self, state: dict[str, Any]) -> dict[str, Any]:
        """These parameters as transformers would name and divide them in a checkpoint."""
        from transformers.core_model_loading import revert_weight_conversion

        return dict(revert_weight_conversion(self._skeleton, dict(state)))

    def _stored_as(self, name: str, region: Region) -> StoredWeight | None:
        """The checkpoint's weight of this name, to fill `region`."""
        key = self._key(name)
        if linear := self._linears.get(key):
            return StoredWeight(region, linear.name, dense_weight(linear, FLOAT32, self._model.decoder_type), linear)
        if stored_name := self._tensor_names.get(key):
            return StoredWeight(region, stored_name.removesuffix(".weight"), self._model.tensors[stored_name], None)
        return None

    def _find_under(self, name: str, parameter: str) -> list[StoredWeight]:
        """The weights that fill `parameter` if the checkpoint calls it `name`, whole or in parts."""
        if whole := self._stored_as(name, Region(parameter)):
            return [whole]
        for division in self._divisions(name, parameter):
            parts = [self._stored_as(part_name, region) for region, part_name in division.items()]
            found = [part for part in parts if part]
            if found and len(found) == len(parts):
                return found
        return []

    def _divisions(self, name: str, parameter: str) -> Iterator[dict[Region, str]]:
        """Each way in which checkpoints store a parameter as several modules: a stored name for each region."""
        owner, _, leaf = name.rpartition(".")
        if roles.leaf(owner) == _FUSED:
            halves = enumerate(_HALVES)
            yield {Region(parameter, half=half): f"{roles.sibling(owner, part)}.{leaf}" for half, part in halves}
        elif self._placeholders[parameter].dim() == 3:
            yield from self._divisions_of_experts(name, parameter)

    def _divisions_of_experts(self, name: str, parameter: str) -> Iterator[dict[Region, str]]:
        """A module for each expert; then one for each expert's gate and up; then transformers' own names."""
        holder, _, _ = parameter.rpartition(".")
        transposed = _holds_inputs_first(self._skeleton.get_submodule(holder))
        if transposed is None:
            return
        owner, _, leaf = name.rpartition(".")
        experts = range(len(self._placeholders[parameter]))
        yield {Region(parameter, expert, None, transposed): f"{owner}.{expert}.{leaf}.weight" for expert in experts}
        if leaf == _FUSED:
            yield {
                Region(parameter, expert, half, transposed): f"{owner}.{expert}.{part}.weight"
                for expert in experts
                for half, part in enumerate(_HALVES)
            }
        yield self._saved_experts(parameter, transposed)

    def _saved_experts(self, parameter: str, transposed: bool) -> dict[Region, str]:
        """The names under which transformers would save these experts one by one. Empty unless they cover all."""
        placeholder = self._placeholders[parameter]
        division = {}
        for name in self._as_saved({parameter: placeholder}):
            if expert := roles.expert_of(name.removesuffix(".weight")):
                half = _HALF_OF.get(expert.projection) if parameter.endswith(_FUSED) else None
                division[Region(parameter, expert.number, half, transposed)] = name
        covered = sum(region.within(placeholder).numel() for region in division)
        return division if covered == placeholder.numel() else {}


def _holds_inputs_first(experts: Any) -> bool | None:
    """Whether stacked experts are [E, K, N]. None where it is not known that the gate half precedes the up half."""
    if type(experts).__name__ == "Llama4TextExperts":  # it has neither of the attributes below
        return True
    if not getattr(experts, "is_concatenated", False):
        return None
    return bool(experts.is_transposed)


def _check_fit(title: str, parameter: str, placeholder: Any, weights: list[StoredWeight]) -> None:
    """Raise CannotRunError unless there are weights, each with the shape of its region."""
    fix = "Run `gptqkit validate` on it. If it passes, it cannot be probed."
    if not weights:
        raise CannotRunError(f"{title} has no tensor for {parameter}, which transformers' model needs.", fix)
    for weight in weights:
        found = list(weight.tensor.shape)
        needed = list(weight.region.within(placeholder).shape)
        if found != needed:
            message = f"{weight.name} of {title} is {found}, but transformers needs {needed}."
            raise CannotRunError(message, fix, weight.tensor.file)
