"""Any report as a list of results, which is all that the CI formats need to know about it."""

from dataclasses import dataclass

from gptqkit.validators.engines.verdict import Verdict
from gptqkit.validators.findings import Finding, Report
from gptqkit.validators.reports import words
from gptqkit.validators.validate import ValidateReport


@dataclass(frozen=True)
class Section:
    """One checkpoint's result. `root` is the folder that the findings' files are relative to, if they are."""

    title: str
    root: str
    ok: bool
    findings: tuple[Finding, ...]
    verdicts: tuple[Verdict, ...]
    note: str = ""

    @property
    def outcome(self) -> str:
        return words.outcome(self.ok, self.findings)

    def path(self, finding: Finding) -> str:
        if not finding.file or self.root.endswith(f"/{finding.file}") or self.root == finding.file:
            return self.root or self.title
        return f"{self.root.rstrip('/')}/{finding.file}" if self.root else finding.file


def sections(report: Report) -> list[Section]:
    if isinstance(report, ValidateReport):
        return [Section(x.source, x.source, x.ok, x.findings, x.verdicts) for x in report.checkpoints]
    source, proof, verdict = (
        getattr(report, "source", ""),
        getattr(report, "proof", None),
        getattr(report, "verdict", None),
    )
    title = source or " and ".join(filter(None, (getattr(report, side, "") for side in "ab"))) or "gptqkit"
    verdicts = getattr(report, "verdicts", (verdict,) if isinstance(verdict, Verdict) else ())
    note = words.proof_summary(proof) if proof else f"Verdict: {verdict}" if isinstance(verdict, str) else ""
    return [Section(title, source, report.ok, report.findings, verdicts, note)]
