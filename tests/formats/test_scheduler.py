"""Steps run in order, after what they wait for, and stop at a failure. Events order the threads, never sleeps."""

import signal
import threading
from functools import partial

import pytest

from gptqkit.formats.scheduler import MOST_HELD_BYTES, Step
from gptqkit.formats.workers import Workers

PATIENCE = 60  # seconds; only a failing test waits so long


def run(steps, threads):
    Workers(threads).run_steps(steps, "testing")


def test_step_that_becomes_ready_goes_before_later_ones():
    order = []
    write = Step(partial(order.append, "write"))
    prove = Step(partial(order.append, "prove"), after=[write], python_bound=True)
    note = Step(partial(order.append, "note"), after=[prove])
    next_write = Step(partial(order.append, "next write"))
    run([write, prove, note, next_write], threads=1)
    assert order == ["write", "prove", "note", "next write"]


def test_step_reads_the_results_of_those_that_it_waits_for():
    parts = [Step(partial(pow, number, 2)) for number in range(100)]
    total = Step(lambda: sum(part.result for part in parts), after=parts)
    run([total, *parts], threads=4)
    assert total.result == 328350


def test_every_thread_is_used():
    meeting = threading.Barrier(3, timeout=PATIENCE)
    steps = [Step(meeting.wait) for _ in range(3)]
    run(steps, threads=3)
    assert {step.result for step in steps} == {0, 1, 2}


def test_python_bound_steps_take_turns_while_others_pass_them():
    passed = threading.Event()
    first = Step(partial(passed.wait, PATIENCE), python_bound=True)
    second = Step(passed.is_set, python_bound=True)
    other = Step(passed.set)
    # With no turns to take, the second would get the free thread and run before the other.
    run([first, second, other], threads=2)
    assert first.result
    assert second.result


@pytest.mark.parametrize("held", [MOST_HELD_BYTES // 2 + 1, 2 * MOST_HELD_BYTES])
def test_steps_that_would_hold_too_much_take_turns_while_others_pass_them(held):
    passed = threading.Event()
    first = Step(partial(passed.wait, PATIENCE), held=held)
    second = Step(passed.is_set, held=held)
    run([first, second, Step(passed.set)], threads=2)
    assert first.result
    assert second.result


def test_steps_that_fit_in_memory_run_together():
    meeting = threading.Barrier(2, timeout=PATIENCE)
    steps = [Step(meeting.wait, held=MOST_HELD_BYTES // 2) for _ in range(2)]
    run(steps, threads=2)
    assert {step.result for step in steps} == {0, 1}


def test_failure_starts_nothing_more_and_waits_for_what_is_running():
    failing = threading.Event()
    ran = []

    def fail():
        failing.set()
        raise ValueError

    def outlast_the_failure():
        failing.wait(PATIENCE)
        ran.append("running")

    failure = Step(fail)
    with pytest.raises(ValueError):
        run([Step(outlast_the_failure), failure, Step(partial(ran.append, "later"), after=[failure])], threads=2)
    assert ran == ["running"]


def test_failure_stops_steps_that_do_not_depend_on_it():
    ran = []
    with pytest.raises(ZeroDivisionError):
        run([Step(lambda: 1 / 0), Step(partial(ran.append, "later"))], threads=1)
    assert ran == []


def test_ctrl_c_stops_the_rest():
    ran = []
    press_ctrl_c = Step(partial(signal.pthread_kill, threading.main_thread().ident, signal.SIGINT))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
    try:
        with pytest.raises(KeyboardInterrupt):
            run([press_ctrl_c, Step(partial(ran.append, "later"))], threads=1)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert ran == []
