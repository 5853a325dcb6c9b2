"""GitHub Actions' workflow commands, which annotate a run and its pull request."""

from gptqkit.validators.findings import Finding
from gptqkit.validators.reports.document import Document, Section
from gptqkit.validators.reports.words import one_line, printable

_COMMANDS = {"error": "error", "warning": "warning", "info": "notice"}


def render(document: Document) -> str:
    """An annotation for each finding, and a plain line with each section's outcome."""
    lines = []
    for section in document.sections:
        lines += [_annotation(section, finding) for finding in section.findings]
        lines.append(f"gptqkit: {printable(section.title)}: {section.outcome}. {printable(section.note)}".rstrip())
    return "\n".join(lines) + "\n"


def _annotation(section: Section, finding: Finding) -> str:
    command = _COMMANDS[finding.severity]
    file = _escape_property(section.path_of(finding))
    return f"::{command} file={file},title={finding.rule}::{escape_message(one_line(finding))}"


def escape_message(text: str) -> str:
    """Keep a command's message literal. The runner would decode `%0A` as a new line."""
    return printable(text).replace("%", "%25")


def _escape_property(text: str) -> str:
    """Keep a property's value literal. A comma would end it, and a colon could end the command."""
    return escape_message(text).replace(":", "%3A").replace(",", "%2C")
