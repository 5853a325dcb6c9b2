"""Present the result of `explain`."""

from gptqkit.validators.explain import ExplainReport
from gptqkit.validators.reports.document import BLANK_LINE, Document, Section


def present_explain(report: ExplainReport) -> Document:
    """One section, with a paragraph for each rule."""
    lines: list[str] = []
    for rule in report.rules:
        if lines:
            lines.append(BLANK_LINE)
        lines.append(f"{rule.name} ({rule.severity})")
        lines.append(f"  {rule.explanation}")
        lines.append(f"  fix: {rule.fix}")
    return Document(report, [Section(title="gptqkit", ok=report.ok, findings=report.findings, body=lines)])
