"""Per-module figures arranged by layer and kind of module."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gptqkit.validators.findings import Report
from gptqkit.validators.validate import ValidateReport


@dataclass(frozen=True)
class Measure:
    title: str
    meaning: str
    shown: Callable[[float], str]
    heat: Callable[[float], float]  # 0 is ordinary and 1 alarming, on a scale fixed for every report


_SCALE_RANGE = Measure(
    "Scale range",
    "The largest scale over the smallest. Darker is wider, up to 100,000.",
    lambda value: f"{value:,.0f}×" if value >= 10 else f"{value:.1f}×",
    lambda value: math.log10(max(value, 1)) / 5,
)
_CODE_USAGE = Measure(
    "Code usage",
    "The entropy of the codes, as a share of their bits. Darker is lower; sound layers lie near 85%.",
    "{:.0%}".format,
    lambda value: (1 - value) / 0.7,
)
_ERROR = Measure(
    "Weight error",
    "Relative to the base model. Darker is larger; scrambled weights give about 140%.",
    "{:.1%}".format,
    lambda value: value,
)
_HEADROOM = Measure(
    "fp16 headroom",
    "How far the kernel's float16 sums could grow. Darker is less; under 1 they overflow.",
    lambda value: f"{value:,.0f}×" if value >= 10 else f"{value:.2g}×",
    lambda value: 1 - math.log10(max(value, 1)) / 3,
)


@dataclass(frozen=True)
class HeatMap:
    """A cell holds a module and its value. Where experts share a cell, it holds the worst."""

    measure: Measure
    layers: list[str]
    kinds: list[str]
    cells: dict[tuple[str, str], tuple[str, float]]


def heat_maps(report: Report, section: int) -> list[HeatMap]:
    figures: dict[Measure, list[tuple[str, float | None]]]
    if isinstance(report, ValidateReport):
        modules = report.checkpoints[section].statistics
        figures = {
            _SCALE_RANGE: [
                (x.module, x.largest_scale / x.smallest_scale if x.smallest_scale else math.inf) for x in modules
            ],
            _CODE_USAGE: [(x.module, x.code_usage) for x in modules],
        }
    else:
        probed = getattr(report, "modules", ())
        figures = {_ERROR: [(x.module, x.error) for x in probed], _HEADROOM: [(x.module, x.headroom) for x in probed]}
    return [found for measure, values in figures.items() if (found := _arrange(measure, values)).cells]


def heat_of(measure: Measure, value: float) -> float:
    return 1.0 if math.isnan(value) else min(max(measure.heat(value), 0.0), 1.0)


def _arrange(measure: Measure, values: Iterable[tuple[str, float | None]]) -> HeatMap:
    cells: dict[tuple[str, str], tuple[str, float]] = {}
    for module, value in values:
        match = re.fullmatch(r".*?\.(\d{1,9})\.(?:\w+\.)?(.*)", module)
        key = (match[1], re.sub(r"\d+\.", "", match[2])) if match else ("other", module)
        if value is not None and (key not in cells or heat_of(measure, value) > heat_of(measure, cells[key][1])):
            cells[key] = module, value
    layers = sorted({layer for layer, _ in cells}, key=lambda layer: (not layer.isdigit(), layer.zfill(9)))
    return HeatMap(measure, layers, list(dict.fromkeys(kind for _, kind in cells)), cells)
