"""The file of --output: checked before the work starts, and written whole or not at all."""

import json
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from gptqkit.converter.replaceable import receipted_files
from gptqkit.converter.staging import work_folder
from gptqkit.formats import limits
from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.file_names import is_checkpoint_file
from gptqkit.formats.sources.hub_cache import is_in_hub_cache
from gptqkit.validators.arguments import system_errors

_ELSEWHERE = "Give the report another path."
# Paths that stand for a file which some process holds open.
_DESCRIPTOR_PATHS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/")
_STDOUT = Path("/dev/stdout")
_SNIFFED_BYTES = 1 << 20
# One of these is at the top of a JSON report and of a SARIF report.
_REPORT_KEYS = {"schema_version", "runs"}


@dataclass(frozen=True)
class CommandPaths:
    """What a command reads and writes, beside its report."""

    checkpoints: Sequence[Path]  # folders or weights files. A Hub id names nothing here, and is passed over
    files: Sequence[Path] = ()  # other inputs
    destinations: Sequence[Path] = ()


def check_report_path(report: Path, paths: CommandPaths) -> None:
    """Raise CannotRunError unless the report can be written there, and harms no input and no output."""
    with system_errors():
        with suppress(FileNotFoundError):
            report.stat()  # fails for a loop of links, a name that is too long, or a file in place of a folder
        if report.is_dir():
            raise CannotRunError(f"The report's path, {report}, is a folder.", "Give a file's name.")
        if report.is_file() or not report.exists():
            _check_apart(report, paths)
        _check_writable(report, paths.destinations)


def is_in_the_output(report: Path, paths: CommandPaths) -> bool:
    """Whether the report lies in a conversion's destination, and so can only be written once that is."""
    return any(_name_inside(report, destination) for destination in paths.destinations)


@contextmanager
def set_aside(report: Path) -> Iterator[None]:
    """Keep an earlier report out of the way of --overwrite, and put it back unless its folder was replaced."""
    if not report.is_file():
        yield
        return
    with system_errors():
        content = report.read_bytes()
        # While it is open, no new folder can get this one's identity.
        folder = os.open(report.parent, os.O_RDONLY)
        report.unlink()
    try:
        yield
    finally:
        with suppress(OSError):
            if os.path.samestat(os.fstat(folder), report.parent.stat()):
                report.write_bytes(content)
        os.close(folder)


def write_report(report: Path, content: str) -> None:
    """Write the report. A failure leaves an existing file as it was, and raises CannotRunError."""
    data = content.encode(errors="backslashreplace")
    with system_errors():
        if not _is_stream(report):
            _replace(report.resolve(), data)
        elif _is_same_file(report, _STDOUT):
            # Opened anew, a redirected file would get a second position, and what is printed next would overwrite this.
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
        else:
            with report.open("ab") as stream:
                stream.write(data)


def _replace(path: Path, data: bytes) -> None:
    """Write beside the file, and rename."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".gptqkit-report-{os.urandom(8).hex()}")
    try:
        partial.write_bytes(data)
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _is_stream(report: Path) -> bool:
    """Whether it is a pipe, a device or an open descriptor, none of which a rename may replace."""
    if not report.exists():
        return False
    return not report.is_file() or os.path.abspath(report).startswith(_DESCRIPTOR_PATHS)


def _check_writable(report: Path, destinations: Sequence[Path]) -> None:
    denied = CannotRunError(f"The report cannot be written to {report}.", "Check the permissions, or choose a path.")
    if _is_stream(report) and _is_same_file(report, _STDOUT):
        return
    if report.exists() and not os.access(report, os.W_OK):
        raise denied
    if _is_stream(report):
        return
    folder = report.resolve().parent
    # A conversion makes its destination, and the folders above it.
    made = [destination.resolve() for destination in destinations]
    if any(place.is_relative_to(folder) or folder.is_relative_to(place) for place in made):
        while not folder.exists():
            folder = folder.parent
    if not folder.is_dir():
        raise CannotRunError(f"The report's folder, {folder}, does not exist.", "Make it, or choose another path.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise denied


def _check_apart(report: Path, paths: CommandPaths) -> None:
    """Raise if the report would land on something that the command reads or writes."""
    for file in (*paths.files, *paths.checkpoints):
        if _is_same_file(report, file):
            raise CannotRunError(f"The report would overwrite {file}, which this command reads.", _ELSEWHERE)
    for destination in paths.destinations:
        if _touches(report, destination) and not _is_free_in(report, destination, paths.checkpoints):
            raise CannotRunError(
                f"The report, {report}, overlaps the output {destination}.",
                "Put it beside that, or give it a name that no file of the output has.",
            )
    for checkpoint in paths.checkpoints:
        if name := _name_as_part_of(report, checkpoint):
            raise CannotRunError(f"The report would be {name} of the checkpoint {checkpoint}.", _ELSEWHERE)
    if is_in_hub_cache(report):
        raise CannotRunError(f"{report} is in the Hub's cache, which is never changed.", _ELSEWHERE)


def _touches(report: Path, destination: Path) -> bool:
    """Whether the report is the destination, lies in it or in its work folder, or stands where a parent must be."""
    if destination.resolve().is_relative_to(report.resolve()):
        return True
    return any(_names_in(report, folder) for folder in (destination, work_folder(destination)))


def _name_inside(report: Path, destination: Path) -> str | None:
    """The report's name in the destination, if its own entry lies there."""
    place = report.parent.resolve() / report.name
    root = destination.resolve()
    return place.relative_to(root).as_posix() if root in place.parents else None


def _is_free_in(report: Path, destination: Path, sources: Sequence[Path]) -> bool:
    """Whether the report lies in the destination, under a name that neither this output nor an earlier one has."""
    name = _name_inside(report, destination)
    if name is None or report.is_symlink() or set(_names_in(report, destination)) != {name}:
        return False
    if name in receipted_files(destination) or _holds_data(report):
        return False
    source_folders = [source if source.is_dir() else source.parent for source in sources if source.exists()]
    if any(os.path.lexists(folder / name) for folder in source_folders):
        return False
    # Nor can one of its folders stand where the output has a file.
    for step in (Path(name), *Path(name).parents):
        if is_checkpoint_file(step.as_posix()) or any((folder / step).is_file() for folder in source_folders):
            return False
    return True


def _name_as_part_of(report: Path, checkpoint: Path) -> str | None:
    """The report's name in the checkpoint, if it is or would be taken for a part of that.

    Any other name in its folder is free: CI often writes a report there, and does so again on the next run.
    """
    if checkpoint.is_dir():
        folder = checkpoint
        names = _names_in(report, folder)
    elif checkpoint.is_file():
        folder = checkpoint.parent
        names = [entry.name for entry in folder.iterdir() if _is_same_file(report, entry)]
        if report.resolve().parent == folder.resolve():
            names.append(report.resolve().name)
    else:
        return None
    for name in names:
        if is_checkpoint_file(name) or name in receipted_files(folder) or _holds_data(report):
            return name
    return None


def _names_in(report: Path, folder: Path) -> list[str]:
    """Each name under which the folder has the report or would have it, directly or through a link of either kind."""
    names = _names_below(report, folder, prefix="")
    for entry in islice(_entries(folder), limits.FILES):
        name = entry.relative_to(folder).as_posix()
        if entry.is_dir():
            names += _names_below(report, entry, prefix=f"{name}/")
        elif _is_same_file(report, entry):
            names.append(name)
    return names


def _names_below(report: Path, folder: Path, prefix: str) -> list[str]:
    """The report's path from the folder, both as it is spelled and as it resolves, where those lie in the folder."""
    root = folder.resolve()
    places = (report.parent.resolve() / report.name, report.resolve())
    return [prefix + place.relative_to(root).as_posix() for place in places if place.is_relative_to(root)]


def _entries(folder: Path) -> Iterator[Path]:
    """Every file and every link to a folder, outside hidden folders."""
    for parent, subfolders, files in os.walk(folder):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        yield from (Path(parent, name) for name in files)
        yield from (Path(parent, name) for name in subfolders if Path(parent, name).is_symlink())


def _is_same_file(first: Path, second: Path) -> bool:
    """Whether two paths lead to one file, or would once it is made."""
    try:
        return first.samefile(second)
    except OSError:
        return os.path.realpath(first) == os.path.realpath(second)


def _holds_data(path: Path) -> bool:
    """Whether the file exists and is plainly no earlier report: it is binary, or some other program's JSON."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_SNIFFED_BYTES)
    if b"\0" in start:
        return True
    try:
        content = json.loads(start)
    except (ValueError, RecursionError):
        return False
    return not (isinstance(content, dict) and content.keys() & _REPORT_KEYS)
