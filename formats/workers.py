"""Run independent tasks on a few threads, and hand their results back in order."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from gptqkit.formats import scheduler
from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.scheduler import Step

Item = TypeVar("Item")
Result = TypeVar("Result", covariant=True)

_BATCH_BYTES = 8 << 20
_BATCH_ITEMS = 256
# Below this size, an item's time goes to the interpreter and not to the compiled loops.
_PYTHON_BOUND_BYTES = 256 << 10
# More would wait for the disk, or for the hash of a shard.
_MOST_THREADS_BY_DEFAULT = 8


@dataclass(slots=True)  # a frozen one takes twice as long to make
class Task(Generic[Result]):
    """A piece of work, with the bytes that it reads."""

    run: Callable[[], Result]
    size: int
    held: int = 0  # as in a Step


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
        """Run the tasks and return their results. After an exception no other task starts."""
        steps = []
        for batch in batches(tasks, lambda task: task.size):
            held = max(task.held for task in batch.items)
            steps.append(Step(partial(_run_all, batch.items), batch.size, (), batch.python_bound, held))
        self.run_steps(steps, title)
        return [result for step in steps for result in step.result]

    def run_steps(self, steps: Sequence[Step[Any]], title: str) -> None:
        """Run steps that may wait for each other."""
        with self.bar(title, sum(step.size for step in steps)) as advance:
            scheduler.run_steps(steps, self.threads, advance)

    @contextmanager
    def bar(self, title: str, total: int, unit: str = "B") -> Iterator[Callable[[int], object]]:
        """Show a progress bar if one is wanted and there is a terminal. Yields the function that advances it."""
        if not (self.progress and title and sys.stderr.isatty()):
            yield lambda size: None
            return
        from tqdm import tqdm

        with tqdm(total=total, desc=title, unit=unit, unit_scale=unit == "B", leave=False, delay=0.3) as bar:
            yield bar.update


def _run_all(tasks: Iterable[Task[Item]]) -> list[Item]:
    return [task.run() for task in tasks]


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # it heeds a container's CPU set, but macOS lacks it
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
