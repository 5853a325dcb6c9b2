"""A checkpoint's files, wherever they lie."""

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gptqkit.formats import limits
from gptqkit.formats.faults import SOURCE_CHANGED, CannotRunError, unreadable

# A workspace has thousands of files and a process few descriptors, so only some files keep theirs.
_spare_descriptors = threading.Semaphore(96)


class File(ABC):
    """Random access to one file. `name` is relative to the checkpoint."""

    name: str
    size: int

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None: ...

    def read(self, offset: int = 0, size: int | None = None) -> bytearray:
        available = max(self.size - offset, 0)
        data = bytearray(available if size is None else min(size, available))
        self.read_into(offset, memoryview(data))
        return data


class LocalFile(File):
    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.name = name
        self.stamp = _stamp(path)
        self.size = self.stamp[0]
        self._descriptor: int | None = None

    def changed(self) -> bool:
        try:
            return _stamp(self.path) != self.stamp
        except FileNotFoundError:
            return True

    def keep_open(self) -> None:
        """Saves two system calls a read, which counts in a shard of many small tensors."""
        if self._descriptor is None and _spare_descriptors.acquire(blocking=False):
            self._descriptor = os.open(self.path, os.O_RDONLY)
            weakref.finalize(self, _give_back, self._descriptor)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        descriptor = os.open(self.path, os.O_RDONLY) if self._descriptor is None else self._descriptor
        try:
            while len(buffer):
                count = os.preadv(descriptor, [buffer], offset)
                if not count:
                    raise unreadable(SOURCE_CHANGED, "The file became shorter while it was being read.", self.name)
                offset, buffer = offset + count, buffer[count:]
        finally:
            if descriptor != self._descriptor:
                os.close(descriptor)


def _stamp(path: Path) -> tuple[int, int, int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def _give_back(descriptor: int) -> None:
    os.close(descriptor)
    _spare_descriptors.release()


@dataclass(frozen=True)
class Folder:
    """`title` is how the user named it. `chosen` is the weights file, where the user named one."""

    title: str
    files: dict[str, File]
    path: Path | None = None
    chosen: str | None = None
    revision: str | None = None

    def changed_files(self) -> list[str]:
        return [name for name, file in self.files.items() if isinstance(file, LocalFile) and file.changed()]


def open_folder(path: Path, title: str | None = None, revision: str | None = None) -> Folder:
    """List a checkpoint, given its folder or one weights file."""
    if path.is_dir():
        root, chosen, names = path, None, _walk(path, "")
    elif path.is_file():
        root, chosen = path.parent, path.name
        # A lone file may lie among unrelated ones, which must not be taken for its side files.
        has_company = (root / "config.json").is_file() or (root / "quantize_config.json").is_file()
        names = (entry.name for entry in root.iterdir() if entry.is_file() and (has_company or entry.name == chosen))
    else:
        raise CannotRunError(f"{path} does not exist.", "Give a checkpoint folder, a weights file or a Hub id.")
    files: dict[str, File] = {}
    for name in names:
        files[name] = LocalFile(root / name, name)
        if len(files) > limits.FILES:
            raise CannotRunError(f"{root} holds over {limits.FILES:,} files.", "Give the checkpoint's own folder.")
    return Folder(title or str(path), dict(sorted(files.items())), root, chosen, revision)


def _walk(root: Path, prefix: str) -> Iterator[str]:
    with os.scandir(root / prefix) as entries:
        for entry in entries:
            if entry.is_file():
                yield prefix + entry.name
            elif entry.is_dir(follow_symlinks=False) and not entry.name.startswith((".", "__pycache__")):
                yield from _walk(root, f"{prefix}{entry.name}/")
