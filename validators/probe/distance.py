"""A weight's distance from the base model's, and the distance that rounding to its codes explains."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gptqkit.formats.dtypes import widened
from gptqkit.formats.faults import Fault
from gptqkit.formats.model import Linear
from gptqkit.validators.probe.parameters import StoredWeight
from gptqkit.validators.probe.rules import WEIGHT_ERROR

_UNRELATED = 1.0  # all zeros are this far off; scrambled weights are at 1.2 to 1.4


@dataclass(frozen=True)
class Distance:
    """One weight's error, relative to the size of the base's."""

    weight: StoredWeight
    error: float
    expected: float | None  # None for a tensor that is stored dense: nothing says how it was rounded
    dense_limit: float = _UNRELATED  # the bound where nothing is expected

    def too_far(self, max_ratio: float) -> bool:
        """Whether the error is more than `max_ratio` times the expected one, or is not finite."""
        limit = self.dense_limit
        if self.expected is not None:
            # At 2 bits, a few times the expected error is more than scrambling gives.
            limit = min(max_ratio * self.expected, math.hypot(_UNRELATED, self.expected))
        return not self.error < limit

    def as_fault(self) -> Fault:
        """The fault of a weight that is too far."""
        name = self.weight.name
        linear = self.weight.linear
        how_far = f"{name} is {self.error:.1%} away from the base's weights"
        if not math.isfinite(self.error):
            cause = "not finite"
            message = f"{name} has weights that are not finite."
        elif linear:
            cause = "beyond rounding"
            message = f"{how_far}, where its {linear.spec.bits}-bit codes explain {self.expected:.1%}."
        else:
            cause = "not quantized"
            message = f"{how_far}, though it is not quantized."
        data = {"error": self.error, "expected": self.expected}
        if linear:
            return linear.fault(WEIGHT_ERROR, message, cause=cause, data=data)
        return Fault(WEIGHT_ERROR, message, self.weight.tensor.file, name, cause=cause, data=data)


def frobenius_norm(matrix: Any) -> float:
    """Summed by rows first, since one long float32 sum loses digits."""
    return float(matrix.norm(dim=1).double().norm())


def relative_error(ours: Any, theirs: Any) -> float:
    """The size of the difference over that of the base's matrix, or over ours if the base's is all zeros."""
    difference = frobenius_norm(ours - theirs)
    if difference == 0:
        return 0.0
    return difference / (frobenius_norm(theirs) or frobenius_norm(ours))


def mean_square_step(linear: Linear) -> float:
    """The mean square of the distance between neighbouring codes, which is a group's scale."""
    return float(np.square(widened(linear.groups().scales), dtype=np.float64).mean())


def rounding_noise(square_step: float, matrix: Any) -> float:
    """The square of the relative error that rounding `matrix` to steps of this mean square gives."""
    variance = square_step / 12  # of an error that is uniform within one step
    energy = frobenius_norm(matrix) ** 2 or math.inf
    return variance * int(matrix.numel()) / energy
