"""Run tasks on a few threads, in order, each after those it depends on."""

import heapq
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from gptqkit.formats.workers import Workers

T = TypeVar("T")

_BATCH_BYTES, _BATCH_ITEMS = 1 << 23, 256
_FIDDLY_BYTES = 1 << 18
_DEFAULT_JOBS_LIMIT = 8  # each holds a few modules in memory


@dataclass(eq=False, slots=True)
class Task:
    run: Callable[[], object]
    size: int = 0  # bytes, for the progress bar
    after: Sequence["Task"] = ()
    mostly_python: bool = False  # two such tasks at once only fight for the interpreter
    dependents: list[int] = field(default_factory=list)


def batches(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[tuple[list[T], int]]:
    """Runs of small items, each with its size. Scheduling an expert on its own costs more than converting it."""
    batch: list[T] = []
    total = 0
    for item in items:
        batch.append(item)
        total += size_of(item)
        if total >= _BATCH_BYTES or len(batch) == _BATCH_ITEMS:
            yield batch, total
            batch, total = [], 0
    if batch:
        yield batch, total


def batched(tasks: Iterable[Task]) -> list[Task]:
    """For tasks that nothing else waits for."""

    def run_all(batch: list[Task]) -> None:
        for task in batch:
            task.run()

    return [
        Task(
            partial(run_all, batch),
            size,
            list(dict.fromkeys(earlier for task in batch for earlier in task.after)),
            is_fiddly(batch, size),
        )
        for batch, size in batches(tasks, lambda task: task.size)
    ]


def is_fiddly(batch: Sequence[object], size: int) -> bool:
    return size < len(batch) * _FIDDLY_BYTES


def run_graph(tasks: Sequence[Task], workers: Workers, title: str) -> None:
    """The first exception stops the rest, and is raised once no task is running."""
    with workers.bar(title, sum(task.size for task in tasks)) as advance:
        _Schedule(tasks, advance).run(min(workers.threads, len(tasks)))


class _Schedule:
    def __init__(self, tasks: Sequence[Task], advance: Callable[[int], object]) -> None:
        self._tasks, self._advance = tasks, advance
        self._waiting = [len(task.after) for task in tasks]
        for position, task in enumerate(tasks):
            for earlier in task.after:
                earlier.dependents.append(position)
        ready = [position for position, count in enumerate(self._waiting) if not count]
        self._ready = [
            [position for position in ready if tasks[position].mostly_python == kind] for kind in (False, True)
        ]
        self._python_busy = False
        self._left = len(tasks)
        self._failure: BaseException | None = None
        self._change = threading.Condition()

    def run(self, threads: int) -> None:
        helpers = [threading.Thread(target=self._work) for _ in range(threads - 1)]
        try:
            for helper in helpers:
                helper.start()
            self._work()
        finally:
            self._stop(None)
            for helper in helpers:
                if helper.ident:
                    helper.join()
        if self._failure:
            raise self._failure

    def _stop(self, failure: BaseException | None) -> None:
        with self._change:
            self._failure = self._failure or failure
            self._left = 0
            self._change.notify_all()

    def _work(self) -> None:
        try:
            while task := self._take():
                task.run()
                self._finish(task)
        except BaseException as failure:
            self._stop(failure)

    def _take(self) -> Task | None:
        with self._change:
            while self._left > 0:
                queues = [queue for queue in (self._ready[:1] if self._python_busy else self._ready) if queue]
                if queues:
                    task = self._tasks[heapq.heappop(min(queues, key=lambda queue: queue[0]))]
                    self._python_busy |= task.mostly_python
                    return task
                self._change.wait()
            return None

    def _finish(self, task: Task) -> None:
        with self._change:
            self._left -= 1
            self._python_busy &= not task.mostly_python
            self._advance(task.size)
            for position in task.dependents:
                self._waiting[position] -= 1
                if not self._waiting[position]:
                    heapq.heappush(self._ready[self._tasks[position].mostly_python], position)
            self._change.notify_all()
