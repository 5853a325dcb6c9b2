"""Run steps on a few threads: in the order given, each as soon as those that it waits for are done."""

import heapq
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")

# The steps that run together hold no more than this, however many threads there are. A larger step is the only one.
MOST_HELD_BYTES = 400 << 20


@dataclass(eq=False)
class Step(Generic[Result]):
    """A piece of work. Like a future, it has a `result` once it has run, which the steps after it may read."""

    run: Callable[[], Result]
    size: int = 0  # in bytes, for the progress bar
    after: Sequence["Step[Any]"] = ()
    python_bound: bool = False  # two such steps at once would only fight for the interpreter's lock
    held: int = 0  # the bytes of the largest module that it has in memory
    result: Result = field(init=False, repr=False)


def run_steps(steps: Sequence[Step[Any]], threads: int, advance: Callable[[int], object]) -> None:
    """Run every step, and call `advance` with its size.

    After a failure or a Ctrl-C no other starts, and it is raised once none is running.
    """
    crew = _Crew(steps, advance)
    with ThreadPoolExecutor(threads) as pool:
        try:
            helpers = [pool.submit(crew.work) for _ in range(min(threads, len(steps)) - 1)]
            crew.work()
        finally:
            crew.stop()
    for helper in helpers:
        helper.result()


class _Crew:
    """Threads that each take their own next step, which is quicker than waiting to be handed one."""

    def __init__(self, steps: Sequence[Step[Any]], advance: Callable[[int], object]) -> None:
        self._waiting = _Waiting(steps)
        self._running: set[Step[Any]] = set()
        self._advance = advance
        self._stopped = False
        self._changed = threading.Condition()

    def work(self) -> None:
        """Run steps until all are done, or one has failed."""
        try:
            while step := self._next():
                step.result = step.run()
                self._finish(step)
        finally:
            self.stop()

    def stop(self) -> None:
        """Let no other step start."""
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def _next(self) -> Step[Any] | None:
        with self._changed:
            while not self._stopped and self._waiting.is_active():
                if step := self._waiting.take(self._running):
                    self._running.add(step)
                    return step
                self._changed.wait()
        return None

    def _finish(self, step: Step[Any]) -> None:
        with self._changed:
            self._running.remove(step)
            self._waiting.mark_done(step)
            self._advance(step.size)
            self._changed.notify_all()


def _may_join(step: Step[Any], running: Collection[Step[Any]]) -> bool:
    """Whether the step may start beside these."""
    if step.python_bound and any(other.python_bound for other in running):
        return False
    held = sum(other.held for other in running)
    return not step.held or not held or held + step.held <= MOST_HELD_BYTES


class _Waiting:
    """The steps that have not started. Of those that are ready, it hands out the earliest."""

    def __init__(self, steps: Sequence[Step[Any]]) -> None:
        self._steps = steps
        self._positions = {step: position for position, step in enumerate(steps)}
        self._graph = TopologicalSorter({step: step.after for step in steps})
        self._graph.prepare()
        # Heaps of the positions of the steps that are ready. A step that must wait holds up only those of its kind.
        self._python_bound: list[int] = []
        self._holding: list[int] = []
        self._others: list[int] = []

    def is_active(self) -> bool:
        """Whether any step is not yet done."""
        return self._graph.is_active()

    def take(self, running: Collection[Step[Any]]) -> Step[Any] | None:
        """The earliest step that may start beside those that are running, if any may."""
        for step in self._graph.get_ready():
            heapq.heappush(self._heap_of(step), self._positions[step])
        heaps = [heap for heap in (self._python_bound, self._holding, self._others) if heap]
        heaps = [heap for heap in heaps if _may_join(self._steps[heap[0]], running)]
        if not heaps:
            return None
        earliest = min(heaps, key=lambda heap: heap[0])
        return self._steps[heapq.heappop(earliest)]

    def mark_done(self, step: Step[Any]) -> None:
        self._graph.done(step)

    def _heap_of(self, step: Step[Any]) -> list[int]:
        if step.python_bound:
            return self._python_bound
        return self._holding if step.held else self._others
