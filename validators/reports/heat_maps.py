"""Arrange one figure for each module in a grid: a row for each layer, and a column for each projection."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_LAYER_DIGITS = 9
# In "model.layers.3.mlp.experts.7.up_proj", the layer is "3", the block "mlp" and the projection "experts.7.up_proj".
_MODULE_IN_A_LAYER = re.compile(rf".*?\.(?P<layer>\d{{1,{_LAYER_DIGITS}}})\.(?P<block>\w+\.)?(?P<projection>.*)")
_EXPERT_NUMBER = re.compile(r"\d+\.")
_NO_LAYER = "other"


@dataclass(frozen=True)
class Measure:
    """What a heat map shows, and how a value is written and shaded."""

    title: str
    meaning: str
    write: Callable[[float], str]
    # 0 is ordinary and 1 alarming. The scale is the same in every report, so that two can be compared.
    heat: Callable[[float], float]


class Position(NamedTuple):
    """A cell's row and column."""

    layer: str
    projection: str


class Cell(NamedTuple):
    """One module's figure. `heat` is from 0 to 1."""

    module: str
    text: str
    heat: float


@dataclass(frozen=True)
class HeatMap:
    """A measure over a model. A layer's experts share their cells, each of which shows the worst of them."""

    measure: Measure
    layers: Sequence[str]
    projections: Sequence[str]
    cells: Mapping[Position, Cell]

    def row(self, layer: str) -> list[Cell | None]:
        """The layer's cell for each projection, or None where it has no such module."""
        return [self.cells.get(Position(layer, projection)) for projection in self.projections]


def arrange(measure: Measure, values: Mapping[str, float | None]) -> HeatMap:
    """Make a heat map of values by module name. None stands for a module that was not measured."""
    cells: dict[Position, Cell] = {}
    for module, value in values.items():
        if value is None:
            continue
        position = _position_of(module)
        heat = _heat_of(measure, value)
        if position not in cells or heat > cells[position].heat:
            cells[position] = Cell(module, measure.write(value), heat)
    layers = sorted({position.layer for position in cells}, key=_layer_order)
    projections = list(dict.fromkeys(position.projection for position in cells))
    return HeatMap(measure, layers, projections, cells)


def _position_of(module: str) -> Position:
    match = _MODULE_IN_A_LAYER.fullmatch(module)
    if not match:
        return Position(_NO_LAYER, module)
    return Position(match["layer"], _EXPERT_NUMBER.sub("", match["projection"]))


def _heat_of(measure: Measure, value: float) -> float:
    if math.isnan(value):
        return 1.0
    return min(max(measure.heat(value), 0.0), 1.0)


def _layer_order(layer: str) -> tuple[bool, str]:
    """Sort layer 2 before layer 10, and the modules outside any layer last."""
    return layer == _NO_LAYER, layer.zfill(_LAYER_DIGITS)
