"""Choose the powers of two that cure an overflow by moving a factor from an MLP's up projection to its down."""

import math

import numpy as np

from gptqkit.formats.dtypes import Array, rounded, widened
from gptqkit.formats.model import Linear
from gptqkit.validators.probe.exllama_arithmetic import FLOAT16_MAX
from gptqkit.validators.probe.headroom import Sums
from gptqkit.validators.probe.records import Rescale
from gptqkit.validators.rules.subject import Subject

_WANTED_HEADROOM = 4


def choose_rescales(subject: Subject, name: str, sums: Sums) -> list[Rescale]:
    """A rescale for each group of the module that is short of headroom. Empty if no rescale can help.

    Each exponent is the nearest to the wanted one that costs no scale a bit. Where even the least that ends the
    overflow would cost some, that one is given, for `convert` to refuse.
    """
    up = _up_projection_of(subject, name)
    if up is None or sums.group_peaks is None or sums.output_overflows:
        return []
    down = subject.model.linears[name].groups()
    feeding = _values_by_channel(subject, up, width=len(down.g_idx))

    def is_exact(group: int, exponent: int) -> bool:
        if not _survives(down.scales[group], exponent):
            return False
        channels = down.g_idx == group
        return all(_survives(values[..., channels], -exponent) for values in feeding)

    rescales = []
    for group in np.flatnonzero(sums.group_peaks > FLOAT16_MAX / _WANTED_HEADROOM).tolist():
        least = _exponent_for(sums.group_peaks[group], headroom=1)
        exponent = _exponent_for(sums.group_peaks[group], _WANTED_HEADROOM)
        while exponent > least and not is_exact(group, exponent):
            exponent -= 1
        if exponent:
            rescales.append(Rescale(name, group, exponent))
    return rescales


def _up_projection_of(subject: Subject, down: str) -> Linear | None:
    """The packed up projection, if `down` ends a gated MLP. Only there does a factor pass through unchanged."""
    if subject.blueprint is None:
        return None
    for mlp in subject.blueprint.mlps:
        if mlp.down == down and mlp.can_rescale:
            return subject.model.linears.get(mlp.feeders[-1])
    return None


def _values_by_channel(subject: Subject, up: Linear, width: int) -> list[Array]:
    """The up projection's scales and any bias, with the hidden channels on the last axis."""
    stored = [up.groups().scales]
    if bias := subject.model.tensors.get(f"{up.name}.bias"):
        stored.append(bias.read())
    return [values[..., -width:] for values in stored]  # the up half of a fused gate_up_proj is its second


def _exponent_for(peak: float, headroom: int) -> int:
    """How often `peak` must be halved to leave this headroom."""
    excess = peak / FLOAT16_MAX
    return max(math.ceil(math.log2(excess * headroom)), 0)


def _survives(values: Array, exponent: int) -> bool:
    """Whether the values' own float type holds them exactly once they are multiplied by 2^exponent."""
    exact = np.ldexp(widened(values).astype(np.float64), exponent)
    return bool((widened(rounded(exact, values.dtype)) == exact).all())
