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
import stat
import threading
from contextlib import suppress
from pathlib import Path

from gptqkit.converter.destination import check_replaceable
from gptqkit.converter.replaceable import files_under
from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.file_names import is_checkpoint_file
from gptqkit.formats.sources.folder import Folder

_OUTPUT = "output"
_PREVIOUS = "previous"
_JOURNAL = "proved.jsonl"
# Room for the receipt and the journal, whose sizes are not planned.
_SPARE_BYTES = 1 << 20
# A file's name may have 255 bytes, and the work folder's adds to the destination's.
_LONGEST_NAME = 200
_MEGABYTE = 1e6


def work_folder(destination: Path) -> Path:
    """Where the output is built."""
    resolved = destination.resolve()
    return resolved.parent / f".{resolved.name[:_LONGEST_NAME]}.gptqkit-partial"


def check_work_folder(destination: Path) -> None:
    """Raise CannotRunError if something that no conversion left has the work folder's name, since a run clears it."""
    work = work_folder(destination)
    try:
        is_ours = _is_left_by_a_run(work)
    except FileNotFoundError:
        return
    if not is_ours:
        message = f"{work} is needed as a work folder, and holds what gptqkit did not put there."
        raise CannotRunError(message, "Move it away, or choose another name for the output.")


def _is_left_by_a_run(work: Path) -> bool:
    """Raises FileNotFoundError if there is nothing of that name."""
    if not stat.S_ISDIR(work.lstat().st_mode):
        return False
    entries = set(work.iterdir())
    folders = entries - {work / _JOURNAL}
    if any(entry.is_symlink() for entry in entries):
        return False
    if not all(folder.name in (_OUTPUT, _PREVIOUS) and folder.is_dir() for folder in folders):
        return False
    if work / _JOURNAL in entries:
        return True
    # Earlier releases began the journal only with the first proved shard.
    return all(is_checkpoint_file(name) for folder in folders for name in files_under(folder))


class Staging:
    """A hidden work folder, locked against other runs. What a killed run had proved in it is offered for reuse.

    Within its `with`: `prepare`, write into `folder`, `record_proved` shard by shard, and `publish`.
    """

    def __init__(self, destination: Path, overwrite: bool) -> None:
        self.destination = destination.resolve()
        self._overwrite = overwrite
        self._work = work_folder(destination)
        self.folder = self._work / _OUTPUT
        self._previous = self._work / _PREVIOUS
        self._journal = self._work / _JOURNAL
        self._journal_lock = threading.Lock()
        self._recipe = ""
        self._published = False

    def __enter__(self) -> "Staging":
        check_work_folder(self.destination)
        self._locked_descriptor = self._lock_work_folder()
        self._restore_previous()
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        try:
            self._restore_previous()
            resumable = failure is KeyboardInterrupt and self._journal.exists() and self._journal.stat().st_size > 0
            if not resumable:
                remove_tree(self._work)
        except OSError:
            # Once the output is in place the run has succeeded. The next one clears what is left.
            if not self._published:
                raise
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

    def publish(self, source: Folder | None = None) -> None:
        """Give the output its final name. Its files must have been flushed.

        What it replaces is checked again, since the user may have put files there during the run.
        """
        for folder, _, _ in os.walk(self.folder):
            flush(Path(folder))
        if self.destination.exists():
            if not self._overwrite:
                raise CannotRunError(f"{self.destination} appeared during the run.", "Choose another name.")
            check_replaceable(self.destination, source)
            self.destination.rename(self._previous)
        self.folder.rename(self.destination)
        self._published = True
        with suppress(OSError):  # a folder may be writable and not readable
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
        self._journal.touch()  # which marks the work folder as ours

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
