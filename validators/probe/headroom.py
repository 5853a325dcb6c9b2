"""Measure how near real activations bring the exllama kernel's float16 sums to overflow.

Headroom is float16's largest value over the largest sum. Below 1, the sum overflows.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gptqkit.formats.architectures import roles
from gptqkit.formats.dtypes import Array, all_finite
from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.layer import sorting_order
from gptqkit.formats.model import Linear
from gptqkit.validators.audit import Audit
from gptqkit.validators.engines.profile import Profile
from gptqkit.validators.engines.registry import profile_of
from gptqkit.validators.engines.summary import ModelSummary
from gptqkit.validators.engines.target import Target
from gptqkit.validators.probe.exllama_arithmetic import FLOAT16_MAX, RUN_ROWS, emulate, lane_bounds

WARNED_BELOW = 2  # a module with less headroom gets a warning
_EMULATED_BELOW = 8  # a token whose cheap bound leaves less headroom is emulated


@dataclass
class Sums:
    """The unscaled float16 sums of one module, over the tokens seen so far."""

    bound: float = 0.0  # over the tokens that were not emulated
    group_peaks: Array | None = None  # over those that were
    overflows_at: set[int] = field(default_factory=set)  # lengths of prompts
    output_overflows: bool = False  # even the true output does not fit

    @property
    def emulated(self) -> bool:
        """Whether `peak` is an emulated sum, and no mere bound."""
        return self.group_peaks is not None and bool(self.group_peaks.max() >= self.bound)

    @property
    def peak(self) -> float:
        if self.group_peaks is None:
            return self.bound
        return max(self.bound, float(self.group_peaks.max()))

    @property
    def headroom(self) -> float | None:
        return FLOAT16_MAX / self.peak if self.peak else None


class KernelWatch:
    """Follows, through a forward pass, the modules that the target would run on the exllama kernel."""

    def __init__(self, audit: Audit, target: Target) -> None:
        profile = profile_of(target.engine)(ModelSummary(audit.model, audit.blueprint), target)
        self.target = target
        self.most_tokens = profile.exllama_tokens  # for a larger batch, the kernel scales the weights first
        self._sums_by_lane = profile.exllama_sums_by_lane
        self.every_expert = profile.runs_every_expert  # masking does not save it: 0 times inf is NaN
        self.watched = _modules_summed_in_float16(profile)
        self.sums: dict[str, Sums] = {}

    def check_covers(self, lengths: Iterable[int]) -> None:
        """Raise CannotRunError if no prompt is short enough to take the path that can overflow."""
        if self.watched and not any(self.wants(length) for length in lengths):
            message = f"{self.target} sums in float16 up to {self.most_tokens} tokens, and no prompt is that short."
            raise CannotRunError(message, f"Add `--length {self.most_tokens}`.")

    def wants(self, length: int) -> bool:
        return length <= self.most_tokens

    def observe(self, length: int, linear: Linear, inputs: Any, outputs: Any) -> None:
        """Bound each token's sums in one module, and emulate the kernel on the tokens that come close."""
        if linear.name not in self.watched:
            return
        finite = inputs.isfinite().all(dim=1)  # the rest are no fault of the kernel's
        activations = inputs[finite].numpy()
        if not len(activations):
            return
        largest_outputs = outputs[finite].abs().amax(dim=1).numpy()
        order = sorting_order(linear.groups().g_idx) if linear.spec.act_order else None
        bounds = lane_bounds(linear.spec, activations, order)
        at_risk = (bounds > FLOAT16_MAX / _EMULATED_BELOW) | (largest_outputs > FLOAT16_MAX / WARNED_BELOW)

        sums = self.sums.setdefault(linear.name, Sums())
        sums.bound = max(sums.bound, float(bounds[~at_risk].max(initial=0)))
        if not at_risk.any():
            return
        emulation = emulate(linear.layer(), activations[at_risk], self._sums_by_lane)
        if sums.group_peaks is None:
            sums.group_peaks = emulation.group_peaks
        else:
            sums.group_peaks = np.maximum(emulation.group_peaks, sums.group_peaks)
        if not all_finite(emulation.outputs):
            sums.overflows_at.add(length)
            sums.output_overflows |= bool(largest_outputs.max() > FLOAT16_MAX)


def _modules_summed_in_float16(profile: Profile) -> set[str]:
    """The modules that the engine gives to the exllama kernel, at a width that it sums in float16."""
    names = set()
    for name, linear in profile.model.linears.items():
        on_exllama = linear.spec.bits in RUN_ROWS and profile.kernel(name, linear.spec) is Kernel.EXLLAMA
        if on_exllama and not _is_left_unshuffled(linear, profile.target.tp):
            names.add(name)
    return names


def _is_left_unshuffled(linear: Linear, tp: int) -> bool:
    """Whether this is an act-order module split by rows. Those go to a path that scales its weights first."""
    split_by_rows = tp > 1 and roles.split_of(linear.name) == "row" and not roles.expert_of(linear.name)
    return split_by_rows and linear.spec.act_order
