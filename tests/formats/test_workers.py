"""Workers hand results back in the tasks' order, and stop at an exception."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.workers import Task, Workers, batches

# A task of this size is a batch by itself.
LARGE = 1 << 30
# Only a broken test waits this long.
PATIENCE_SECONDS = 60


def test_results_are_in_order_although_the_first_task_ends_last():
    last_has_run = threading.Event()

    def first():
        assert last_has_run.wait(PATIENCE_SECONDS)
        return "first"

    def last():
        last_has_run.set()
        return "last"

    tasks = [Task(first, LARGE), Task(lambda: "middle", LARGE), Task(last, LARGE)]
    assert Workers(jobs=2).run(tasks, "testing") == ["first", "middle", "last"]


@pytest.mark.parametrize("count", [0, 1, 1000])
def test_small_tasks_are_in_order_across_batches(count):
    tasks = [Task(partial(int, number), 1) for number in range(count)]
    assert Workers(jobs=4).run(tasks, "testing") == list(range(count))


def test_an_exception_cancels_the_tasks_that_have_not_started(monkeypatch):
    # The one thread may take the second task before the failure is seen. It is held there until the pool shuts down.
    shutting_down = threading.Event()
    shutdown = ThreadPoolExecutor.shutdown

    def shutdown_and_release(pool, wait=True, *, cancel_futures=False):
        shutdown(pool, wait=False, cancel_futures=cancel_futures)
        shutting_down.set()
        shutdown(pool, wait=wait)

    def fail():
        raise OSError("the disk is full")

    monkeypatch.setattr(ThreadPoolExecutor, "shutdown", shutdown_and_release)
    ran = []
    tasks = [Task(fail, LARGE), Task(partial(shutting_down.wait, PATIENCE_SECONDS), LARGE)]
    tasks += [Task(partial(ran.append, number), LARGE) for number in range(10)]
    threads_before = set(threading.enumerate())
    with pytest.raises(OSError, match="the disk is full"):
        Workers(jobs=1).run(tasks, "testing")
    assert ran == []
    assert set(threading.enumerate()) <= threads_before


def test_small_items_are_batched_and_none_is_lost():
    sizes = [1, 1, LARGE, LARGE, 1]
    made = list(batches(sizes, size_of=int))
    assert [batch.items for batch in made] == [[1, 1, LARGE], [LARGE], [1]]
    assert [batch.size for batch in made] == [LARGE + 2, LARGE, 1]
    assert [batch.python_bound for batch in made] == [False, False, True]


def test_no_threads_is_a_bad_argument():
    with pytest.raises(CannotRunError):
        Workers(jobs=0)
