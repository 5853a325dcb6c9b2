"""JUnit XML, which CI systems show as test results."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from gptqkit.formats.rule import Severity
from gptqkit.validators.findings import Finding
from gptqkit.validators.reports.document import Document, Section
from gptqkit.validators.reports.words import one_line, place, printable

_DECLARATION = '<?xml version="1.0" encoding="utf-8"?>'


def render(document: Document) -> str:
    """A suite for each section, and a case for each finding."""
    root = Element("testsuites", name="gptqkit")
    root.extend([_suite(section) for section in document.sections])
    _add_totals(root)
    ElementTree.indent(root)
    return f"{_DECLARATION}\n{ElementTree.tostring(root, encoding='unicode')}\n"


def _suite(section: Section) -> Element:
    title = printable(section.title)
    suite = Element("testsuite", name=title)
    failing = _failing_severity(section)
    for finding in section.findings:
        suite.append(_finding_case(title, finding, fails=finding.severity == failing))

    # A pass needs a case to show for it, and so does a failure that no finding explains.
    explained = any(finding.severity == failing for finding in section.findings)
    if section.ok or not explained:
        case = SubElement(suite, "testcase", classname=title, name=section.outcome)
        if not section.ok:
            SubElement(case, "failure", message=section.outcome)
    _add_totals(suite)
    return suite


def _failing_severity(section: Section) -> Severity:
    """Which findings count as failures. A section that failed with no error did so under --strict."""
    has_error = any(finding.severity == "error" for finding in section.findings)
    if section.ok or has_error:
        return "error"
    return "warning"


def _finding_case(title: str, finding: Finding, fails: bool) -> Element:
    case = Element("testcase", classname=title, name=printable(f"{finding.rule} {place(finding)}"))
    if fails:
        detail = SubElement(case, "failure", type=finding.rule, message=printable(finding.message))
    else:
        detail = SubElement(case, "system-out")
    detail.text = one_line(finding)
    return case


def _add_totals(element: Element) -> None:
    element.set("tests", str(len(element.findall(".//testcase"))))
    element.set("failures", str(len(element.findall(".//failure"))))
