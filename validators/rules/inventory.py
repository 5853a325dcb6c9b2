"""Report the tensors that a checkpoint lacks, and those that its architecture has no use for."""

import re
from collections.abc import Iterator
from itertools import accumulate

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.blueprint import Blueprint, Presence
from gptqkit.formats.faults import Fault
from gptqkit.formats.layouts.rules import MISSING_TENSOR
from gptqkit.formats.loader_tensors import applied_activation_scales, is_harmless
from gptqkit.formats.model import Model
from gptqkit.formats.rule import Rule, Topic
from gptqkit.validators.rules import sizes

TENSOR_UNEXPECTED = Rule(
    "tensor-unexpected",
    "warning",
    Topic.ARCHITECTURE,
    explanation="The architecture has no use for this tensor. Loaders skip it or fail on its name.",
    why=(
        "gptqkit works out from config.json which tensors the model has. One that is not among them may be a harmless"
        " leftover. It may also mean that the config is another model's, and that an engine will run without something"
        " that the weights rely on."
    ),
    example="Training added a value head, v_head.weight, and it was saved with the model.",
    fix="Check that config.json belongs to these weights.",
)

# What a class for classification has in place of a head.
_CLASSIFIER = "score"
# A renaming changes a name's prefix, and leaves this many parts at its end.
_PARTS_KEPT_BY_RENAMING = 3


class Inventory:
    """A checkpoint's names beside those of its blueprint."""

    def __init__(self, model: Model, blueprint: Blueprint) -> None:
        self._model = model
        self._blueprint = blueprint
        self._listing = listing_file(model)
        extras = _extra_modules(model, blueprint) + _extra_tensors(model, blueprint)
        self._extras = _outside_undescribed_parts(extras, blueprint)
        self._extras_by_ending = {_ending(name): name for name in self._extras}

    def missing(self, name: str) -> Iterator[Fault]:
        """The fault for an absent module or tensor, unless it is optional or may lie in a file that was not read."""
        optional = self._blueprint.optional
        if not self._model.complete or name in optional or f"{name}.weight" in optional:
            return
        message = "The architecture needs this tensor or module, but no file has it."
        if extra := self._extras_by_ending.get(_ending(name)):
            message += f" It may have been renamed to {extra}."
            yield Fault(MISSING_TENSOR, message, self._listing, name, cause="renamed", data={"renamed_to": extra})
        else:
            yield Fault(MISSING_TENSOR, message, self._listing, name, cause="absent")

    def unexpected(self) -> Iterator[Fault]:
        """The faults for names that the blueprint lacks. A stack's surplus layers are one fault, of the config."""
        explained: set[str] = set()
        for position, (stack, count) in enumerate(self._blueprint.stacks.items()):
            is_decoder = position == 0
            drafts = self._model.config.text.draft_layers if is_decoder else 0
            numbers = _layer_numbers(self._extras, stack)
            surplus = self._surplus_projections(numbers, count.value + drafts)
            if surplus:
                highest = max(numbers[name] for name in surplus)
                yield sizes.wrong_layer_count(count, highest + 1 - drafts, surplus[0])
            if surplus or drafts:
                explained.update(name for name, number in numbers.items() if number >= count.value)

        for name in self._extras:
            if name not in explained:
                yield Fault(TENSOR_UNEXPECTED, "The architecture has no such tensor.", self._file_of(name), name)

    def _surplus_projections(self, layer_numbers: dict[str, int], layers: int) -> list[str]:
        """The extra names that would be the architecture's own projections if it had more layers."""
        beyond = [name for name, number in layer_numbers.items() if number >= layers]
        if not beyond:
            return []
        wildcards = {roles.wildcard(name) for name in self._blueprint.projections}
        return [name for name in beyond if roles.wildcard(name.removesuffix(".weight")) in wildcards]

    def _file_of(self, name: str) -> str | None:
        tensor = self._model.tensors.get(name)
        return self._listing if tensor is None else tensor.file


def listing_file(model: Model) -> str | None:
    """The file that lists the tensors, and so is blamed for an absent one: the one weights file, or the index."""
    if len(model.weight_files) == 1:
        return next(iter(model.weight_files))
    return next((name for name in model.folder.files if name.endswith(".index.json")), None)


def _extra_modules(model: Model, blueprint: Blueprint) -> list[str]:
    """The packed modules that the blueprint lacks."""
    extras = []
    for name in model.linears:
        if name not in blueprint.projections and f"{name}.weight" not in blueprint.tensors:
            extras.append(name)
    return extras


def _extra_tensors(model: Model, blueprint: Blueprint) -> list[str]:
    """The plain tensors that the blueprint lacks, and that are not known to be harmless."""
    applied = set(applied_activation_scales(model).values())
    extras = []
    for name in model.tensors:
        if name in blueprint.tensors or name in blueprint.optional or name in applied:
            continue
        module, _, part = name.rpartition(".")
        is_projection = module in blueprint.projections or module in model.linears
        of_a_projection = is_projection and part in ("weight", "bias")
        if not of_a_projection and not is_harmless(name):
            extras.append(name)
    return extras


def _outside_undescribed_parts(names: list[str], blueprint: Blueprint) -> list[str]:
    """Leave out the names in parts that are stored, but whose tensors the blueprint cannot give."""
    roots = {root for part in blueprint.parts if part.presence is Presence.NOT_DESCRIBED for root in part.roots}
    if blueprint.head is None:
        roots.add(_CLASSIFIER)
    return [name for name in names if roots.isdisjoint(accumulate(name.split("."), "{}.{}".format))]


def _layer_numbers(names: list[str], stack: str) -> dict[str, int]:
    """The layer of each name that lies in the stack."""
    in_the_stack = re.compile(rf"{re.escape(stack)}\.([0-9]{{1,9}})\.")
    numbers = {}
    for name in names:
        if match := in_the_stack.match(name):
            numbers[name] = int(match[1])
    return numbers


def _ending(name: str) -> str:
    return ".".join(name.split(".")[-_PARTS_KEPT_BY_RENAMING:])
