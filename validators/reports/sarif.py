"""SARIF 2.1.0, which code scanning services read."""

import json
import re
from typing import Any
from urllib.parse import quote

from gptqkit import __version__
from gptqkit.validators.findings import Finding
from gptqkit.validators.reports.document import Document, Section
from gptqkit.validators.reports.words import one_line
from gptqkit.validators.rules.catalogue import RULES

_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
_LEVELS = {"error": "error", "warning": "warning", "info": "note"}


def render(document: Document) -> str:
    """A log of one run, with a result for each finding and a description of each rule that they use."""
    rule_names = sorted({finding.rule for section in document.sections for finding in section.findings})
    results = []
    for section in document.sections:
        for finding in section.findings:
            results.append(_result(section, finding, rule_names.index(finding.rule)))
    driver = {"name": "gptqkit", "version": __version__, "rules": [_rule(name) for name in rule_names]}
    run = {"tool": {"driver": driver}, "results": results}
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _rule(name: str) -> dict[str, Any]:
    rule = RULES[name]
    return {
        "id": name,
        "shortDescription": {"text": rule.explanation},
        "help": {"text": rule.fix},
        "defaultConfiguration": {"level": _LEVELS[rule.severity]},
    }


def _result(section: Section, finding: Finding, rule_index: int) -> dict[str, Any]:
    return {
        "ruleId": finding.rule,
        "ruleIndex": rule_index,
        "level": _LEVELS[finding.severity],
        "message": {"text": _escape(one_line(finding))},
        "occurrenceCount": finding.count,
        "locations": [_location(section, finding)],
    }


def _location(section: Section, finding: Finding) -> dict[str, Any]:
    """The finding's file and tensor. Viewers want a line, though a weights file has none."""
    uri = quote(section.path_of(finding), errors="replace")
    location: dict[str, Any] = {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": 1}}}
    if finding.tensor:
        location["logicalLocations"] = [{"fullyQualifiedName": finding.tensor}]
    return location


def _escape(text: str) -> str:
    """Keep a message literal. In SARIF, `[text](target)` makes a link and braces make a placeholder."""
    without_links = re.sub(r"\](?=\()", r"\\]", text)
    return without_links.replace("{", "{{").replace("}", "}}")
