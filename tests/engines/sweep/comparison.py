"""Set gptqkit's verdicts and outputs beside what vLLM's loader does."""

from typing import NamedTuple

from engines.sweep.cases import Case
from engines.sweep.loader import Load, Question

import gptqkit

ENGINE = "vllm@0.35.0"  # a named version, which is not installed here, so the verdicts come from the tables
_DENSE_TARGET = ("sm80", 2)
# Errors that are the judge's own, whatever the checkpoint holds.
_BEYOND_THE_JUDGE = {
    "trust_remote_code": "needs remote code",
    "custom code": "needs remote code",
    "Cannot copy out of meta tensor": "cannot be built on the meta device",
    "ModuleNotFoundError": "needs a GPU library that the lab lacks",
}


class Judged(NamedTuple):
    """A case, with our verdict and the loader's answer."""

    case: Case
    status: str
    reason: str | None
    load: Load

    @property
    def agrees(self):
        """A load cannot show wrong answers, so `silently wrong` needs only that there is no error."""
        if self.status == "served":
            return self.load.is_clean
        if self.status == "refused":
            return self.load.error is not None
        if self.status == "silently wrong":
            return self.load.error is None
        return self.status == "unknown"


class Converted(NamedTuple):
    """A case after `convert --for vllm`: why that was refused, or else the loader's answer on the output.

    It has neither if the output could not be judged.
    """

    case: Case
    refusal: str | None = None
    load: Load | None = None

    @property
    def loads_whole(self):
        return self.load is not None and self.load.is_clean


class Answers(NamedTuple):
    """The loader's answer on each case that it can judge, and why it cannot judge the others."""

    loads: dict[Case, Load]
    dropped: dict[Case, str]


def ask_about(cases, loader):
    """Ask about each case, and about the dense model that it was made from."""
    questions = []
    for case in cases:
        questions += [_dense_question(case), _question(case)]
    found = loader.ask([question for question in questions if question.folder])
    answers = Answers({}, {})
    for case in cases:
        load = found.get(_question(case))
        dense = found.get(_dense_question(case), Load())
        if not dense.is_clean:
            answers.dropped[case] = f"as a dense model: {dense}"
        elif load is None:
            answers.dropped[case] = "not recorded"
        elif limit := _limit_of_judge(load):
            answers.dropped[case] = limit
        else:
            answers.loads[case] = load
    return answers


def judge(case, load):
    """Our verdict on a case, from its headers."""
    report = gptqkit.validate(case.folder, engine=ENGINE, gpu=case.gpu, tp=case.tp, headers_only=True)
    verdicts = report.checkpoints[0].verdicts
    if not verdicts:
        return Judged(case, "no verdict", _first_error(report), load)
    return Judged(case, verdicts[0].status, verdicts[0].reason, load)


def convert_all(cases, scratch, loader):
    """Convert each case for its own target, and ask the loader about the outputs."""
    refused = []
    questions = {}
    for case in cases:
        output = scratch / f"{case.folder.name}-{case.gpu}-tp{case.tp}"
        report = gptqkit.convert(case.folder, output, engine=ENGINE, gpu=case.gpu, tp=case.tp, act_order="dense")
        if report.ok:
            questions[case] = Question(output, case.gpu, case.tp)
        else:
            refused.append(Converted(case, refusal=_first_error(report)))
    found = loader.ask(questions.values())
    judged = {question: load for question, load in found.items() if not _limit_of_judge(load)}
    return refused + [Converted(case, load=judged.get(question)) for case, question in questions.items()]


def _limit_of_judge(load):
    """Why the judge could not get as far as the checkpoint, if that is what its error says."""
    for words, limit in _BEYOND_THE_JUDGE.items():
        if words in str(load):
            return limit
    return None


def _question(case):
    return Question(case.folder, case.gpu, case.tp)


def _dense_question(case):
    return Question(case.dense_folder, *_DENSE_TARGET)


def _first_error(report):
    error = next(finding for finding in report.findings if finding.severity == "error")
    return f"{error.rule}: {error.message}"
