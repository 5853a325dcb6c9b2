"""The names that loaders expect for modules and tensors that were saved under others."""

from collections.abc import Mapping
from dataclasses import replace

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.prefixes import Move, find_moves, may_be_misplaced
from gptqkit.formats.faults import CheckpointError
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.tensor import Tensor


def standard_names(model: Model) -> dict[str, str]:
    """The standard name of each module and tensor that has another. No two names become one."""
    placed = placed_names(model, wrong_prefixes(model))
    if model.config.decoder_family.naming.standard_name is None:
        return placed
    names = _names_of(model)
    standard = {name: roles.standard_name(model.decoder_type, placed.get(name, name)) for name in names}
    if len(set(standard.values())) < len(standard):
        return placed
    return {name: new for name, new in standard.items() if new != name}


def with_standard_names(model: Model) -> Model:
    """The model under its standard names. Each module still knows where it is stored."""
    return with_names(model, standard_names(model))


def with_names(model: Model, new_names: Mapping[str, str]) -> Model:
    """The model with some of its modules and tensors renamed."""
    if not new_names:
        return model
    linears = {}
    for name, linear in model.linears.items():
        new_name = new_names.get(name, name)
        linears[new_name] = replace(linear, name=new_name)
    tensors = {new_names.get(name, name): tensor for name, tensor in model.tensors.items()}
    unreadable = {new_names.get(name, name) for name in model.unreadable}
    return replace(model, linears=linears, tensors=tensors, unreadable=unreadable)


def wrong_prefixes(model: Model) -> list[Move]:
    """The pieces of the model that lie under a wrong prefix, and have one reading."""
    try:
        if not may_be_misplaced(model.config, _names_of(model)):
            return []
        stored: dict[str, Linear | Tensor | None] = dict.fromkeys(model.unreadable)
        stored |= {name.removesuffix(".weight"): tensor for name, tensor in model.tensors.items()}
        return find_moves(model.config, stored | model.linears)
    except CheckpointError:
        return []  # the config's sizes make no sense, which the audit reports


def placed_names(model: Model, moves: list[Move]) -> dict[str, str]:
    """The new name of each module and tensor that these moves touch."""
    if not moves:
        return {}
    placed = {}
    for name in _names_of(model):
        stem = name.removesuffix(".weight")
        new_stem = stem
        for move in moves:
            new_stem = move.names.get(new_stem, new_stem)
        if new_stem != stem:
            placed[name] = new_stem + name.removeprefix(stem)
    return placed


def _names_of(model: Model) -> list[str]:
    return [*model.linears, *model.tensors, *model.unreadable]
