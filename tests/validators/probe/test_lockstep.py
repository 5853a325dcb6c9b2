"""Several jobs through the same stages."""

import threading
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest

from gptqkit.validators.probe.lockstep import Lockstep


def test_results_are_in_the_order_of_the_jobs():
    lockstep = Lockstep()

    def job(stages):
        for stage in stages:
            lockstep.wait_for(stage)
        return stages

    routes = ["abc", "", "a"]
    assert lockstep.run([partial(job, stages) for stages in routes], nullcontext) == routes


def test_a_failure_is_raised_and_ends_every_thread():
    lockstep = Lockstep()
    log = []
    threads_before = threading.active_count()

    def job():
        for stage in "abc":
            lockstep.wait_for(stage)
            log.append(lockstep.current)
            if stage == "b" and lockstep.current == 1:
                raise KeyError

    @contextmanager
    def open_stage(stage):
        log.append(stage)
        yield

    with pytest.raises(KeyError):
        lockstep.run([job] * 3, open_stage)
    assert log == ["a", 0, 1, 2, "b", 0, 1]
    assert threading.active_count() == threads_before
