"""Present the result of `validate`."""

import math
from collections.abc import Sequence

from gptqkit.validators.failures import could_not_run
from gptqkit.validators.reports.document import Document, Section, VerdictTable
from gptqkit.validators.reports.heat_maps import HeatMap, Measure, arrange
from gptqkit.validators.reports.words import count, outcome
from gptqkit.validators.scan import ModuleStatistics
from gptqkit.validators.validate import CheckpointResult, ValidateReport
from gptqkit.validators.views.baseline import baseline_summary
from gptqkit.validators.views.parts import verdict_rows

# Where each heat map is darkest.
_WIDEST_SCALE_RANGE = 100_000
_LARGEST_UNUSED_SHARE = 0.7

_SCALE_RANGE = Measure(
    "Scale range",
    f"The largest scale over the smallest. Darker is wider, up to {_WIDEST_SCALE_RANGE:,}.",
    write=lambda ratio: f"{ratio:,.0f}×" if ratio >= 10 else f"{ratio:.1f}×",
    heat=lambda ratio: math.log10(max(ratio, 1)) / math.log10(_WIDEST_SCALE_RANGE),
)
_CODE_USAGE = Measure(
    "Code usage",
    "The entropy of the codes, as a share of their bits. Darker is lower; sound layers lie near 85%.",
    write=lambda share: f"{share:.0%}",
    heat=lambda share: (1 - share) / _LARGEST_UNUSED_SHARE,
)


def present_validate(report: ValidateReport) -> Document:
    """A section for each checkpoint."""
    return Document(report, [_section(result) for result in report.checkpoints])


def _section(result: CheckpointResult) -> Section:
    verdicts = verdict_rows(result.verdicts)
    changes = baseline_summary(result.baseline)
    return Section(
        title=result.source,
        root=result.source,
        ok=result.ok,
        findings=result.findings,
        note=" ".join([*changes, _what_was_skipped(result)]).strip(),
        verdicts=verdicts,
        heat_maps=_heat_maps(result.statistics),
        body=[VerdictTable(verdicts), *changes, _last_line(result)],
    )


def _last_line(result: CheckpointResult) -> str:
    """The outcome and, if the checkpoint could be opened, how much was checked."""
    if not result.layout and could_not_run(result.findings):
        return f"{result.source}: could not be checked."
    line = f"{result.source}: {outcome(result.ok, result.findings)}."
    if result.layout:
        modules = count(result.modules, "packed module")
        tensors = count(result.tensors, "other tensor")
        line += f" Checked {modules} ({result.layout}) and {tensors}."
    if result.adapter:
        line += f" Checked the adapter {result.adapter} against them."
    if result.skipped:
        line += f" {_what_was_skipped(result)}"
    return line


def _what_was_skipped(result: CheckpointResult) -> str:
    if not result.skipped:
        return ""
    return f"Some checks were skipped: {', '.join(dict.fromkeys(result.skipped))}."


def _heat_maps(statistics: Sequence[ModuleStatistics]) -> list[HeatMap]:
    return [
        arrange(_SCALE_RANGE, {figures.module: _scale_range(figures) for figures in statistics}),
        arrange(_CODE_USAGE, {figures.module: figures.code_usage for figures in statistics}),
    ]


def _scale_range(figures: ModuleStatistics) -> float:
    if not figures.smallest_scale:
        return math.inf
    return figures.largest_scale / figures.smallest_scale
