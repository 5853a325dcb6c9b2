"""Present the result of `explain`."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from itertools import groupby

from gptqkit.validators.explain import ExplainReport, RuleDescription
from gptqkit.validators.reports.document import BLANK_LINE, Document, Section
from gptqkit.validators.rules.catalogue import RULES

_WIDTH = 100
_LABEL_WIDTH = len("  example: ")
_CODE = re.compile(r"`[^`]*`")
# Stands for a space at which no line may end.
_GLUE = "\N{NO-BREAK SPACE}"


def present_explain(report: ExplainReport) -> Document:
    """One section: a lesson on each rule that was asked for, or a list if all were."""
    is_every_rule = len(report.rules) == len(RULES)
    lines = _listing(report.rules) if is_every_rule else _lessons(report.rules)
    return Document(report, [Section(title="gptqkit", ok=report.ok, findings=report.findings, body=list(lines))])


def _listing(rules: Sequence[RuleDescription]) -> Iterator[str]:
    """Each rule's name, severity and meaning, under the heading of its topic."""
    name_width = max(len(rule.name) for rule in rules)
    for topic, members in groupby(rules, key=lambda rule: rule.topic):
        yield topic
        for rule in members:
            yield from _wrapped(f"  {rule.name:<{name_width}}  {rule.severity:<7}  ", rule.explanation)
        yield BLANK_LINE
    yield f"For a rule's cause, an example and the fix, give its name: `gptqkit explain {rules[0].name}`."


def _lessons(rules: Sequence[RuleDescription]) -> Iterator[str]:
    for position, rule in enumerate(rules):
        if position:
            yield BLANK_LINE
        yield f"{rule.name} ({rule.severity})"
        yield from _wrapped("  ", rule.explanation)
        for label, text in (("why", rule.why), ("example", rule.example), ("fix", rule.fix)):
            if text:
                yield BLANK_LINE
                yield from _wrapped(f"  {label}:".ljust(_LABEL_WIDTH), text)


def _wrapped(label: str, text: str) -> list[str]:
    """The text as lines that hang beside the label. A command stays on one line, so that it can be pasted."""
    glued = _CODE.sub(lambda code: code[0].replace(" ", _GLUE), text)
    lines = textwrap.wrap(
        glued,
        _WIDTH,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace(_GLUE, " ") for line in lines]
