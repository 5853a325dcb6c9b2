"""Cut a large module into strips, each of which is one run of its stored codes and a layer in its own right.

A strip stays in the processor's cache while it is packed or compared, and the module is never in memory twice.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from gptqkit.formats.dtypes import DType, Shape
from gptqkit.formats.fields import round_up
from gptqkit.formats.layer import ONE_GROUP, Spec

# A module of fewer weights is handled whole.
FEWEST_WEIGHTS = 1 << 23
STRIP_WEIGHTS = 1 << 21
# The pattern of every layout repeats within so many inputs, and within so many outputs.
_PERIOD = 256


class Axis(Enum):
    """What the rows of a layout's stored codes run over."""

    INPUTS = auto()
    OUTPUTS = auto()


class Cut(NamedTuple):
    """Where one strip lies. Its inputs are counted in their stored order."""

    inputs: slice
    outputs: slice
    stored_rows: slice
    spec: Spec


def is_large(spec: Spec) -> bool:
    return spec.inputs * spec.outputs >= FEWEST_WEIGHTS


def cut_up(spec: Spec, axis: Axis, outline: Callable[[Spec], Mapping[str, tuple[DType, Shape]]]) -> list[Cut]:
    """The module's strips. There are none if it is small, or if its tensors are not simply theirs, stacked."""
    if not is_large(spec):
        return []
    cuts = []
    stored_row = 0
    for run in _runs(spec, axis):
        inputs = run if axis is Axis.INPUTS else slice(0, spec.inputs)
        outputs = run if axis is Axis.OUTPUTS else slice(0, spec.outputs)
        own_spec = spec._replace(inputs=inputs.stop - inputs.start, outputs=outputs.stop - outputs.start)
        _, (rows, _) = outline(own_spec)["codes"]
        cuts.append(Cut(inputs, outputs, slice(stored_row, stored_row + rows), own_spec))
        stored_row += rows

    pieces = [outline(cut.spec) for cut in cuts]
    for part, (_, shape) in outline(spec).items():
        if not _make_up(shape, [piece[part][1] for piece in pieces]):
            return []  # a layout may pad a strip otherwise than the whole
    return cuts if len(cuts) > 1 else []


def _runs(spec: Spec, axis: Axis) -> list[slice]:
    """Even runs of the axis. The last also takes what is left over."""
    unit = _PERIOD
    if axis is Axis.OUTPUTS:
        length, breadth = spec.outputs, spec.inputs
    else:
        length, breadth = spec.inputs, spec.outputs
        if spec.group_size != ONE_GROUP:
            unit = math.lcm(_PERIOD, 2 * spec.group_size)  # kernels store a single group differently
    step = round_up(max(STRIP_WEIGHTS // breadth, 1), unit)
    starts = range(0, max(length - step, 0) + 1, step)
    return [slice(start, stop) for start, stop in zip(starts, [*starts[1:], length], strict=True)]


def _make_up(whole: Shape, pieces: Sequence[Shape]) -> bool:
    """Whether the pieces, one below the other, have the whole's shape. A part may also be the same for every strip."""
    if any(piece[1:] != whole[1:] for piece in pieces):
        return False
    return sum(piece[0] for piece in pieces) == whole[0] or all(piece == whole for piece in pieces)
