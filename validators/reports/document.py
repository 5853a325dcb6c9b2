"""What a command has to say, in terms that every format can print."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from gptqkit.validators.findings import Finding, Report
from gptqkit.validators.reports import words
from gptqkit.validators.reports.heat_maps import HeatMap


@dataclass(frozen=True)
class Table:
    """Rows of text, all of one length. A list of facts needs no header."""

    rows: Sequence[Sequence[str]]
    header: Sequence[str] = ()


class VerdictRow(NamedTuple):
    """One engine's verdict, as the cells of a table."""

    engine: str
    gpu: str
    tp: str
    status: str
    evidence: str
    kernels: str
    working_tp: str
    reason: str
    memory: str = ""  # a sentence or two, which stand below the table

    @property
    def cells(self) -> Sequence[str]:
        return self[: self._fields.index("memory")]

    @property
    def tone(self) -> str:
        """How a format with colours shows the status."""
        return {"served": "good", "unknown": "neutral"}.get(self.status, "error")


VERDICT_HEADER = VerdictRow("engine", "GPU", "TP", "verdict", "evidence", "kernel", "TP sizes that work", "reason")
MEMORY_TITLE = "Memory of one rank (estimated):"


def memory_notes(rows: Sequence[VerdictRow]) -> list[str]:
    """Each distinct account of a rank's memory, led by the names of its engines where those differ."""
    engines_by_note: dict[str, list[str]] = {}
    for row in rows:
        if row.memory:
            engines_by_note.setdefault(row.memory, []).append(row.engine.partition(" (")[0])
    if len(engines_by_note) == 1 or len({row.engine for row in rows}) == 1:
        return list(engines_by_note)
    return [f"{', '.join(dict.fromkeys(engines))}: {note}" for note, engines in engines_by_note.items()]


@dataclass(frozen=True)
class VerdictTable:
    """The engines' verdicts. With no rows, it prints nothing."""

    rows: Sequence[VerdictRow]


# A string is one line.
Block: TypeAlias = str | Table | VerdictTable
BLANK_LINE = ""


@dataclass(frozen=True, kw_only=True)
class Section:
    """One result, usually one checkpoint's. Its text may come from a checkpoint, so each format escapes all of it."""

    title: str
    ok: bool
    findings: Sequence[Finding]
    # The full account, which the terminal prints after the findings. The other formats print the other fields.
    body: Sequence[Block]
    # The path that the findings' files are relative to. Empty if each gives its whole path.
    root: str = ""
    # One sentence that sums up the result.
    note: str = ""
    verdicts: Sequence[VerdictRow] = ()
    heat_maps: Sequence[HeatMap] = ()

    @property
    def outcome(self) -> str:
        outcome = words.outcome(self.ok, self.findings)
        if words.has_skips(self.findings):
            return f"{outcome}; some checks were skipped"
        return outcome

    def path_of(self, finding: Finding) -> str:
        """The path that a CI system should attach the finding to."""
        if not finding.file:
            return self.root or self.title
        if not self.root:
            return finding.file
        root_is_the_file = self.root == finding.file or self.root.endswith(f"/{finding.file}")
        if root_is_the_file:
            return self.root
        return f"{self.root.rstrip('/')}/{finding.file}"


@dataclass(frozen=True)
class Document:
    """A command's result twice over: the record, which JSON prints whole, and the sections for every other format."""

    record: Report
    sections: Sequence[Section]
