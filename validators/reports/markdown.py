"""Markdown, for a job summary or a comment on a pull request."""

import re
from collections.abc import Iterable, Iterator

from gptqkit.validators.reports.document import (
    BLANK_LINE,
    MEMORY_TITLE,
    VERDICT_HEADER,
    Document,
    Section,
    Table,
    memory_notes,
)
from gptqkit.validators.reports.words import place, printable

_FINDING_HEADER = ("severity", "rule", "where", "what", "fix")
_PUNCTUATION = re.compile(r"[\\`*_\[\]()|~!#$]")
# What begins a tag, an entity, a mention or a bare link. These are written as character references.
_LIVE_CHARACTERS = re.compile(r"[<>&@]|:(?=//)|(?<=www)\.")


def render(document: Document) -> str:
    """For each section: a heading, its note, and tables of its verdicts and its findings."""
    lines: list[str] = []
    for section in document.sections:
        lines += _section_lines(section)
    return "\n".join(lines)


def _section_lines(section: Section) -> Iterator[str]:
    yield f"### {_escape(section.title)}: {section.outcome}"
    yield BLANK_LINE
    if section.note:
        yield _escape(section.note)
        yield BLANK_LINE
    if section.verdicts:
        yield from _table_lines(Table([row.cells for row in section.verdicts], header=VERDICT_HEADER.cells))
    if notes := memory_notes(section.verdicts):
        yield from (MEMORY_TITLE, BLANK_LINE, *(f"- {_escape(note)}" for note in notes), BLANK_LINE)
    if section.findings:
        rows = [
            (finding.severity, finding.rule, place(finding), finding.message, finding.fix)
            for finding in section.findings
        ]
        yield from _table_lines(Table(rows, header=_FINDING_HEADER))


def _table_lines(table: Table) -> Iterator[str]:
    yield _row(table.header)
    yield _row(["---"] * len(table.header))
    for row in table.rows:
        yield _row(_escape(cell) for cell in row)
    yield BLANK_LINE


def _row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def _escape(text: str) -> str:
    """Markdown that renders as exactly this text, with no link, image, tag or mention."""
    escaped = _PUNCTUATION.sub(r"\\\g<0>", printable(text))
    return _LIVE_CHARACTERS.sub(lambda match: f"&#{ord(match[0])};", escaped)
