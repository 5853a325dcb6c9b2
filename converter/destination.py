"""Refuse a destination if writing it could destroy something that the user did not mean to lose."""

import os
from collections.abc import Sequence
from pathlib import Path

from gptqkit.converter.replaceable import foreign_files, is_checkpoint
from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.sources.folder import Folder, LocalFile
from gptqkit.formats.sources.hub_cache import is_in_hub_cache

_NAMES_SHOWN = 5


def check_destination(destination: Path, overwrite: bool) -> None:
    """Raise CannotRunError for a place that no conversion may write, whatever its source."""
    if is_in_hub_cache(destination):
        message = f"{destination} is in the Hub's cache, which is never changed."
        raise CannotRunError(message, "Give the output a folder outside it.")
    if os.path.lexists(destination):
        if not overwrite:
            raise CannotRunError(f"{destination} exists.", "Choose another name, or add `--overwrite`.")
        if not destination.is_dir():
            raise CannotRunError(f"{destination} is not a folder.", "--overwrite replaces only folders.")
    resolved = destination.resolve()
    for name, place in (("the working folder", Path.cwd()), ("the home folder", Path.home())):
        if place.resolve().is_relative_to(resolved):
            raise CannotRunError(f"{destination} holds {name}.", "Give the output a folder of its own.")


def check_apart_from_inputs(destination: Path, source: Folder, rescale_from: Path | None) -> None:
    """Raise CannotRunError if writing the destination would change or remove something that the conversion reads."""
    resolved = destination.resolve()
    if _overlaps(resolved, source):
        raise CannotRunError(f"{destination} overlaps the source, which is never changed.", "Put it elsewhere.")
    if rescale_from and rescale_from.resolve().is_relative_to(resolved):
        message = f"{destination} holds {rescale_from}, which --rescale-from reads."
        raise CannotRunError(message, "Move that file out, or choose another name.")


def check_apart_from_adapter(destination: Path, adapter: Folder) -> None:
    """Raise CannotRunError if writing the destination would change or remove the adapter that is to be carried."""
    if _overlaps(destination.resolve(), adapter):
        message = f"{destination} overlaps the adapter {adapter.title}, which is never changed."
        raise CannotRunError(message, "Give the output another folder.")


def check_replaceable(destination: Path, source: Folder | None) -> None:
    """Raise CannotRunError unless the destination is absent, empty, or a checkpoint and nothing else."""
    if not destination.exists():
        return
    entries = sorted(os.listdir(destination))
    if not entries:
        return
    if not is_checkpoint(destination):
        message = f"{destination} is not a checkpoint, and --overwrite would delete {_some_of(entries)}."
        raise CannotRunError(message, f"Give the output a folder of its own, such as {destination / 'converted'}.")
    if foreign := foreign_files(destination, source):
        message = f"--overwrite would delete what was added to {destination} or edited there: {_some_of(foreign)}."
        raise CannotRunError(message, "Move that out of the folder, or choose another name.")


def _some_of(names: Sequence[str]) -> str:
    """The first few names, with a count of the rest. A subfolder stands for its files."""
    entries = []
    for name in names:
        first, slash, _ = name.partition("/")
        entries.append(first + slash)
    entries = list(dict.fromkeys(entries))
    shown = ", ".join(entries[:_NAMES_SHOWN])
    if len(entries) > _NAMES_SHOWN:
        return f"{shown} and {len(entries) - _NAMES_SHOWN:,} more"
    return shown


def _overlaps(destination: Path, source: Folder) -> bool:
    """Whether the resolved destination lies in the source, or holds the source or a file that it links to."""
    if source.path is None:
        return False
    # Where the user named one file, its folder is not the source's own.
    if not source.chosen and destination.is_relative_to(source.path.resolve()):
        return True
    paths = [file.path for file in source.files.values() if isinstance(file, LocalFile)]
    links = [path for path in paths if path.is_symlink()]
    subfolders = {path.parent for path in paths} - {source.path}  # any of which may be a link
    if any(destination.is_relative_to(folder.resolve()) for folder in subfolders):
        return True
    return any(path.resolve().is_relative_to(destination) for path in (source.path, *subfolders, *links))
