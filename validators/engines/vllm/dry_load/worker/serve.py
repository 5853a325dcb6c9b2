"""Import vLLM once, then answer each question on standard input until that is closed."""

import json
import os
import sys
from dataclasses import asdict

from .blame import describe
from .messages import Answer, Question


def serve() -> None:
    """Say first whether vLLM could be set up, with an answer that is empty or a failure."""
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    # vLLM logs to standard output, which would garble the answers.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def reply(answer: Answer) -> None:
        print(json.dumps(asdict(answer)), file=answers, flush=True)

    try:
        from .stand_ins import install_platform

        # Much of vLLM reads its platform as it is imported.
        install_platform()
        from .trials import Trials

        trials = Trials()
    except Exception as error:
        reply(Answer(failure=f"vLLM could not be set up: {describe(error)}"))
        return
    reply(Answer())
    for line in sys.stdin:
        reply(trials.answer(Question(**json.loads(line))))
