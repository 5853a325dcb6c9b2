"""Run steps on a few threads: in the order given, each as soon as those that it waits for are done."""

import heapq
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import Any, Generic, TypeVar

from gptqkit.formats.workers import Workers

Result = TypeVar("Result")


@dataclass(eq=False)
class Step(Generic[Result]):
    """A piece of work. Like a future, it has a `result` once it has run, which the steps after it may read."""

    run: Callable[[], Result]
    size: int = 0  # in bytes, for the progress bar
    after: Sequence["Step[Any]"] = ()
    python_bound: bool = False  # two such steps at once would only fight for the interpreter's lock
    result: Result = field(init=False, repr=False)


def run_steps(steps: Sequence[Step[Any]], workers: Workers, title: str) -> None:
    """Run every step. After a failure or a Ctrl-C no other starts, and it is raised once none is running."""
    waiting = _Waiting(steps)
    running: dict[Future[Any], Step[Any]] = {}
    threads = workers.threads
    with workers.bar(title, sum(step.size for step in steps)) as advance, ThreadPoolExecutor(threads) as pool:
        while waiting.is_active():
            # The pool never gets more steps than it has threads: one that is ready later may have to run sooner.
            while len(running) < threads:
                interpreter_busy = any(other.python_bound for other in running.values())
                step = waiting.take(interpreter_busy)
                if step is None:
                    break
                running[pool.submit(step.run)] = step
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                finished = running.pop(future)
                finished.result = future.result()
                waiting.mark_done(finished)
                advance(finished.size)


class _Waiting:
    """The steps that have not started. Of those that are ready, it hands out the earliest."""

    def __init__(self, steps: Sequence[Step[Any]]) -> None:
        self._steps = steps
        self._positions = {step: position for position, step in enumerate(steps)}
        self._graph = TopologicalSorter({step: step.after for step in steps})
        self._graph.prepare()
        # Heaps of the positions of the steps that are ready.
        self._python_bound: list[int] = []
        self._others: list[int] = []

    def is_active(self) -> bool:
        """Whether any step is not yet done."""
        return self._graph.is_active()

    def take(self, interpreter_busy: bool) -> Step[Any] | None:
        """The earliest step that may start now, if any may."""
        for step in self._graph.get_ready():
            heap = self._python_bound if step.python_bound else self._others
            heapq.heappush(heap, self._positions[step])
        heaps = []
        if self._others:
            heaps.append(self._others)
        if self._python_bound and not interpreter_busy:
            heaps.append(self._python_bound)
        if not heaps:
            return None
        earliest = min(heaps, key=lambda heap: heap[0])
        return self._steps[heapq.heappop(earliest)]

    def mark_done(self, step: Step[Any]) -> None:
        self._graph.done(step)
