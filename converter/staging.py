"""Build the output beside its final name, so that it appears whole or not at all."""

import fcntl
import json
import os
import shutil
import threading
from pathlib import Path
from types import TracebackType

from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.sources.folder import Folder, LocalFile

_SPARE_BYTES = 1 << 20


def check_destination(destination: Path, source: Folder | None, overwrite: bool) -> None:
    if os.path.lexists(destination) and not overwrite:
        raise CannotRunError(f"{destination} exists.", "Choose another name, or give --overwrite.")
    if os.path.lexists(destination) and not destination.is_dir():
        raise CannotRunError(f"{destination} is not a folder.", "--overwrite replaces only folders.")
    target = destination.resolve()
    for name, place in (("the working folder", Path.cwd()), ("the home folder", Path.home())):
        if place.resolve().is_relative_to(target):
            raise CannotRunError(f"{destination} holds {name}.", "Give the output a folder of its own.")
    if source and source.path:
        links = [file.path for file in source.files.values() if isinstance(file, LocalFile) and file.path.is_symlink()]
        inside = target.is_relative_to(source.path.resolve()) and not source.chosen
        if inside or any(path.resolve().is_relative_to(target) for path in (source.path, *links)):
            raise CannotRunError(f"{destination} overlaps the source, which is never changed.", "Put it elsewhere.")


class Staging:
    """A hidden work folder, locked against other runs. What a killed run had proved in it is offered for reuse."""

    def __init__(self, destination: Path, overwrite: bool) -> None:
        self.destination, self._overwrite = destination.resolve(), overwrite
        self._work = self.destination.with_name(f".{self.destination.name[:200]}.gptqkit-partial")
        self.folder = self._work / "output"
        self._previous, self._journal = self._work / "previous", self._work / "proved.jsonl"
        self._writing = threading.Lock()
        self._recipe = ""

    def __enter__(self) -> "Staging":
        self._lock = self._acquire()
        if self._previous.exists() and not self.destination.exists():
            self._previous.rename(self.destination)  # a run was killed between its two renames
        return self

    def _acquire(self) -> int:
        self._work.mkdir(parents=True, exist_ok=True)
        try:
            descriptor = os.open(self._work, os.O_RDONLY | os.O_NOFOLLOW)
        except FileNotFoundError:
            return self._acquire()
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(descriptor), self._work.stat()):
                return descriptor
        except (BlockingIOError, FileNotFoundError):
            pass
        os.close(descriptor)
        raise CannotRunError(
            f"Another gptqkit run is writing {self.destination}.", "Wait for it, or choose another name."
        )

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: TracebackType | None) -> None:
        try:
            if self._previous.exists() and not self.destination.exists():
                self._previous.rename(self.destination)
            if not (kind is KeyboardInterrupt and self._journal.exists()):
                remove_tree(self._work)
        finally:
            os.close(self._lock)

    def prepare(self, recipe: str, sizes: dict[str, int]) -> dict[str, str]:
        """Clear leftovers and check the free space. Returns the sha256 of each file that the same recipe proved."""
        self._recipe = recipe
        proved = {
            name: digest
            for name, digest in self._read_journal().items()
            if (self.folder / name).is_file() and (self.folder / name).stat().st_size == sizes.get(name)
        }
        remove_tree(self._previous)
        if not proved:
            remove_tree(self.folder)
            self._journal.unlink(missing_ok=True)
        for path in self.folder.rglob("*"):
            if not path.is_dir() and path.relative_to(self.folder).as_posix() not in proved:
                path.unlink()
        self.folder.mkdir(exist_ok=True)
        needed = sum(size for name, size in sizes.items() if name not in proved) + _SPARE_BYTES
        free = shutil.disk_usage(self.folder).free
        if needed > free:
            message = (
                f"The output needs {needed / 1e6:,.0f} MB, and {self.destination.parent} has {free / 1e6:,.0f} MB free."
            )
            raise CannotRunError(message, "Free some space, or choose another disk.")
        return proved

    def _read_journal(self) -> dict[str, str]:
        proved: dict[str, str] = {}
        for line in self._journal.read_bytes().splitlines() if self._journal.exists() else ():
            try:
                recipe, files = json.loads(line)
                proved.update(files if recipe == self._recipe else {})
            except (ValueError, TypeError):
                continue  # cut short by the kill
        return proved

    def record_proved(self, digests: dict[str, str]) -> None:
        with self._writing, self._journal.open("a") as journal:
            journal.write("\n" + json.dumps([self._recipe, digests]))

    def publish(self) -> None:
        for folder, _, _ in os.walk(self.folder):
            flush(Path(folder))
        if self.destination.exists():
            if not self._overwrite:
                raise CannotRunError(f"{self.destination} appeared during the run.", "Choose another name.")
            self.destination.rename(self._previous)
        self.folder.rename(self.destination)
        flush(self.destination.parent)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_tree(path: Path) -> None:
    if path.exists():
        for folder, _, _ in os.walk(path):
            if not os.access(folder, os.W_OK):  # a copy of a read-only checkpoint
                os.chmod(folder, 0o700)
        shutil.rmtree(path)
