"""`explain`: what a rule finds, why that matters, an example, and what to do about it."""

from dataclasses import dataclass

from gptqkit.formats.rule import Rule, Severity
from gptqkit.validators.findings import Report, rules_named
from gptqkit.validators.rules.catalogue import RULES

# No checkpoint is at hand, so the commands in a fix name these.
_SAMPLE_SOURCE = "./model"
_SAMPLE_OUTPUT = "./fixed"


@dataclass(frozen=True)
class RuleDescription:
    """The public part of a rule. `explanation` says what happens, and `why` what comes of it."""

    name: str
    severity: Severity
    explanation: str
    fix: str
    why: str = ""
    example: str = ""
    topic: str = ""


@dataclass(frozen=True, kw_only=True)
class ExplainReport(Report):
    """The result of `explain`."""

    rules: tuple[RuleDescription, ...]


def explain(rule: str | None = None) -> ExplainReport:
    """Describe the rule with this name, those whose names start with it, or all.

    Raises CannotRunError if there is none.
    """
    rules = list(RULES.values())
    if rule:
        wanted = rules_named(rule)
        rules = [each for each in rules if each in wanted]
    return ExplainReport(ok=True, rules=tuple(map(_describe, rules)))


def _describe(rule: Rule) -> RuleDescription:
    fix = rule.fix.replace("SRC", _SAMPLE_SOURCE).replace("DST", _SAMPLE_OUTPUT)
    return RuleDescription(rule.name, rule.severity, rule.explanation, fix, rule.why, rule.example, rule.topic.value)
