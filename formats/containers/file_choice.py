"""Decide which of a folder's files hold the model's weights: the one named, an index's, or by their names."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

from gptqkit.formats.containers.index_file import Index, read_index
from gptqkit.formats.containers.rules import FILE_STRAY, INDEX_STALE, SHARD_MISSING
from gptqkit.formats.faults import CheckpointError, Fault, unreadable
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.sources.suffixes import PICKLE_SUFFIXES, SAFETENSORS_SUFFIX
from gptqkit.formats.sources.weight_names import NOT_THE_MODEL

_NUMBERED_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d{1,6})-of-(?P<total>\d{1,6})(?P<suffix>\.\w+)")
_UNSHARDED = "model.safetensors"
_MOST_MISSING_REPORTED = 1000


@dataclass(frozen=True)
class FileChoice:
    """The files to read, and what is wrong with the set of them."""

    names: list[str]
    faults: list[Fault]
    complete: bool  # no file of the model is missing
    index: Index | None = None  # the index that chose them


class _Series(NamedTuple):
    """Shards named like model-00001-of-00004.safetensors."""

    stem: str
    digits: int
    total: str
    suffix: str

    def shard(self, number: int) -> str:
        return f"{self.stem}-{number:0{self.digits}}-of-{self.total}{self.suffix}"


def choose_files(folder: Folder, base_name: str | None, beside: Collection[str] = ()) -> FileChoice:
    """Choose the weights files. `base_name` is the config's `model_file_base_name`.

    The files in `beside` are no strays, though they are not chosen. Raises CheckpointError if there is no sign of any.
    """
    if folder.chosen and not folder.chosen.endswith(".json"):
        return _whole_series(folder, [folder.chosen])

    visible = [name for name in folder.files if "/" not in name and not name.startswith(NOT_THE_MODEL)]
    candidates = [name for name in visible if name.endswith(SAFETENSORS_SUFFIX)]
    index_suffix = f"{SAFETENSORS_SUFFIX}.index.json"
    if not candidates:
        candidates = [name for name in visible if name.endswith(PICKLE_SUFFIXES)]
        index_suffix = ".index.json"
    indexes = [name for name in visible if name.endswith(index_suffix)]

    choice = _by_index_or_name(folder, indexes, candidates, base_name)
    if choice.complete and not choice.names:
        message = "There is no .safetensors, .bin or .pt weights file."
        fix = "Give the folder that holds the weights, or finish the download."
        raise unreadable(SHARD_MISSING, message, fix=fix, cause="no weights")
    strays = [
        Fault(FILE_STRAY, "This weights file is not part of the model, and was not read.", name, cause="not read")
        for name in candidates
        if name not in choice.names and name not in beside
    ]
    return replace(choice, faults=choice.faults + strays)


def _by_index_or_name(folder: Folder, indexes: list[str], candidates: list[str], base_name: str | None) -> FileChoice:
    """Follow the index if it is this model's. Otherwise go by the files' names, and say what is wrong with it."""
    if not indexes:
        return _by_name(folder, candidates, base_name)
    usual_indexes = [name for name in indexes if "model" in name]
    try:
        index = read_index(folder.files[(usual_indexes or indexes)[0]])
    except CheckpointError as error:
        index_faults = list(error.faults)
    else:
        listed = index.files
        some_present = any(name in folder.files for name in listed)
        # With no weights file at all, the index is the only word on what is missing.
        if some_present or (listed and not candidates):
            return _by_index(folder, index, candidates)
        message = "None of the files that the index names exists, so the index is left from another model."
        index_faults = [Fault(INDEX_STALE, message, index.name, config_only=True, cause="another model's")]
    choice = _by_name(folder, candidates, base_name)
    return replace(choice, faults=index_faults + choice.faults)


def _by_index(folder: Folder, index: Index, candidates: list[str]) -> FileChoice:
    """The index's files, and those of their series that it forgets."""
    listed = index.files
    # Some producers miscount their shards, so only the index says what is missing.
    present_siblings = _siblings(folder, listed) & folder.files.keys()
    choice = _those_present(folder, set(listed) | present_siblings)
    names = choice.names
    # transformers prefers this name to the index, so its tensors cannot be passed over.
    if _UNSHARDED in candidates and _UNSHARDED not in names:
        names = [*names, _UNSHARDED]
    return replace(choice, names=names, index=index)


def _by_name(folder: Folder, candidates: list[str], base_name: str | None) -> FileChoice:
    """The files that the config names, or else all but Mistral's second copy of the weights."""
    named = []
    if base_name:
        named = [name for name in candidates if name.startswith((f"{base_name}.", f"{base_name}-0"))]
    usual = [name for name in candidates if not name.startswith("consolidated")]
    return _whole_series(folder, named or usual or candidates)


def _whole_series(folder: Folder, names: list[str]) -> FileChoice:
    """These files, and every shard that their numbering calls for."""
    return _those_present(folder, set(names) | _siblings(folder, names))


def _siblings(folder: Folder, names: list[str]) -> set[str]:
    """The name of every shard in each series to which one of these files belongs."""
    every_series = set()
    for name in names:
        if match := _NUMBERED_SHARD.fullmatch(name):
            every_series.add(_Series(match["stem"], len(match["number"]), match["total"], match["suffix"]))
    siblings: set[str] = set()
    for series in every_series:
        first = 0 if series.shard(0) in folder.files else 1
        siblings.update(series.shard(number) for number in range(first, first + int(series.total)))
    return siblings


def _those_present(folder: Folder, wanted: set[str]) -> FileChoice:
    """The wanted files that the folder has, with a fault for each that it lacks."""
    missing = sorted(wanted - folder.files.keys())
    faults = [_missing_shard(name) for name in missing[:_MOST_MISSING_REPORTED]]
    return FileChoice(sorted(wanted & folder.files.keys()), faults, complete=not missing)


def _missing_shard(name: str) -> Fault:
    if name.startswith(("/", "\\")) or ".." in name.split("/"):
        return Fault(SHARD_MISSING, "The index points outside the checkpoint.", name, fatal=True, cause="outside")
    return Fault(SHARD_MISSING, "This shard of the model is missing.", name, fatal=True, cause="absent")
