"""A probe's terminal output."""

from collections.abc import Callable, Iterator

from gptqkit.validators.probe.records import ProbeReport, PromptResult, large
from gptqkit.validators.reports import words
from gptqkit.validators.reports.text import finding_lines, lines, table, verdict_table

_MODULES_SHOWN = 5


def _figure(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def _server(result: PromptResult) -> str:
    if result.server_agrees is None:
        return "-"
    gap = "not finite" if result.server_gap is None else f"gap {result.server_gap:.3f}"
    return f"{'agrees' if result.server_agrees else 'departs'} ({result.server_check}, {gap})"


_COLUMNS: dict[str, Callable[[PromptResult], str]] = {
    "tokens": lambda x: str(x.tokens),
    "text": lambda x: x.text,
    "perplexity": lambda x: "-" if x.perplexity is None else large(x.perplexity),
    "repetition": lambda x: _figure(x.repetition, ".0%"),
    "peak activation": lambda x: large(x.peak_activation),
    "first NaN or inf": lambda x: x.first_non_finite or "none",
    "KL": lambda x: _figure(x.kl_divergence, ".3f"),
    "top-1": lambda x: _figure(x.top1_agreement, ".0%"),
    "server": _server,
}


@lines.register
def probe_lines(report: ProbeReport) -> Iterator[str]:
    yield from finding_lines(report.findings)
    if shown := {title: cell for title, cell in _COLUMNS.items() if any(cell(x) != "-" for x in report.prompts)}:
        yield from table(list(shown), [[cell(result) for cell in shown.values()] for result in report.prompts])
        yield ""
    if report.kl_divergence is not None:
        yield f"Against {report.base}: KL {report.kl_divergence:.3f}, top-1 agreement {report.top1_agreement:.1%}."
    if compared := [x for x in report.modules if x.error is not None]:
        compared.sort(key=lambda x: -(x.error or 0))
        rows = [(x.module, _figure(x.error, ".1%"), _figure(x.expected_error, ".1%")) for x in compared]
        yield from table((f"furthest of {len(rows):,} modules", "weight error", "expected"), rows[:_MODULES_SHOWN])
        yield ""
    yield from verdict_table(report.verdicts)
    if watched := [x for x in report.modules if x.headroom is not None]:
        watched.sort(key=lambda x: x.headroom or 0)
        rows = [(x.module, f"{x.headroom:,.2f}x", "emulation" if x.emulated else "lower bound") for x in watched]
        yield from table((f"tightest of {len(rows):,} modules", "headroom", "from"), rows[:_MODULES_SHOWN])
        yield ""
    if report.ok and report.base is None:
        yield "One damaged module can hide in these figures. `--against BASE` checks each."
    yield f"{report.source}: {words.outcome(report.ok, report.findings)}."
    yield f"Verdict: {report.verdict}."
