"""Make the commands that a fix suggests ready to paste, by giving them the checkpoint's real paths."""

import os
import re
import shlex
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path

from gptqkit.formats.faults import Fault
from gptqkit.formats.sources.destinations import free_destination
from gptqkit.formats.sources.folder import Folder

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
    source = Path(folder.title)
    return free_destination(source.parent if folder.chosen else source, is_local=not folder.revision)
