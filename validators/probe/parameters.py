"""Find, for each parameter of transformers' model, the weights in the checkpoint that fill it.

The two need not be cut alike: transformers stacks experts and may fuse gate with up, where a checkpoint has a module
for each.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.family import Stacking
from gptqkit.formats.architectures.nesting import unnested
from gptqkit.formats.dtypes import FLOAT32
from gptqkit.formats.expert_halves import stacking_of
from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.layouts.dense import dense_weight_in
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.tensor import Tensor
from gptqkit.validators.pasting import quoted

_FUSED = "gate_up_proj"
_HALVES = ("gate_proj", "up_proj")
_HALF_OF = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1}
_STACKED_BIAS = "_bias"  # ends the name of the biases beside a stack of experts


class Region(NamedTuple):
    """A whole parameter, or the part of it that one stored module fills."""

    parameter: str
    expert: int | None = None  # one of a stack of experts
    half: int | None = None  # the gate (0) or up (1) half of a fused projection
    transposed: bool = False  # for stacked experts that the model holds inputs first, as Llama 4 does
    interleaved: bool = False  # the two halves' channels alternate, as in GPT-OSS

    def within(self, whole: Any) -> Any:
        """A view of this region in the parameter's tensor."""
        view = whole
        if self.expert is not None:
            view = view[self.expert]
        if self.transposed:
            view = view.T
        if self.half is None:
            return view
        if self.interleaved:
            return view[self.half :: 2]
        return view.chunk(2)[self.half]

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
    swapped: bool = False  # a stack of experts that transformers turns from [E, K, N] to [E, N, K] as it loads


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
        if self._model.config.family.build is not None:
            standard = unnested(standard)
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
            return StoredWeight(region, linear.name, dense_weight_in(self._model, linear.name, FLOAT32), linear)
        if stored_name := self._tensor_names.get(key):
            return StoredWeight(region, stored_name.removesuffix(".weight"), self._model.tensors[stored_name], None)
        return None

    def _find_under(self, name: str, parameter: str) -> list[StoredWeight]:
        """The weights that fill `parameter` if the checkpoint calls it `name`, whole or in parts."""
        if whole := self._stored_as(name, Region(parameter)):
            return [whole._replace(swapped=_fits_only_swapped(whole.tensor, self._placeholders[parameter]))]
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
        elif self._placeholders[parameter].dim() == 3 or leaf.endswith(_STACKED_BIAS):
            yield from self._divisions_of_experts(name, parameter)

    def _divisions_of_experts(self, name: str, parameter: str) -> Iterator[dict[Region, str]]:
        """A stack's experts under each set of names that producers give them, and then under transformers' own."""
        holder, _, _ = parameter.rpartition(".")
        stacking = stacking_of(self._model)
        if stacking is None:
            stacking = _stacking_in_module(self._skeleton.get_submodule(holder))
        if stacking is None:
            return
        block, _, leaf = name.rpartition(".")
        is_bias = leaf.endswith(_STACKED_BIAS)
        suffix = "bias" if is_bias else "weight"
        # transformers holds a stack that it tells by its shape outputs first, whichever way it was stored.
        transposed = stacking.inputs_first and not stacking.order_by_shape and not is_bias
        stack = Region(parameter, transposed=transposed, interleaved=stacking.interleaved)
        experts = len(self._placeholders[parameter])
        for modules in _modules_of_one_expert(leaf.removesuffix(_STACKED_BIAS), stacking):
            division = {}
            for expert in range(experts):
                for position, module in enumerate(modules):
                    half = position if len(modules) > 1 else None
                    division[stack._replace(expert=expert, half=half)] = f"{block}.{module.format(expert)}.{suffix}"
            yield division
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


def _stacking_in_module(experts: Any) -> Stacking | None:
    """How transformers says that a module stacks its experts. None unless the gate half precedes the up half."""
    if not getattr(experts, "is_concatenated", False):
        return None
    return Stacking(inputs_first=bool(experts.is_transposed))


def _modules_of_one_expert(projection: str, stacking: Stacking) -> Iterator[tuple[str, ...]]:
    """Each way to store one expert's share of a stack: one module, or gate then up. `{}` stands for its number."""
    yield ("{}." + projection,)
    for names in stacking.names_apart:
        if projection == _FUSED:
            yield names.feeders
        elif projection == "down_proj":
            yield (names.down,)


def _fits_only_swapped(tensor: Tensor, placeholder: Any) -> bool:
    """Whether a stack has the parameter's shape only with its last two axes exchanged."""
    if placeholder.dim() != 3 or tensor.shape == tuple(placeholder.shape):
        return False
    return tensor.shape == tuple(placeholder.mT.shape)


def _check_fit(title: str, parameter: str, placeholder: Any, weights: list[StoredWeight]) -> None:
    """Raise CannotRunError unless there are weights, each with the shape of its region."""
    fix = f"Run `gptqkit validate {quoted(title)}`. If that passes, the model is one that cannot be probed."
    if not weights:
        raise CannotRunError(f"{title} has no tensor for {parameter}, which transformers' model needs.", fix)
    for weight in weights:
        found = list(weight.tensor.shape)
        needed = list(weight.region.within(placeholder).shape)
        if found != needed and not weight.swapped:
            message = f"{weight.name} of {title} is {found}, but transformers needs {needed}."
            raise CannotRunError(message, fix, weight.tensor.file)
