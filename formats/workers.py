"""Run independent tasks on a few threads, and hand their results back in order."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Generic, TypeVar

from gptqkit.formats.faults import CannotRunError

Item = TypeVar("Item")
Result = TypeVar("Result", covariant=True)

_BATCH_BYTES = 8 << 20
_BATCH_ITEMS = 256
# Below this size, an item's time goes to the interpreter and not to the compiled loops.
_PYTHON_BOUND_BYTES = 256 << 10
# Each thread holds a few modules in memory.
_MOST_THREADS_BY_DEFAULT = 8


@dataclass(frozen=True, slots=True)
class Task(Generic[Result]):
    """A piece of work, with the bytes that it reads."""

    run: Callable[[], Result]
    size: int


@dataclass(frozen=True, slots=True)
class Batch(Generic[Item]):
    """Neighbouring items that one thread takes together, with their total size in bytes."""

    items: list[Item]
    size: int

    @property
    def python_bound(self) -> bool:
        """Whether two such batches at once would only fight for the interpreter's lock."""
        return self.size < len(self.items) * _PYTHON_BOUND_BYTES


def batches(items: Iterable[Item], size_of: Callable[[Item], int]) -> Iterator[Batch[Item]]:
    """Join small items into batches. Scheduling an expert on its own costs more than converting it."""
    pending: list[Item] = []
    size = 0
    for item in items:
        pending.append(item)
        size += size_of(item)
        if size >= _BATCH_BYTES or len(pending) == _BATCH_ITEMS:
            yield Batch(pending, size)
            pending = []
            size = 0
    if pending:
        yield Batch(pending, size)


@dataclass(frozen=True)
class Workers:
    """The threads that a command may use, and whether it shows their progress."""

    jobs: int | None = None
    progress: bool = False

    def __post_init__(self) -> None:
        if self.jobs is not None and self.jobs < 1:
            raise CannotRunError(f"--jobs is {self.jobs}.", "Give 1 or more.")

    @property
    def threads(self) -> int:
        return self.jobs or min(_usable_cores(), _MOST_THREADS_BY_DEFAULT)

    def run(self, tasks: Iterable[Task[Item]], title: str) -> list[Item]:
        """Run the tasks and return their results. An exception cancels those that have not started."""
        work = list(batches(tasks, lambda task: task.size))
        interpreter = threading.Lock()

        def run_batch(batch: Batch[Task[Item]]) -> list[Item]:
            with interpreter if batch.python_bound else nullcontext():
                return [task.run() for task in batch.items]

        results: list[Item] = []
        pool = ThreadPoolExecutor(self.threads)
        try:
            with self.bar(title, sum(batch.size for batch in work)) as advance:
                for batch, finished in zip(work, pool.map(run_batch, work), strict=True):
                    results += finished
                    advance(batch.size)
        finally:
            pool.shutdown(cancel_futures=True)
        return results

    @contextmanager
    def bar(self, title: str, total: int, unit: str = "B") -> Iterator[Callable[[int], object]]:
        """Show a progress bar if one is wanted and there is a terminal. Yields the function that advances it."""
        if not (self.progress and title and sys.stderr.isatty()):
            yield lambda size: None
            return
        from tqdm import tqdm

        with tqdm(total=total, desc=title, unit=unit, unit_scale=unit == "B", leave=False, delay=0.3) as bar:
            yield bar.update


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # it heeds a container's CPU set, but macOS lacks it
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
