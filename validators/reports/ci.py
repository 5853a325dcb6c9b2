"""SARIF, JUnit XML, GitHub annotations and Markdown. Text from a checkpoint is escaped for each."""

import json
import re
from collections.abc import Iterable
from urllib.parse import quote
from xml.etree import ElementTree

from gptqkit import __version__
from gptqkit.validators.findings import Finding, Report
from gptqkit.validators.reports.sections import sections
from gptqkit.validators.reports.words import VERDICT_COLUMNS, place, printable, verdict_row
from gptqkit.validators.rules.catalogue import RULES


def _sentence(finding: Finding) -> str:
    return printable(f"{finding.tensor + ': ' if finding.tensor else ''}{finding.message} Fix: {finding.fix}")


def sarif(report: Report) -> str:
    levels = {"error": "error", "warning": "warning", "info": "note"}
    found = [(section, finding) for section in sections(report) for finding in section.findings]
    used = sorted({finding.rule for _, finding in found})
    rules = [
        {
            "id": name,
            "shortDescription": {"text": RULES[name].explanation},
            "help": {"text": RULES[name].fix},
            "defaultConfiguration": {"level": levels[RULES[name].severity]},
        }
        for name in used
    ]
    results = [
        {
            "ruleId": finding.rule,
            "ruleIndex": used.index(finding.rule),
            "level": levels[finding.severity],
            # In a SARIF message, brackets make links and braces make placeholders.
            "message": {"text": re.sub(r"[{}]", r"\g<0>\g<0>", re.sub(r"\](?=\()", r"\\]", _sentence(finding)))},
            "occurrenceCount": finding.count,
            "locations": [
                {
                    "physicalLocation": {
                        "artifactLocation": {"uri": quote(section.path(finding), errors="replace")},
                        "region": {"startLine": 1},
                    },
                    **({"logicalLocations": [{"fullyQualifiedName": finding.tensor}]} if finding.tensor else {}),
                }
            ],
        }
        for section, finding in found
    ]
    run = {"tool": {"driver": {"name": "gptqkit", "version": __version__, "rules": rules}}, "results": results}
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def junit(report: Report) -> str:
    """A suite for each checkpoint and a case for each finding. Under --strict, warnings fail."""
    root = ElementTree.Element("testsuites", name="gptqkit")
    for section in sections(report):
        title = printable(section.title)
        suite = ElementTree.SubElement(root, "testsuite", name=title)
        failing = "error" if section.ok or any(x.severity == "error" for x in section.findings) else "warning"
        for finding in section.findings:
            case = ElementTree.SubElement(
                suite, "testcase", classname=title, name=printable(f"{finding.rule} {place(finding)}")
            )
            if finding.severity == failing:
                detail = ElementTree.SubElement(case, "failure", type=finding.rule, message=printable(finding.message))
            else:
                detail = ElementTree.SubElement(case, "system-out")
            detail.text = _sentence(finding)
        if section.ok or suite.find("*/failure") is None:
            case = ElementTree.SubElement(suite, "testcase", classname=title, name=section.outcome)
            if not section.ok:
                ElementTree.SubElement(case, "failure", message=section.outcome)
    for element in (root, *root):
        element.set("tests", str(len(element.findall(".//testcase"))))
        element.set("failures", str(len(element.findall(".//failure"))))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


def github(report: Report) -> str:
    commands = {"error": "error", "warning": "warning", "info": "notice"}

    def data(text: str) -> str:
        return printable(text).replace("%", "%25")

    def value(text: str) -> str:
        return data(text).replace(":", "%3A").replace(",", "%2C")

    lines = []
    for section in sections(report):
        lines += [
            f"::{commands[x.severity]} file={value(section.path(x))},title={x.rule}::{data(_sentence(x))}"
            for x in section.findings
        ]
        lines.append(f"gptqkit: {printable(section.title)}: {section.outcome}. {printable(section.note)}".rstrip())
    return "\n".join(lines) + "\n"


def _inert(text: str) -> str:
    """Markdown that renders as exactly this text, with no link, image, tag or mention."""
    escaped = re.sub(r"[\\`*_\[\]()|~!#$]", r"\\\g<0>", printable(text))
    return re.sub(r"[<>&@]|:(?=//)|(?<=www)\.", lambda match: f"&#{ord(match[0])};", escaped)


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> list[str]:
    header = list(header)
    return [
        "| " + " | ".join(cells) + " |"
        for cells in (header, ["---"] * len(header), *(map(_inert, row) for row in rows))
    ]


def markdown(report: Report) -> str:
    lines = []
    for section in sections(report):
        lines += [
            f"### {_inert(section.title)}: {section.outcome}",
            "",
            *([_inert(section.note), ""] if section.note else []),
        ]
        if section.verdicts:
            lines += [*_table(VERDICT_COLUMNS, map(verdict_row, section.verdicts)), ""]
        if section.findings:
            rows = [(x.severity, x.rule, place(x), x.message, x.fix) for x in section.findings]
            lines += [*_table(("severity", "rule", "where", "what", "fix"), rows), ""]
    return "\n".join(lines)
