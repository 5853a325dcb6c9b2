"""Findings, and the record that every command returns."""

import dataclasses
import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gptqkit.formats.faults import CannotRunError, Fault
from gptqkit.validators.rules.catalogue import RULES, Severity

SCHEMA_VERSION = 1
_SHOWN_SINGLY = 3
_RANK = {"error": 0, "warning": 1, "info": 2}
_PARTICULARS = re.compile(r"\S*\d\S*|\w+_proj\w*")


@dataclass(frozen=True)
class Finding:
    """`count` is how many like findings this one stands for; `file` and `tensor` are the first one's."""

    rule: str
    severity: Severity
    message: str
    file: str | None
    tensor: str | None
    fix: str
    count: int = 1


@dataclass(frozen=True, kw_only=True)
class Report:
    ok: bool
    findings: tuple[Finding, ...] = ()

    def to_json(self) -> dict[str, Any]:
        """The object that `--format json` prints."""
        return {"schema_version": SCHEMA_VERSION, **as_json(self)}


def as_json(value: Any) -> Any:
    """A record as JSON's own types."""
    if dataclasses.is_dataclass(value):
        return {field.name: as_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [as_json(item) for item in value]
    return None if isinstance(value, float) and value - value != 0 else value


def is_error(fault: Fault) -> bool:
    return RULES[fault.rule].severity == "error"


def to_findings(faults: Iterable[Fault]) -> tuple[Finding, ...]:
    """Errors first. Faults that differ only in their names and numbers become one finding, past the first few."""
    kinds: dict[tuple[str, str], list[Fault]] = {}
    for fault in dict.fromkeys(faults):
        kinds.setdefault((fault.rule, _PARTICULARS.sub("", fault.message)), []).append(fault)
    findings = []
    for alike in kinds.values():
        if len(alike) > _SHOWN_SINGLY:
            findings.append(_finding(alike[0], len(alike)))
        else:
            findings += [_finding(fault, 1) for fault in alike]
    return tuple(sorted(findings, key=lambda finding: _RANK[finding.severity]))


def _finding(fault: Fault, count: int) -> Finding:
    rule = RULES[fault.rule]
    message = fault.message + (f" ({count - 1:,} more like it.)" if count > 1 else "")
    return Finding(rule.name, rule.severity, message, fault.file, fault.tensor, fault.fix or rule.fix, count)


def passes(findings: Iterable[Finding], strict: bool = False) -> bool:
    return not any(finding.severity == "error" or (strict and finding.severity == "warning") for finding in findings)


def rules_named(names: str | Iterable[str]) -> frozenset[str]:
    """Rule names from names, prefixes and comma-separated lists of either."""
    chosen: set[str] = set()
    for name in ",".join([names] if isinstance(names, str) else names).replace(" ", "").split(","):
        matches = [name] if name in RULES else [rule for rule in RULES if name and rule.startswith(name)]
        if name and not matches:
            near = difflib.get_close_matches(name, RULES, 1)
            hint = f"Did you mean {near[0]}?" if near else "`gptqkit explain` lists them."
            raise CannotRunError(f"There is no rule {name!r}.", hint)
        chosen.update(matches)
    return frozenset(chosen)
