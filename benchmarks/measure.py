"""Time whole processes."""

import compileall
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

GPTQKIT = [sys.executable, "-m", "gptqkit"]
ROOT = Path(__file__).resolve().parents[1]
# The script that runs a command among real engines. It comes with the conformance data.
LAB = Path(os.environ.get("GPTQKIT_SHARED", ROOT.parent / "shared")) / "tools" / "lab"
# Shell commands, for the folder in $0 and its copy in $1.
_COPY = 'cp -r "$0" "$1" && sync'
_HASH = 'find "$0" -type f -exec openssl dgst -sha256 {} +'


@dataclass(frozen=True)
class Run:
    """What one process cost: its wall time, the CPU time of all its threads, and its peak memory."""

    seconds: float
    cpu_seconds: float
    megabytes: float


def run(command: Sequence[object], folder: Path | None = None) -> Run:
    """Run a command in `folder` and measure it. A failure ends the benchmark, since its time would mean nothing."""
    started = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{command} exited with {process.returncode}")
    return Run(seconds, cpu_seconds=usage.ru_utime + usage.ru_stime, megabytes=usage.ru_maxrss / 1000)


def output_of(command: Sequence[object], folder: Path | None = None) -> str:
    """What a command prints."""
    done = subprocess.run(list(map(str, command)), cwd=folder, check=True, stdout=subprocess.PIPE, text=True)
    return done.stdout.strip()


def best_seconds(runs: Iterable[Run]) -> float:
    """The wall time of the run that other work on the machine disturbed least."""
    return min(each.seconds for each in runs)


def best_cpu_seconds(runs: Iterable[Run]) -> float:
    return min(each.cpu_seconds for each in runs)


def median_seconds(runs: Iterable[Run]) -> float:
    return statistics.median(each.seconds for each in runs)


def peak_megabytes(runs: Iterable[Run]) -> float:
    return max(each.megabytes for each in runs)


def compile_bytecode(package: Path) -> None:
    """Do as pip does on installing, since Python may be set to write no bytecode as it runs."""
    for folder in ("converter", "formats", "validators"):
        compileall.compile_dir(package / folder, quiet=1)
    compileall.compile_dir(package, maxlevels=0, quiet=1)


def clear(path: Path) -> None:
    """Remove a folder, and flush the disk so that the next run does not pay for this one."""
    shutil.rmtree(path, ignore_errors=True)
    os.sync()


def durable_copy(source: Path, target: Path) -> Run:
    """Time a copy that has reached the disk, as a conversion's output has."""
    return _time_copy(_COPY, source, target)


def floor(source: Path, target: Path) -> Run:
    """Time the least that a conversion must do: a durable copy, with the receipt's sha256 computed beside it."""
    return _time_copy(f"{_HASH} & hashing=$!; {_COPY} && wait $hashing", source, target)


def _time_copy(script: str, source: Path, target: Path) -> Run:
    clear(target)
    result = run(["sh", "-c", script, source, target])
    clear(target)
    return result


def size_of(path: Path) -> int:
    """The bytes in a folder's files."""
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
