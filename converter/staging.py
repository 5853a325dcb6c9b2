"""Build the output beside its final name, so that it appears whole or not at all.

The work folder, `.NAME.gptqkit-partial`, holds:

    output/         the new checkpoint, until it is renamed to NAME
    previous/       what --overwrite replaces, between the two renames
    proved.jsonl    the journal: the files proved so far, for a run that resumes
"""

import fcntl
import json
import os
import shutil
import threading
from pathlib import Path

from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.sources.folder import Folder, LocalFile

# Room for the receipt and the journal, whose sizes are not planned.
_SPARE_BYTES = 1 << 20
# A file's name may have 255 bytes, and the work folder's adds to the destination's.
_LONGEST_NAME = 200
_MEGABYTE = 1e6


def check_destination(destination: Path, source: Folder | None, overwrite: bool) -> None:
    """Raise CannotRunError if writing the destination could destroy something that the user did not mean to lose."""
    if os.path.lexists(destination):
        if not overwrite:
            raise CannotRunError(f"{destination} exists.", "Choose another name, or give --overwrite.")
        if not destination.is_dir():
            raise CannotRunError(f"{destination} is not a folder.", "--overwrite replaces only folders.")
    resolved = destination.resolve()
    for name, place in (("the working folder", Path.cwd()), ("the home folder", Path.home())):
        if place.resolve().is_relative_to(resolved):
            raise CannotRunError(f"{destination} holds {name}.", "Give the output a folder of its own.")
    if source is not None and _overlaps(resolved, source):
        raise CannotRunError(f"{destination} overlaps the source, which is never changed.", "Put it elsewhere.")


def _overlaps(destination: Path, source: Folder) -> bool:
    """Whether the resolved destination lies in the source, or holds the source or a file that it links to."""
    if source.path is None:
        return False
    # Where the user named one file, its folder is not the source's own.
    if not source.chosen and destination.is_relative_to(source.path.resolve()):
        return True
    links = [file.path for file in source.files.values() if isinstance(file, LocalFile) and file.path.is_symlink()]
    return any(path.resolve().is_relative_to(destination) for path in (source.path, *links))


class Staging:
    """A hidden work folder, locked against other runs. What a killed run had proved in it is offered for reuse.

    Within its `with`: `prepare`, write into `folder`, `record_proved` shard by shard, and `publish`.
    """

    def __init__(self, destination: Path, overwrite: bool) -> None:
        self.destination = destination.resolve()
        self._overwrite = overwrite
        self._work = self.destination.with_name(f".{self.destination.name[:_LONGEST_NAME]}.gptqkit-partial")
        self.folder = self._work / "output"
        self._previous = self._work / "previous"
        self._journal = self._work / "proved.jsonl"
        self._journal_lock = threading.Lock()
        self._recipe = ""

    def __enter__(self) -> "Staging":
        self._locked_descriptor = self._lock_work_folder()
        self._restore_previous()
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        try:
            self._restore_previous()
            resumable = failure is KeyboardInterrupt and self._journal.exists()
            if not resumable:
                remove_tree(self._work)
        finally:
            os.close(self._locked_descriptor)

    def prepare(self, recipe: str, sizes: dict[str, int]) -> dict[str, str]:
        """Clear leftovers, and check that there is room for files of these sizes.

        `recipe` is a digest of all that decides the output. Returns the sha256 of each file that an earlier run
        proved under the same recipe. Those files are kept.
        """
        self._recipe = recipe
        proved = {}
        for name, digest in self._read_journal().items():
            path = self.folder / name
            if path.is_file() and path.stat().st_size == sizes.get(name):
                proved[name] = digest
        self._clear_all_but(proved)
        self._check_free_space(sum(size for name, size in sizes.items() if name not in proved))
        return proved

    def record_proved(self, digests: dict[str, str]) -> None:
        """Note in the journal that these files, given with their sha256, are on disk and proved."""
        with self._journal_lock, self._journal.open("a") as journal:
            # The line break comes first, to part this entry from one that a kill cut short.
            journal.write("\n" + json.dumps([self._recipe, digests]))

    def publish(self) -> None:
        """Give the output its final name. Its files must have been flushed."""
        for folder, _, _ in os.walk(self.folder):
            flush(Path(folder))
        if self.destination.exists():
            if not self._overwrite:
                raise CannotRunError(f"{self.destination} appeared during the run.", "Choose another name.")
            self.destination.rename(self._previous)
        self.folder.rename(self.destination)
        flush(self.destination.parent)

    def _lock_work_folder(self) -> int:
        """Make the work folder and lock it. Returns the descriptor that holds the lock."""
        self._work.mkdir(parents=True, exist_ok=True)
        try:
            descriptor = os.open(self._work, os.O_RDONLY | os.O_NOFOLLOW)
        except FileNotFoundError:
            return self._lock_work_folder()  # a run that just ended has removed it
        if _try_lock(descriptor, self._work):
            return descriptor
        os.close(descriptor)
        message = f"Another gptqkit run is writing {self.destination}."
        raise CannotRunError(message, "Wait for it, or choose another name.")

    def _restore_previous(self) -> None:
        """Put the old output back, if a run stopped between the two renames of `publish`."""
        if self._previous.exists() and not self.destination.exists():
            self._previous.rename(self.destination)

    def _read_journal(self) -> dict[str, str]:
        """The sha256 of each file that the journal gives for this run's recipe."""
        if not self._journal.exists():
            return {}
        proved: dict[str, str] = {}
        for line in self._journal.read_bytes().splitlines():
            try:
                recipe, digests = json.loads(line)
                if recipe == self._recipe:
                    proved.update(digests)
            except (ValueError, TypeError):
                continue  # cut short by a kill
        return proved

    def _clear_all_but(self, proved: dict[str, str]) -> None:
        """Leave an output folder that holds only the proved files."""
        remove_tree(self._previous)
        if not proved:
            remove_tree(self.folder)
            self._journal.unlink(missing_ok=True)
        for path in self.folder.rglob("*"):
            name = path.relative_to(self.folder).as_posix()
            if name not in proved and not path.is_dir():
                path.unlink()
        self.folder.mkdir(exist_ok=True)

    def _check_free_space(self, unwritten_bytes: int) -> None:
        needed = unwritten_bytes + _SPARE_BYTES
        free = shutil.disk_usage(self.folder).free
        if needed > free:
            raise CannotRunError(
                f"The output needs {needed / _MEGABYTE:,.0f} MB,"
                f" and {self.destination.parent} has {free / _MEGABYTE:,.0f} MB free.",
                "Free some space, or choose another disk.",
            )


def _try_lock(descriptor: int, path: Path) -> bool:
    """Lock an open folder without waiting. It counts only if `path` still names that folder afterwards."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except (BlockingIOError, FileNotFoundError):
        return False


def flush(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_tree(path: Path) -> None:
    """Remove a folder if it exists, even one that is a copy of a read-only checkpoint."""
    if not path.exists():
        return
    for folder, _, _ in os.walk(path):
        if not os.access(folder, os.W_OK):
            os.chmod(folder, 0o700)
    shutil.rmtree(path)
