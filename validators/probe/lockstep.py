"""Take several calls of one function through the same stages together.

transformers' forward pass has no way to stop between layers. So each call runs on a thread that serves as a
coroutine: only one thread is ever awake, and nothing needs a lock.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

Result = TypeVar("Result")


class _Abandoned(BaseException):
    """Unwinds a paused call. It is no Exception, so that model code cannot catch it."""


class _Call:
    """One job on its own thread. It releases `paused` when it ends."""

    def __init__(self, job: Callable[[], Any], paused: threading.Semaphore) -> None:
        self.stage: str | None = None  # the one that it waits for
        self.result: Any = None
        self.failure: BaseException | None = None
        self.done = False
        self.resume = threading.Semaphore(0)
        self.thread = threading.Thread(target=self._run, args=(job, paused), daemon=True)

    def _run(self, job: Callable[[], Any], paused: threading.Semaphore) -> None:
        try:
            self.result = job()
        except BaseException as failure:
            self.failure = failure
        self.done = True
        paused.release()


class Lockstep:
    """Runs jobs one at a time, each as far as its next stage. `current` is the index of the job that is awake."""

    def __init__(self) -> None:
        self.current = 0
        self._calls: list[_Call] = []
        self._paused = threading.Semaphore(0)
        self._abandoned = False

    def wait_for(self, stage: str) -> None:
        """Pause the calling job until `stage` is open."""
        call = self._calls[self.current]
        call.stage = stage
        if not self._abandoned:
            self._paused.release()
            call.resume.acquire()
        if self._abandoned:
            raise _Abandoned

    def run(
        self, jobs: Sequence[Callable[[], Result]], open_stage: Callable[[str], AbstractContextManager[object]]
    ) -> list[Result]:
        """Open one stage at a time, and let every job that waits for it go on to its next. Returns their results."""
        self._calls = [_Call(job, self._paused) for job in jobs]
        try:
            for index, call in enumerate(self._calls):
                self._step(index, call.thread.start)
            while stage := self._next_stage():
                with open_stage(stage):
                    self._pass_through(stage)
        finally:
            self._end_threads()
        results = [call.result for call in self._calls]
        self._calls = []  # results may be large, and are now the caller's to free
        return results

    def _next_stage(self) -> str | None:
        """The stage that the first unfinished job waits for."""
        return next((call.stage for call in self._calls if not call.done), None)

    def _pass_through(self, stage: str) -> None:
        for index, call in enumerate(self._calls):
            if call.stage == stage and not call.done:
                self._step(index, call.resume.release)

    def _step(self, index: int, wake: Callable[[], None]) -> None:
        """Wake a job, and wait until it pauses or ends. Its failure is raised here."""
        self.current = index
        wake()
        self._paused.acquire()
        if failure := self._calls[index].failure:
            raise failure

    def _end_threads(self) -> None:
        """Unwind the jobs that are still paused."""
        self._abandoned = True
        for call in self._calls:
            call.resume.release()
            if call.thread.ident:  # it was started
                call.thread.join()
