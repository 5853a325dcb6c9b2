"""Plain text, for a terminal."""

from collections.abc import Iterator

from gptqkit.validators.findings import Finding
from gptqkit.validators.reports.document import (
    BLANK_LINE,
    MEMORY_TITLE,
    VERDICT_HEADER,
    Document,
    Section,
    Table,
    VerdictRow,
    VerdictTable,
    memory_notes,
)
from gptqkit.validators.reports.words import place, printable


def render(document: Document) -> str:
    """Each section's findings and then its body, with a blank line between sections."""
    return "\n".join(_section(section) for section in document.sections)


def _section(section: Section) -> str:
    lines: list[str] = []
    for finding in section.findings:
        lines += _finding_lines(finding)
    for block in section.body:
        if isinstance(block, Table):
            lines += _table_lines(block)
        elif isinstance(block, VerdictTable):
            lines += _verdict_lines(block)
        else:
            lines.append(block)
    return "".join(printable(line) + "\n" for line in lines)


def _finding_lines(finding: Finding) -> Iterator[str]:
    yield f"{finding.severity}[{finding.rule}] {place(finding)}".rstrip()
    yield f"  {finding.message}"
    yield f"  fix: {finding.fix}"
    yield BLANK_LINE


def _table_lines(table: Table) -> Iterator[str]:
    """Indent the table, and pad each column to its widest cell."""
    rows = [table.header, *table.rows] if table.header else table.rows
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        yield "  " + "  ".join(padded).rstrip()


def _verdict_lines(verdicts: VerdictTable) -> Iterator[str]:
    if not verdicts.rows:
        return
    rows = [_without_reason(row) for row in verdicts.rows]
    yield from _table_lines(Table(rows, header=_without_reason(VERDICT_HEADER)))
    yield BLANK_LINE
    if notes := memory_notes(verdicts.rows):
        yield from (MEMORY_TITLE, *(f"  {note}" for note in notes), BLANK_LINE)


def _without_reason(row: VerdictRow) -> list[str]:
    """The cells that fit a terminal. A reason is a whole sentence."""
    return [row.engine, row.gpu, row.tp, row.status, row.evidence, row.kernels, row.working_tp]
