"""A checkpoint's files, wherever they lie, and the listing of a local one."""

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from gptqkit.formats import limits
from gptqkit.formats.dtypes import Array
from gptqkit.formats.faults import SOURCE_CHANGED, CannotRunError, Fault, unreadable

# A workspace has thousands of files and a process few descriptors, so only some files keep theirs.
_MOST_KEPT_OPEN = 96
_spare_descriptors = threading.Semaphore(_MOST_KEPT_OPEN)

# A folder with one of these is a checkpoint's own.
_CHECKPOINT_MARKS = ("config.json", "quantize_config.json")
# Version control, download clients and editors keep their own records in these.
_TOOL_FOLDERS = frozenset(
    {
        *(".git", ".github", ".hg", ".svn", ".cache", ".huggingface", ".eval_results", "._____temp"),
        *("__pycache__", "__MACOSX", ".ipynb_checkpoints", ".idea", ".vscode"),
    }
)


class File(ABC):
    """Random access to one file, from any thread."""

    name: str  # relative to the checkpoint
    size: int

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill the whole buffer with the bytes at this offset."""

    def read_into_each(self, offset: int, arrays: Sequence[Array], size: int) -> None:
        """Fill the arrays, one after another, with the `size` bytes at this offset."""
        for array in arrays:
            self.read_into(offset, array.reshape(-1).view("uint8").data)
            offset += array.nbytes

    def read(self, offset: int = 0, size: int | None = None) -> bytearray:
        """Read `size` bytes, or as many as there are. Without a size, read to the end."""
        count = max(self.size - offset, 0)
        if size is not None:
            count = min(size, count)
        data = bytearray(count)
        self.read_into(offset, memoryview(data))
        return data


class HeldFile(File):
    """A file in memory, which takes the place of one of a checkpoint's own."""

    def __init__(self, name: str, content: bytes) -> None:
        self.name = name
        self.content = content
        self.size = len(content)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self.content[offset : offset + len(buffer)]


class Stamp(NamedTuple):
    """What changes when a file is written or replaced."""

    size: int
    modified_ns: int
    changed_ns: int
    inode: int


class LocalFile(File):
    """A file on this machine, as it was when it was listed."""

    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.name = name
        self.stamp = _stamp(path)
        self.size = self.stamp.size
        self._descriptor: int | None = None

    def changed(self) -> bool:
        """Whether it has been written, replaced or removed since it was listed."""
        try:
            return _stamp(self.path) != self.stamp
        except FileNotFoundError:
            return True

    def keep_open(self) -> None:
        """Hold a descriptor, if one is spare. It saves two system calls a read, which counts with small tensors."""
        if self._descriptor is None and _spare_descriptors.acquire(blocking=False):
            self._descriptor = os.open(self.path, os.O_RDONLY)
            weakref.finalize(self, _give_back, self._descriptor)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if self._descriptor is not None:
            self._fill(self._descriptor, offset, buffer)
            return
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            self._fill(descriptor, offset, buffer)
        finally:
            os.close(descriptor)

    def read_into_each(self, offset: int, arrays: Sequence[Array], size: int) -> None:
        # One system call nearly always fills them all.
        buffers: Sequence[Any] = arrays  # before Python 3.12, arrays are not typed as buffers
        if self._descriptor is None or os.preadv(self._descriptor, buffers, offset) < size:
            super().read_into_each(offset, arrays, size)

    def _fill(self, descriptor: int, offset: int, buffer: memoryview) -> None:
        while len(buffer):
            count = os.preadv(descriptor, [buffer], offset)
            if not count:
                message = "The file became shorter while it was being read."
                raise unreadable(SOURCE_CHANGED, message, self.name, cause="became shorter")
            offset += count
            buffer = buffer[count:]


def _stamp(path: Path) -> Stamp:
    status = path.stat()
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def _give_back(descriptor: int) -> None:
    os.close(descriptor)
    _spare_descriptors.release()


class Unlisted(Enum):
    """Why an entry of a folder is not among its files. Each value completes "It is ..."."""

    DANGLING_LINK = "a link whose target is gone"
    LINK_TO_OUTSIDE = "a link to a folder outside the checkpoint"
    LINK_LOOP = "a link to a folder that may lead round in a loop"
    HIDDEN_FOLDER = "a hidden folder"
    SPECIAL_FILE = "a pipe, a socket or a device"
    BESIDE_ONE_FILE = "a folder, and only one weights file was given as the source"


@dataclass(frozen=True)
class Folder:
    """A checkpoint's files, by name."""

    title: str  # how the user named it
    files: dict[str, File]
    path: Path | None = None  # None if the files are on the Hub
    chosen: str | None = None  # the weights file, where the user named one
    revision: str | None = None  # the commit, for a model from the Hub
    unlisted: dict[str, Unlisted] = field(default_factory=dict)  # all else that it holds, but tools' own folders
    notes: tuple[Fault, ...] = ()  # on where the files came from

    def changed_files(self) -> list[str]:
        """The local files that have changed since they were listed."""
        return [name for name, file in self.files.items() if isinstance(file, LocalFile) and file.changed()]


class _Entry(NamedTuple):
    """A file, or something else with the reason why it is not listed."""

    name: str
    unlisted: Unlisted | None = None


def open_folder(path: Path, title: str | None = None, revision: str | None = None) -> Folder:
    """List a local checkpoint, given its folder or one weights file."""
    if path.is_dir():
        root = path
        chosen = None
        entries: Iterable[_Entry] = _walk(path)
    elif path.is_file():
        root = path.parent
        chosen = path.name
        entries = _with_side_files(path)
    else:
        raise CannotRunError(f"{path} does not exist.", "Give a checkpoint folder, a weights file or a Hub id.")

    files: dict[str, File] = {}
    unlisted = {}
    for entry in entries:
        if entry.unlisted:
            unlisted[entry.name] = entry.unlisted
        else:
            files[entry.name] = LocalFile(root / entry.name, entry.name)
        if len(files) + len(unlisted) > limits.FILES:
            raise CannotRunError(f"{root} holds over {limits.FILES:,} files.", "Give the checkpoint's own folder.")
    return Folder(title or str(path), dict(sorted(files.items())), root, chosen, revision, unlisted)


def is_tool_folder(base_name: str) -> bool:
    return base_name in _TOOL_FOLDERS


def is_private_folder(base_name: str) -> bool:
    """Whether a folder of this name is never entered: it is hidden, or a tool's own."""
    return base_name.startswith(".") or is_tool_folder(base_name)


def _walk(root: Path, prefix: str = "", through_link: bool = False) -> Iterator[_Entry]:
    """Everything under `root`. Links to files are followed, and links to the checkpoint's own folders."""
    with os.scandir(root / prefix) as entries:
        for entry in entries:
            name = prefix + entry.name
            if os.path.isfile(entry):
                yield _Entry(name)
            elif is_tool_folder(entry.name):
                continue
            elif reason := _why_not_entered(root, Path(entry), through_link):
                yield _Entry(name, reason)
            else:
                yield from _walk(root, f"{name}/", through_link or entry.is_symlink())


def _why_not_entered(root: Path, path: Path, through_link: bool) -> Unlisted | None:
    """Why an entry that is no file cannot be listed as a folder, if it cannot."""
    if not os.path.exists(path):
        return Unlisted.DANGLING_LINK
    if not path.is_dir():
        return Unlisted.SPECIAL_FILE
    if is_private_folder(path.name):
        return Unlisted.HIDDEN_FOLDER
    if not path.is_symlink():
        return None

    target = path.resolve()
    if not target.is_relative_to(root.resolve()):
        return Unlisted.LINK_TO_OUTSIDE
    if any(is_private_folder(part) for part in target.relative_to(root.resolve()).parts):
        return Unlisted.HIDDEN_FOLDER
    # A loop leads either straight to a folder above, or through a second link.
    if through_link or path.parent.resolve().is_relative_to(target):
        return Unlisted.LINK_LOOP
    return None


def _with_side_files(weights: Path) -> Iterator[_Entry]:
    """A weights file, and what lies beside it if that is its checkpoint's."""
    folder = weights.parent
    if not any((folder / mark).is_file() for mark in _CHECKPOINT_MARKS):
        # A lone file may lie among unrelated ones.
        yield _Entry(weights.name)
        return
    for path in folder.iterdir():
        if os.path.isfile(path):
            yield _Entry(path.name)
        elif not is_tool_folder(path.name):
            yield _Entry(path.name, _why_not_entered(folder, path, through_link=False) or Unlisted.BESIDE_ONE_FILE)
