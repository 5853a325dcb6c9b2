"""Take several calls of one function through the same stages together.

transformers' forward pass has no way to stop between layers. So each call runs on a thread that serves as a
coroutine: only one thread is ever awake, and nothing needs a lock.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager


class _Abandoned(BaseException):
    """Unwinds a paused call. It is no Exception, so that model code cannot catch it."""


class _Call:
    def __init__(self, job: Callable[[], None], paused: threading.Semaphore) -> None:
        self.stage: str | None = None
        self.failure: BaseException | None = None
        self.done = False
        self.resume = threading.Semaphore(0)
        self.thread = threading.Thread(target=self._run, args=(job, paused), daemon=True)

    def _run(self, job: Callable[[], None], paused: threading.Semaphore) -> None:
        try:
            job()
        except BaseException as failure:
            self.failure = failure
        self.done = True
        paused.release()


class Lockstep:
    """`current` is the index of the job that is awake."""

    def __init__(self) -> None:
        self.current = 0
        self._calls: list[_Call] = []
        self._paused = threading.Semaphore(0)
        self._abandoned = False

    def wait_for(self, stage: str) -> None:
        """For a job to call. Returns once `stage` is open."""
        call = self._calls[self.current]
        call.stage = stage
        if not self._abandoned:
            self._paused.release()
            call.resume.acquire()
        if self._abandoned:
            raise _Abandoned

    def run(self, jobs: Sequence[Callable[[], None]], opened: Callable[[str], AbstractContextManager[object]]) -> None:
        """Open one stage at a time, and let every job that waits for it go on to its next."""
        self._calls = [_Call(job, self._paused) for job in jobs]
        try:
            for index, call in enumerate(self._calls):
                self._step(index, call.thread.start)
            while stage := next((call.stage for call in self._calls if not call.done), None):
                with opened(stage):
                    for index, call in enumerate(self._calls):
                        if call.stage == stage and not call.done:
                            self._step(index, call.resume.release)
        finally:
            self._abandoned = True
            for call in self._calls:
                call.resume.release()
                if call.thread.ident:
                    call.thread.join()

    def _step(self, index: int, wake: Callable[[], None]) -> None:
        self.current = index
        wake()
        self._paused.acquire()
        if failure := self._calls[index].failure:
            raise failure
