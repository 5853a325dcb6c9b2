"""Make the commands that a fix suggests ready to paste, by giving them the checkpoint's real paths."""

import itertools
import os
import re
import shlex
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path

from gptqkit.formats.faults import Fault
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.sources.hub_cache import is_in_hub_cache

_COMMAND = re.compile(r"`gptqkit [^`]*`")
_PLACEHOLDER = re.compile(r"(?<= )(SRC|DST)(?=[ `])")


def quoted(path: str) -> str:
    """The path as one shell word that no program takes for a flag."""
    return shlex.quote(f"./{path}" if path.startswith("-") else path)


def with_real_paths(faults: Iterable[Fault], folder: Folder, destination: Path | None = None) -> list[Fault]:
    """The faults of this checkpoint, each with a fix that can be pasted."""
    fill = cache(lambda fix: fill_in(fix, folder, destination))
    return [replace(fault, fix=fill(fault.fix or fault.rule.fix)) for fault in faults]


def fill_in(text: str, folder: Folder, destination: Path | None = None) -> str:
    """In each backticked command, put the checkpoint for SRC, and for DST `destination` if that is free."""

    def word_for(placeholder: re.Match[str]) -> str:
        if placeholder[0] == "SRC":
            return _source_words(folder)
        if destination and not os.path.lexists(destination):
            return quoted(str(destination))
        return quoted(str(_free_destination(folder)))

    return _COMMAND.sub(lambda command: _PLACEHOLDER.sub(word_for, command[0]), text)


def _source_words(folder: Folder) -> str:
    """What names this very checkpoint. A Hub id alone might mean another commit."""
    if folder.revision:
        return f"{quoted(folder.title)} --revision {folder.revision}"
    return quoted(folder.title)


def _free_destination(folder: Folder) -> Path:
    """A path that nothing has yet: beside the checkpoint if that is a place to write, and otherwise right here."""
    source = Path(folder.title)
    if folder.chosen:
        source = source.parent
    if source.name in ("", ".."):
        source = source.resolve()
    is_ours_to_write = not folder.revision and os.access(source.parent, os.W_OK) and not is_in_hub_cache(source)
    parent = source.parent if is_ours_to_write else Path()
    numbered = (f"{source.name}-fixed-{number}" for number in itertools.count(2))
    names = itertools.chain([f"{source.name}-fixed"], numbered)
    return next(parent / name for name in names if not os.path.lexists(parent / name))
