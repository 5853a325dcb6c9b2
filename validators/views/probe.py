"""Present the result of `probe`."""

import math
from collections.abc import Iterator, Sequence

from gptqkit.validators.probe.records import ModuleResult, ProbeReport, PromptResult, large
from gptqkit.validators.reports.document import BLANK_LINE, Block, Document, Section, Table, VerdictTable
from gptqkit.validators.reports.heat_maps import Measure, arrange
from gptqkit.validators.reports.words import outcome
from gptqkit.validators.views.parts import verdict_rows

_MODULES_SHOWN = 5
_NOT_MEASURED = "-"
# Where the heat map of headroom is palest.
_AMPLE_HEADROOM = 1000

_WEIGHT_ERROR = Measure(
    "Weight error",
    "Relative to the base model. Darker is larger; scrambled weights give about 140%.",
    write=lambda error: f"{error:.1%}",
    heat=lambda error: error,
)
_HEADROOM = Measure(
    "fp16 headroom",
    "How far the kernel's float16 sums could grow. Darker is less; under 1 they overflow.",
    write=lambda ratio: f"{ratio:,.0f}×" if ratio >= 10 else f"{ratio:.2g}×",
    heat=lambda ratio: 1 - math.log10(max(ratio, 1)) / math.log10(_AMPLE_HEADROOM),
)


def present_probe(report: ProbeReport) -> Document:
    """One section: the figures for each prompt, the modules that stand out, and the verdict."""
    section = Section(
        title=report.source,
        root=report.source,
        ok=report.ok,
        findings=report.findings,
        note=f"Verdict: {report.verdict}",
        verdicts=verdict_rows(report.verdicts),
        heat_maps=[
            arrange(_WEIGHT_ERROR, {result.module: result.error for result in report.modules}),
            arrange(_HEADROOM, {result.module: result.headroom for result in report.modules}),
        ],
        body=list(_body(report)),
    )
    return Document(report, [section])


def _body(report: ProbeReport) -> Iterator[Block]:
    yield from _prompt_table(report.prompts)
    if report.kl_divergence is not None:
        yield f"Against {report.base}: KL {report.kl_divergence:.3f}, top-1 agreement {report.top1_agreement:.1%}."
    yield from _furthest_modules(report.modules)
    yield VerdictTable(verdict_rows(report.verdicts))
    yield from _tightest_modules(report.modules)
    if report.ok and report.base is None:
        yield "One damaged module can hide in these figures. To check each, name the base model with `--against`."
    yield f"{report.source}: {outcome(report.ok, report.findings)}."
    yield f"Verdict: {report.verdict}."


def _prompt_table(prompts: Sequence[PromptResult]) -> Iterator[Block]:
    """A row for each prompt, with only the columns in which something was measured."""
    if not prompts:
        return
    rows = [_prompt_cells(prompt) for prompt in prompts]
    header = [title for title in rows[0] if any(row[title] != _NOT_MEASURED for row in rows)]
    yield Table([[row[title] for title in header] for row in rows], header)
    yield BLANK_LINE


def _prompt_cells(prompt: PromptResult) -> dict[str, str]:
    """One prompt's cells, by their column's title."""
    return {
        "tokens": str(prompt.tokens),
        "text": prompt.text,
        "perplexity": _NOT_MEASURED if prompt.perplexity is None else large(prompt.perplexity),
        "repetition": _figure(prompt.repetition, ".0%"),
        "peak activation": large(prompt.peak_activation),
        "first NaN or inf": prompt.first_non_finite or "none",
        "KL": _figure(prompt.kl_divergence, ".3f"),
        "top-1": _figure(prompt.top1_agreement, ".0%"),
        "server": _server_cell(prompt),
    }


def _server_cell(prompt: PromptResult) -> str:
    if prompt.server_agrees is None:
        return _NOT_MEASURED
    agreement = "agrees" if prompt.server_agrees else "departs"
    gap = "not finite" if prompt.server_gap is None else f"gap {prompt.server_gap:.3f}"
    return f"{agreement} ({prompt.server_check}, {gap})"


def _furthest_modules(modules: Sequence[ModuleResult]) -> Iterator[Block]:
    """The modules whose weights lie furthest from the base's."""
    compared = [result for result in modules if result.error is not None]
    if not compared:
        return
    compared.sort(key=lambda result: -(result.error or 0))
    rows = [
        (result.module, _figure(result.error, ".1%"), _figure(result.expected_error, ".1%"))
        for result in compared[:_MODULES_SHOWN]
    ]
    yield Table(rows, header=(f"furthest of {len(compared):,} modules", "weight error", "expected"))
    yield BLANK_LINE


def _tightest_modules(modules: Sequence[ModuleResult]) -> Iterator[Block]:
    """The modules whose float16 sums come nearest to overflowing."""
    watched = [result for result in modules if result.headroom is not None]
    if not watched:
        return
    watched.sort(key=lambda result: result.headroom or 0)
    rows = [
        (result.module, f"{result.headroom:,.2f}x", "emulation" if result.emulated else "lower bound")
        for result in watched[:_MODULES_SHOWN]
    ]
    yield Table(rows, header=(f"tightest of {len(watched):,} modules", "headroom", "from"))
    yield BLANK_LINE


def _figure(value: float | None, format_spec: str) -> str:
    return _NOT_MEASURED if value is None else format(value, format_spec)
