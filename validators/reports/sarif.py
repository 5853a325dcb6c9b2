"""SARIF 2.1.0, with every property that GitHub's code scanning requires."""

import hashlib
import json
import os
import re
import textwrap
from collections import Counter
from pathlib import Path
from typing import Any
from urllib.parse import quote

from gptqkit import __version__
from gptqkit.formats.config import CONFIG
from gptqkit.formats.rule import Rule
from gptqkit.validators.findings import Finding
from gptqkit.validators.reports.document import Document, Section
from gptqkit.validators.reports.words import one_line
from gptqkit.validators.rules.catalogue import RULES

_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
_LEVELS = {"error": "error", "warning": "warning", "info": "note"}
_PROBLEM_SEVERITIES = {"error": "error", "warning": "warning", "info": "recommendation"}
_MOST_DESCRIPTION_CHARACTERS = 1024
# GitHub requires all four, though a finding is about a whole file, and a weights file has no lines.
_START_OF_FILE = {"startLine": 1, "startColumn": 1, "endLine": 1, "endColumn": 1}


def render(document: Document) -> str:
    """A log of one run, with a result for each finding and a description of each rule that they use."""
    rule_names = sorted({finding.rule for section in document.sections for finding in section.findings})
    root = _repository_root()
    seen: Counter[str] = Counter()
    results = []
    for section in document.sections:
        for finding in section.findings:
            uri = _uri(section, finding, root)
            identity = _identity(finding, uri)
            seen[identity] += 1
            fingerprint = f"{identity}:{seen[identity]}"
            results.append(_result(finding, rule_names.index(finding.rule), uri, fingerprint))
    driver = {"name": "gptqkit", "version": __version__, "rules": [_rule(RULES[name]) for name in rule_names]}
    run = {"tool": {"driver": driver}, "results": results}
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _rule(rule: Rule) -> dict[str, Any]:
    first_sentence = re.split(r"(?<=\.) ", rule.explanation)[0]
    # Only a result knows the paths that a command needs, and its message has them.
    fix = "Each alert gives the command to run." if re.search(r"\b(SRC|DST|ENGINE)\b", rule.fix) else rule.fix
    headed = {"What happens": rule.explanation, "Why it matters": rule.why, "Example": rule.example, "Fix": fix}
    parts = [(heading, text) for heading, text in headed.items() if text]
    return {
        "id": rule.name,
        "name": rule.name,
        "shortDescription": _description(first_sentence),
        "fullDescription": _description(f"{rule.explanation} {rule.why}"),
        "help": {
            "text": "\n\n".join(f"{heading}: {text}" for heading, text in parts),
            "markdown": "\n\n".join(f"**{heading}:** {text}" for heading, text in parts),
        },
        "defaultConfiguration": {"level": _LEVELS[rule.severity]},
        "properties": {"tags": [rule.topic.name.lower()], "problem.severity": _PROBLEM_SEVERITIES[rule.severity]},
    }


def _description(text: str) -> dict[str, str]:
    return {"text": textwrap.shorten(text, _MOST_DESCRIPTION_CHARACTERS, placeholder=" ...")}


def _result(finding: Finding, rule_index: int, uri: str, fingerprint: str) -> dict[str, Any]:
    location: dict[str, Any] = {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": _START_OF_FILE}}
    if finding.tensor:
        location["logicalLocations"] = [{"fullyQualifiedName": finding.tensor}]
    return {
        "ruleId": finding.rule,
        "ruleIndex": rule_index,
        "level": _LEVELS[finding.severity],
        "message": {"text": _escape(one_line(finding))},
        "occurrenceCount": finding.count,
        "locations": [location],
        # GitHub reads no other kind of fingerprint.
        "partialFingerprints": {"primaryLocationLineHash": fingerprint},
    }


def _identity(finding: Finding, uri: str) -> str:
    """A hash by which an alert is known in the next run. It leaves out the message's figures, which may change."""
    words = re.sub(r"\d[\d,.]*", "", finding.message)
    return hashlib.sha256(json.dumps([finding.rule, uri, finding.tensor, words]).encode()).hexdigest()[:16]


def _repository_root() -> Path:
    """The top of the git checkout in which the command runs, or else the working folder."""
    here = Path.cwd()
    return next((folder for folder in (here, *here.parents) if os.path.exists(folder / ".git")), here)


def _uri(section: Section, finding: Finding, root: Path) -> str:
    """The finding's file, relative to the repository's `root` if it lies there. A Hub model's is ORG/NAME/FILE."""
    path = Path(section.path_of(finding) or ".")
    # An alert is shown on a file, never on a folder.
    if os.path.isfile(path / CONFIG):
        path /= CONFIG
    is_local = path.is_absolute() or os.path.exists(path) or os.path.exists(section.root)
    if not is_local or not str(path).isprintable():
        return quote(path.as_posix(), errors="replace")
    # GitHub shows nothing at a link, so its target comes first.
    places = (Path(os.path.realpath(path)), Path(os.path.abspath(path)))
    for place in places:
        if place.is_relative_to(root) and ".git" not in place.parts:
            return quote(place.relative_to(root).as_posix(), errors="replace")
    return places[-1].as_uri()


def _escape(text: str) -> str:
    """Keep a message literal. In SARIF, `[text](target)` makes a link and braces make a placeholder."""
    without_links = re.sub(r"\](?=\()", r"\\]", text)
    return without_links.replace("{", "{{").replace("}", "}}")
