"""Run one trial in a process of its own. Building a model changes vLLM's classes, and so the next one's result."""

import json
import os
import signal
from collections.abc import Callable
from dataclasses import asdict

from .blame import describe
from .messages import Answer


def in_child(trial: Callable[[], Answer], seconds: int) -> Answer:
    """The trial's answer, or a failure if it raises, dies or takes too long."""
    reading_end, writing_end = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            signal.alarm(seconds)
            with open(writing_end, "w") as pipe:
                json.dump(asdict(_caught(trial)), pipe)
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writing_end)
    with open(reading_end) as pipe:
        written = pipe.read()
    exit_code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if exit_code == -signal.SIGALRM:
        return Answer(failure=f"the model took over {seconds} seconds")
    if exit_code:
        return Answer(failure=f"the model's process ended with status {exit_code}")
    return Answer(**json.loads(written))


def _caught(trial: Callable[[], Answer]) -> Answer:
    try:
        return trial()
    except Exception as error:
        return Answer(failure=describe(error))
