"""How near real activations bring an engine's kernel to overflow, and the rescale that would cure it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gptqkit.formats.architectures import roles
from gptqkit.formats.dtypes import Array, all_finite, rounded, widened
from gptqkit.formats.faults import CannotRunError, Fault
from gptqkit.formats.layer import sorting_order
from gptqkit.formats.model import Linear
from gptqkit.validators.engines.summary import ModelSummary
from gptqkit.validators.engines.target import Target
from gptqkit.validators.engines.verdict import PROFILES
from gptqkit.validators.probe.exllama_arithmetic import FLOAT16_MAX, RUN_ROWS, emulate, lane_bounds
from gptqkit.validators.probe.records import Rescale, at_lengths
from gptqkit.validators.probe.rules import KERNEL_HEADROOM, KERNEL_OVERFLOW

# Each is a headroom: below it a module is emulated, is warned about, or is not left by a rescale.
_EMULATED_BELOW, _WARNED_BELOW, _RESCALED_TO = 8, 2, 4
_OTHER_KERNEL = "No exact rescale cures this module. Serve it with a kernel that sums in float32, such as Marlin."
_BFLOAT16 = "No rescale cures this. Serve it in bfloat16, on a kernel that has it, such as Marlin."
_WITHIN_ROUNDING = 0.99


@dataclass
class Sums:
    """The unscaled float16 sums of one module."""

    bound: float = 0.0  # over the tokens that were not emulated
    group_peaks: Array | None = None  # over those that were
    overflows_at: set[int] = field(default_factory=set)
    result_overflows: bool = False  # even the true output does not fit

    @property
    def emulated(self) -> bool:
        return self.group_peaks is not None and bool(self.group_peaks.max() >= self.bound)

    @property
    def peak(self) -> float:
        return max(self.bound, 0.0 if self.group_peaks is None else float(self.group_peaks.max()))

    @property
    def headroom(self) -> float | None:
        return FLOAT16_MAX / self.peak if self.peak else None


class KernelWatch:
    """Follows the modules that the target would run on the exllama kernel."""

    def __init__(self, summary: ModelSummary, target: Target) -> None:
        self._case, self._target = summary, target
        self._exllamav2 = target.engine == "exllamav2"
        self._most_tokens = 32 if self._exllamav2 else 50  # past this it scales the weights first
        # Where vLLM runs experts on this kernel, it runs each on every token and then masks: 0 times inf is NaN.
        self.every_expert = not self._exllamav2
        profile = PROFILES[target.engine](summary, target)
        self.watched = {
            name
            for name, linear in summary.model.linears.items()
            if linear.spec.bits in RUN_ROWS
            and profile.kernel(name, linear.spec) == "Exllama"
            and not self._left_unshuffled(linear)
        }
        self.sums: dict[str, Sums] = {}

    def _left_unshuffled(self, linear: Linear) -> bool:
        """An act-order layer that is split by rows goes to another kernel, which scales its weights first."""
        split = self._target.tp > 1 and roles.split_of(linear.name) == "row" and not roles.expert_of(linear.name)
        return split and linear.spec.act_order

    def check_covers(self, lengths: Iterable[int]) -> None:
        if self.watched and not any(map(self.wants, lengths)):
            message = f"{self._target} sums in float16 up to {self._most_tokens} tokens, and no prompt is that short."
            raise CannotRunError(message, f"Add --length {self._most_tokens}.")

    def wants(self, length: int) -> bool:
        return length <= self._most_tokens

    def observe(self, length: int, linear: Linear, activations: Any, results: Any) -> None:
        if linear.name not in self.watched:
            return
        finite = activations.isfinite().all(dim=1)  # the rest are no fault of the kernel's
        inputs, largest_results = activations[finite].numpy(), results[finite].abs().amax(dim=1).numpy()
        if not len(inputs):
            return
        order = sorting_order(linear.groups().g_idx) if linear.spec.act_order else None
        bounds, sums = lane_bounds(linear.spec, inputs, order), self.sums.setdefault(linear.name, Sums())
        at_risk = (bounds > FLOAT16_MAX / _EMULATED_BELOW) | (largest_results > FLOAT16_MAX / _WARNED_BELOW)
        sums.bound = max(sums.bound, float(bounds[~at_risk].max(initial=0)))
        if at_risk.any():
            outputs, peaks = emulate(linear.layer(), inputs[at_risk], self._exllamav2)
            sums.group_peaks = peaks if sums.group_peaks is None else np.maximum(peaks, sums.group_peaks)
            if not all_finite(outputs):
                sums.overflows_at.add(length)
                sums.result_overflows |= bool(largest_results.max() > FLOAT16_MAX)

    def conclude(self) -> tuple[list[Fault], list[Rescale]]:
        faults: list[Fault] = []
        rescales: list[Rescale] = []
        for name, sums in self.sums.items():
            if not sums.overflows_at and sums.peak <= FLOAT16_MAX / _WARNED_BELOW:
                continue
            linear, cure = self._case.model.linears[name], list(self._cure(name, sums))
            rescales += cure
            kernel = f"The exllama kernel of {self._target} on {self._target.gpu.name}"
            reach = f"its unscaled sums reach {sums.peak:,.0f}, and float16 ends at {FLOAT16_MAX:,.0f}"
            if sums.result_overflows or (sums.overflows_at and sums.peak <= FLOAT16_MAX * _WITHIN_ROUNDING):
                message = f"{kernel} overflows in {name} {at_lengths(sums.overflows_at)}: its output passes float16."
                faults.append(linear.fault(KERNEL_OVERFLOW, message, fix=_BFLOAT16))
            elif sums.overflows_at:
                message = f"{kernel} overflows in {name} {at_lengths(sums.overflows_at)}: {reach}."
                message += f" Batches of over {self._most_tokens} tokens take another path."
                faults.append(linear.fault(KERNEL_OVERFLOW, message, fix=None if cure else _OTHER_KERNEL))
            else:
                faults.append(linear.fault(KERNEL_HEADROOM, f"{kernel} is close to overflow in {name}: {reach}."))
        return faults, rescales

    def _cure(self, name: str, sums: Sums) -> Iterator[Rescale]:
        """For each group, the exponent nearest to the wanted one that costs no scale a bit.

        Where even the least that ends the overflow would cost some, that one is given, for `convert` to refuse.
        """
        model, mlps = self._case.model, self._case.blueprint.mlps if self._case.blueprint else []
        up = next((model.linears.get(mlp.feeders[-1]) for mlp in mlps if mlp.down == name and mlp.gated), None)
        if up is None or sums.group_peaks is None or sums.result_overflows:
            return
        down, bias = model.linears[name].groups(), model.tensors.get(f"{up.name}.bias")
        # The up half of a fused gate_up_proj is its second.
        feeding = [values[..., -len(down.g_idx) :] for values in (up.groups().scales, *([bias.read()] if bias else []))]
        for group in np.flatnonzero(sums.group_peaks > FLOAT16_MAX / _RESCALED_TO).tolist():
            excess = sums.group_peaks[group] / FLOAT16_MAX
            least, wanted = (max(math.ceil(math.log2(excess * room)), 0) for room in (1, _RESCALED_TO))
            exact = (
                exponent
                for exponent in range(wanted, least, -1)
                if _survives(down.scales[group], exponent)
                and all(_survives(values[..., down.g_idx == group], -exponent) for values in feeding)
            )
            if exponent := next(exact, least):
                yield Rescale(name, group, exponent)


def _survives(values: Array, exponent: int) -> bool:
    exact = np.ldexp(widened(values).astype(np.float64), exponent)
    return bool((widened(rounded(exact, values.dtype)) == exact).all())
