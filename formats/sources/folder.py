"""A checkpoint's files, wherever they lie, and the listing of a local one."""

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gptqkit.formats import limits
from gptqkit.formats.faults import SOURCE_CHANGED, CannotRunError, unreadable

# A workspace has thousands of files and a process few descriptors, so only some files keep theirs.
_MOST_KEPT_OPEN = 96
_spare_descriptors = threading.Semaphore(_MOST_KEPT_OPEN)

# A folder with one of these is a checkpoint's own.
_CHECKPOINT_MARKS = ("config.json", "quantize_config.json")
_SKIPPED_FOLDERS = (".", "__pycache__")


class File(ABC):
    """Random access to one file, from any thread."""

    name: str  # relative to the checkpoint
    size: int

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill the whole buffer with the bytes at this offset."""

    def read(self, offset: int = 0, size: int | None = None) -> bytearray:
        """Read `size` bytes, or as many as there are. Without a size, read to the end."""
        count = max(self.size - offset, 0)
        if size is not None:
            count = min(size, count)
        data = bytearray(count)
        self.read_into(offset, memoryview(data))
        return data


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


@dataclass(frozen=True)
class Folder:
    """A checkpoint's files, by name."""

    title: str  # how the user named it
    files: dict[str, File]
    path: Path | None = None  # None if the files are on the Hub
    chosen: str | None = None  # the weights file, where the user named one
    revision: str | None = None  # the commit, for a model from the Hub

    def changed_files(self) -> list[str]:
        """The local files that have changed since they were listed."""
        return [name for name, file in self.files.items() if isinstance(file, LocalFile) and file.changed()]


def open_folder(path: Path, title: str | None = None, revision: str | None = None) -> Folder:
    """List a local checkpoint, given its folder or one weights file."""
    title = title or str(path)
    if path.is_dir():
        return Folder(title, _open_files(path, _walk(path)), path, revision=revision)
    if path.is_file():
        files = _open_files(path.parent, _with_side_files(path))
        return Folder(title, files, path.parent, chosen=path.name, revision=revision)
    raise CannotRunError(f"{path} does not exist.", "Give a checkpoint folder, a weights file or a Hub id.")


def _open_files(root: Path, names: Iterable[str]) -> dict[str, File]:
    """The named files under `root`, sorted by name."""
    files: dict[str, File] = {}
    for name in names:
        files[name] = LocalFile(root / name, name)
        if len(files) > limits.FILES:
            raise CannotRunError(f"{root} holds over {limits.FILES:,} files.", "Give the checkpoint's own folder.")
    return dict(sorted(files.items()))


def _walk(root: Path, prefix: str = "") -> Iterator[str]:
    """The name of every file under `root`. Links to files are followed, but not links to folders."""
    with os.scandir(root / prefix) as entries:
        for entry in entries:
            if entry.is_file():
                yield prefix + entry.name
            elif entry.is_dir(follow_symlinks=False) and not entry.name.startswith(_SKIPPED_FOLDERS):
                yield from _walk(root, f"{prefix}{entry.name}/")


def _with_side_files(weights: Path) -> Iterable[str]:
    """The name of a weights file, and of those beside it if they are its checkpoint's."""
    folder = weights.parent
    if any((folder / mark).is_file() for mark in _CHECKPOINT_MARKS):
        return (entry.name for entry in folder.iterdir() if entry.is_file())
    # A lone file may lie among unrelated ones.
    return [weights.name]
