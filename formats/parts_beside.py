"""Read a tower or draft layers from a file that lies beside the index, and that the index does not name."""

from collections.abc import Callable, Collection

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.standard_names import with_standard_names
from gptqkit.formats.architectures.table import blueprint_of
from gptqkit.formats.containers.rules import FILE_STRAY
from gptqkit.formats.faults import CheckpointError, Fault
from gptqkit.formats.file_kinds import FileKind, kind_of, tensors_in
from gptqkit.formats.layouts.registry import PACKED_SUFFIXES
from gptqkit.formats.model import Model
from gptqkit.formats.receipt import RECEIPT
from gptqkit.formats.sources.suffixes import SAFETENSORS_SUFFIX

_CAUSE = "part beside the index"
# Each costs one more reading of every header. No real checkpoint has more.
_MOST_FILES = 8


def with_parts_beside(model: Model, reopen: Callable[[Collection[str]], Model]) -> Model:
    """The model with each stray file that holds nothing but its own parts. `reopen` reads it with more files."""
    strays = [fault.file for fault in model.faults if fault.rule is FILE_STRAY and fault.file]
    if not strays or not model.complete or model.config.family.build is None:
        return model
    candidates = [name for name in strays if _may_hold_a_part(name, model)]
    read: list[str] = []
    faults = []
    for name in candidates[:_MOST_FILES]:
        try:
            fuller = reopen([*read, name])
            titles = _parts_gained(model, fuller)
        except CheckpointError:
            continue  # it is in another format than the model, so it stays a stray
        if titles:
            model = fuller
            read.append(name)
            faults.append(_beside_the_index(name, titles))
    model.faults += faults
    return model


def is_part_beside(fault: Fault) -> bool:
    """Whether the fault is that of a file which was read as a part of the model."""
    return fault.rule is FILE_STRAY and fault.cause == _CAUSE


def supplies(fuller: Model, model: Model, other: Model) -> bool:
    """Whether the files that `fuller` has beyond `model` hold anything that the other model has."""
    return not _names_gained(model, with_standard_names(fuller)).isdisjoint(_names_in(with_standard_names(other)))


def _may_hold_a_part(name: str, model: Model) -> bool:
    """Whether a stray file holds tensors that the model lacks, and that its quantization config describes."""
    if not name.endswith(SAFETENSORS_SUFFIX) or kind_of(name, model) is not FileKind.EXTRA_WEIGHTS:
        return False
    if RECEIPT not in model.folder.files:
        return True
    # A conversion that copied the file left its packed modules in the source's layout.
    tensors = tensors_in(model.folder.files[name]) or {}
    return not any(roles.leaf(tensor) in PACKED_SUFFIXES for tensor in tensors)


def _parts_gained(model: Model, fuller: Model) -> list[str]:
    """The titles of the parts that the new tensors belong to. Empty if any of them belongs to none."""
    standard = with_standard_names(fuller)
    blueprint = blueprint_of(standard)
    if blueprint is None or not fuller.complete:
        return []
    titles = {f"{root}.": part.title for part in blueprint.parts for root in part.roots}
    gained = set()
    for name in _names_gained(model, standard):
        title = next((title for root, title in titles.items() if f"{name}.".startswith(root)), None)
        if title is None:
            return []
        gained.add(title)
    return sorted(gained)


def _names_gained(model: Model, standard: Model) -> set[str]:
    return _names_in(standard) - _names_in(with_standard_names(model))


def _names_in(model: Model) -> set[str]:
    """The model's modules and tensors, named alike whether they are packed or not."""
    return {name.removesuffix(".weight") for name in (*model.linears, *model.tensors, *model.unreadable)}


def _beside_the_index(name: str, titles: list[str]) -> Fault:
    message = (
        f"The file holds tensors of the {' and the '.join(titles)}, but the index does not name it."
        " vLLM and transformers read only the index's files, and so load the model without these."
    )
    fix = "`gptqkit convert SRC DST --to gptq` brings them into the shards and the index."
    return Fault(FILE_STRAY, message, name, fix=fix, cause=_CAUSE, data={"parts": titles})
