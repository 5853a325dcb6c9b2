"""Run a sweep, and say what it found."""

import re
from collections import Counter, defaultdict
from typing import NamedTuple

from engines.sweep.cases import Case
from engines.sweep.comparison import Converted, Judged, ask_about, convert_all, judge

LARGEST_UNKNOWN_SHARE = 0.1
# vLLM applies no rotation, and drops the biases of GPT-OSS's packed experts on some GPUs.
_BEYOND_RESCUE = ("gptqmodel-llama-hadamard", "gptqmodel-gpt_oss")
_HEADING_WIDTH = 260


class Results(NamedTuple):
    judged: list[Judged]
    converted: list[Converted]
    dropped: dict[Case, str]

    @property
    def disagreements(self):
        return [result for result in self.judged if not result.agrees]

    @property
    def unknown(self):
        return [result for result in self.judged if result.status == "unknown"]

    @property
    def broken_outputs(self):
        return [result for result in self.converted if result.load is not None and not result.loads_whole]

    @property
    def refusals(self):
        return [result for result in self.converted if result.refusal]

    @property
    def missed_rescues(self):
        """The real checkpoints of newer families that must be rescued at TP 2, and were refused."""
        missed = []
        for result in self.refusals:
            case = result.case
            if case.kind == "family" and case.tp == 2 and case.model not in _BEYOND_RESCUE:
                missed.append(result)
        return missed

    @property
    def ok(self):
        few_unknown = len(self.unknown) <= LARGEST_UNKNOWN_SHARE * len(self.judged)
        faults = self.disagreements + self.broken_outputs + self.missed_rescues
        return bool(self.judged) and few_unknown and not faults


def sweep(cases, loader, outputs=None):
    """Judge the cases. Given a folder for `outputs`, convert them too, but for the published, which hold no weights."""
    answers = ask_about(cases, loader)
    judged = [judge(case, load) for case, load in answers.loads.items()]
    converted = []
    if outputs:
        converted = convert_all([case for case in answers.loads if case.kind != "published"], outputs, loader)
    return Results(judged, converted, answers.dropped)


def describe(results):
    """Every fault, grouped by its cause, and then the counts."""
    sections = {
        "Not judged": list(results.dropped.items()),
        "Unknown": [(result.case, f"{result.reason}") for result in results.unknown],
        "Not converted": [(result.case, result.refusal) for result in results.refusals],
        "Disagreements": [(result.case, _both_sides(result)) for result in results.disagreements],
        "Outputs that do not load whole": [(result.case, str(result.load)) for result in results.broken_outputs],
        "Families not rescued at TP 2": [(result.case, result.refusal) for result in results.missed_rescues],
    }
    lines = []
    for title, entries in sections.items():
        if entries:
            lines += [f"## {title}: {len(entries)}", *_grouped(entries), ""]
    return "\n".join([*lines, "## Counts", *_counts(results)])


def _both_sides(result):
    if result.status == "served":
        return f"we say served; vLLM: {result.load}"
    return f"vLLM: {str(result.load)[:120]}; we say {result.status}: {result.reason}"


def _grouped(entries):
    """One heading for the causes that differ only in their numbers, with its cases beneath."""
    groups = defaultdict(list)
    for case, cause in entries:
        groups[re.sub(r"\d+", "", cause[:_HEADING_WIDTH])].append((case, cause))
    for group in sorted(groups.values(), key=len, reverse=True):
        _, first_cause = group[0]
        yield f"- {len(group)} x {first_cause[:_HEADING_WIDTH]}"
        yield "    " + ", ".join(str(case) for case, _ in group)


def _counts(results):
    judged = results.judged
    architectures = {result.case.model for result in judged if result.case.kind == "tiny"}
    kinds = Counter(result.case.kind for result in judged)
    statuses = Counter(result.status for result in judged)
    yield f"{len(judged)} cases judged ({_tally(kinds)}), and {len(results.dropped)} not."
    yield f"The tiny models are of {len(architectures)} architectures."
    yield f"Verdicts: {_tally(statuses)}. {len(results.disagreements)} disagree with the loader."
    if results.converted:
        whole = sum(1 for result in results.converted if result.loads_whole)
        outputs = len(results.converted) - len(results.refusals)
        broken = len(results.broken_outputs)
        unjudged = outputs - whole - broken
        yield f"Outputs: {outputs}, of which {whole} load whole, {broken} do not, and {unjudged} were not judged."
        yield f"Conversions refused: {len(results.refusals)}."


def _tally(counts):
    return ", ".join(f"{count} {name}" for name, count in counts.most_common())
