"""Turn SRC, a local path or a Hub id, into a folder."""

import os
import re
from pathlib import Path
from typing import TypeAlias

from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.sources.folder import Folder, open_folder
from gptqkit.formats.sources.hub_download import open_repository
from gptqkit.formats.sources.suffixes import WEIGHT_SUFFIXES

Source: TypeAlias = str | os.PathLike[str]

_REPO_ID = re.compile(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*", re.ASCII)


def resolve(source: Source, revision: str | None = None, headers_only: bool = False) -> Folder:
    """Open a source. With `headers_only`, a Hub model's weights stay on the Hub and are read by range."""
    title = os.fspath(source)
    if not title:
        raise CannotRunError("The source is an empty name.", "Give a checkpoint folder, a weights file or a Hub id.")
    if isinstance(source, str) and _is_hub_id(source):
        return open_repository(source, revision, headers_only)
    return open_folder(Path(source), title)


def is_remote(folder: Folder) -> bool:
    """Whether the folder's weights are still on the Hub."""
    return folder.path is None


def _is_hub_id(source: str) -> bool:
    """A local path wins over a repository of the same name, and a mistyped weights file is still a path."""
    if os.path.lexists(source) or source.endswith(WEIGHT_SUFFIXES):
        return False
    return _REPO_ID.fullmatch(source) is not None
