"""`explain`: what a rule checks, and what to do about it."""

from dataclasses import dataclass

from gptqkit.formats.rule import Severity
from gptqkit.validators.findings import Report, rules_named
from gptqkit.validators.rules.catalogue import RULES


@dataclass(frozen=True)
class RuleDescription:
    """The public part of a rule."""

    name: str
    severity: Severity
    explanation: str
    fix: str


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
    described = (RuleDescription(each.name, each.severity, each.explanation, each.fix) for each in rules)
    return ExplainReport(ok=True, rules=tuple(described))
