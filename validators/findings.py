"""Which faults count, how they become findings, and the record that every command returns."""

import dataclasses
import difflib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gptqkit.formats.faults import CannotRunError, Fault
from gptqkit.formats.rule import Rule, Severity
from gptqkit.validators.rules.catalogue import RULES

SCHEMA_VERSION = 1
# More faults than this with one cause become a single finding with a count.
_SHOWN_SINGLY = 3
_SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")


@dataclass(frozen=True)
class Finding:
    """A fault as a report gives it.

    `count` is how many like faults it stands for; `file` and `tensor` are the first one's.
    """

    rule: str
    severity: Severity
    message: str
    file: str | None
    tensor: str | None
    fix: str
    count: int = 1


@dataclass(frozen=True, kw_only=True)
class Report:
    """What every command returns. Each adds its own fields."""

    ok: bool
    findings: tuple[Finding, ...] = ()

    def to_json(self) -> dict[str, Any]:
        """The object that `--format json` prints."""
        return {"schema_version": SCHEMA_VERSION, **as_json(self)}


@dataclass(frozen=True)
class Policy:
    """The effect of --select and --ignore, the same in every command. With nothing selected, everything is."""

    selected: frozenset[Rule] = frozenset()
    ignored: frozenset[Rule] = frozenset()

    def counts(self, fault: Fault) -> bool:
        """Whether to report the fault. A fatal one always counts, since what could not be read was not checked."""
        if fault.fatal:
            return True
        if self.selected and fault.rule not in self.selected:
            return False
        return fault.rule not in self.ignored

    def without_selection(self) -> "Policy":
        """The policy for verdicts. A selection shortens the report, but what it leaves out is still wrong."""
        return Policy(ignored=self.ignored)

    def apply(self, faults: Iterable[Fault]) -> list[Fault]:
        """The faults that count."""
        return [fault for fault in faults if self.counts(fault)]


def rules_named(names: str | Iterable[str]) -> frozenset[Rule]:
    """Look up rules by names, prefixes and comma-separated lists of either."""
    listed = names if isinstance(names, str) else ",".join(names)
    chosen: set[Rule] = set()
    for name in listed.replace(" ", "").split(","):
        if name:
            chosen.update(_rules_matching(name))
    return frozenset(chosen)


def _rules_matching(prefix: str) -> list[Rule]:
    if prefix in RULES:
        return [RULES[prefix]]
    if matches := [rule for name, rule in RULES.items() if name.startswith(prefix)]:
        return matches
    near = difflib.get_close_matches(prefix, RULES, 1)
    hint = f"Did you mean {near[0]}?" if near else "`gptqkit explain` lists them."
    raise CannotRunError(f"There is no rule {prefix!r}.", hint)


def to_findings(faults: Iterable[Fault]) -> tuple[Finding, ...]:
    """Turn faults into findings, errors first. Many faults with one rule and cause become one finding."""
    by_cause: dict[tuple[Rule, str], list[Fault]] = {}
    for fault in dict.fromkeys(faults):
        by_cause.setdefault((fault.rule, fault.cause), []).append(fault)
    findings = []
    for alike in by_cause.values():
        if len(alike) > _SHOWN_SINGLY:
            findings.append(_finding(alike[0], len(alike)))
        else:
            findings += [_finding(fault, 1) for fault in alike]
    return tuple(sorted(findings, key=lambda finding: _SEVERITIES.index(finding.severity)))


def _finding(fault: Fault, count: int) -> Finding:
    rule = fault.rule
    message = fault.message
    if count > 1:
        message += f" ({count - 1:,} more like it.)"
    return Finding(rule.name, rule.severity, message, fault.file, fault.tensor, fault.fix or rule.fix, count)


def passes(findings: Iterable[Finding], strict: bool = False) -> bool:
    """Whether there is no error and, if `strict`, no warning."""
    failing = ("error", "warning") if strict else ("error",)
    return not any(finding.severity in failing for finding in findings)


def in_place_order(faults: Iterable[Fault]) -> list[Fault]:
    """Sort faults by tensor or file, with layer 2 before layer 10."""

    def key(fault: Fault) -> list[str]:
        parts = (fault.tensor or fault.file or "").split(".")
        return [part.zfill(9) if part.isdigit() else part for part in parts]

    return sorted(faults, key=key)


def as_json(value: Any) -> Any:
    """A record as JSON's own types. JSON has no NaN or infinity, so those become null."""
    if dataclasses.is_dataclass(value):
        return {field.name: as_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [as_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
