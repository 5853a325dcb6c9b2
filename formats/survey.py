"""Measure a packed module from its scales, zero points and g_idx.

They are a few percent of its bytes, and all that the rules, the planner and the plugin need. A survey judges nothing
and changes nothing.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gptqkit.formats.dtypes import FLOAT16, Array, magnitude_bits, non_finite, number_from, rounded, widened
from gptqkit.formats.layer import Groups, Spec, in_order, is_shuffled

FLOAT16_MAX = 65504.0
# Half of float16's smallest step, and anything less, rounds to zero.
_VANISHES_IN_FLOAT16 = 2.0**-25
# A sound layer may lose up to this share of its scales to underflow.
MINOR_SHARE = 0.01


class NonFiniteScales(NamedTuple):
    """The first scale that is NaN or infinite, and how many are."""

    position: list[int]
    value: float
    total: int


class ScaleSurvey(NamedTuple):
    """The range of a module's scales, and how it would fare in float16."""

    size: int
    largest: float  # in magnitude
    non_finite: NonFiniteScales | None = None
    overflows_float16: bool = False  # some weight would
    lost_in_float16: int = 0  # scales that would round to zero

    @property
    def fit_float16(self) -> bool:
        return not self.overflows_float16 and self.lost_in_float16 <= MINOR_SHARE * self.size


class UnevenGroup(NamedTuple):
    """The first group that has more or fewer rows than the group size calls for."""

    group: int
    rows: int
    g_idx_is_blank: bool


class OrderSurvey(NamedTuple):
    """What g_idx shows."""

    group_size: int
    digest: int | None = None  # a hash of g_idx if it is shuffled, to compare modules by
    uneven: UnevenGroup | None = None


class ZeroSurvey(NamedTuple):
    """The zero points of an asymmetric module."""

    size: int
    lowest: int
    highest: int
    off_centre: float  # the share that is not the midpoint
    all_ones_fields: int  # v1 fields that readers disagree about
    smeared: bool  # those fields run to the ends of their words


class Survey(NamedTuple):
    """A module's measured spec, with the figures behind it. `zeros` is None if it is symmetric."""

    spec: Spec
    scales: ScaleSurvey
    order: OrderSurvey
    zeros: ZeroSurvey | None


def survey(declared: Spec, groups: Groups) -> Survey:
    """Measure a module. `declared` is the spec that its shapes and the config give."""
    scales = _survey_scales(groups.scales, declared.midpoint)
    order = _survey_order(groups.g_idx, declared)
    zeros = _survey_zeros(groups, declared.midpoint)
    put_together = _with_measured_spec if scales.non_finite else _shared_survey
    return put_together(declared, scales, order, zeros)


def _with_measured_spec(declared: Spec, scales: ScaleSurvey, order: OrderSurvey, zeros: ZeroSurvey | None) -> Survey:
    measured = declared._replace(
        group_size=order.group_size,
        act_order=order.digest is not None or order.uneven is not None,
        full_groups=order.uneven is None,
        symmetric=zeros is None,
        zero_at_floor=zeros is not None and zeros.lowest == 0,
        zero_past_top=zeros is not None and zeros.highest == 1 << declared.bits,
        scales_fit_fp16=scales.fit_float16,
    )
    return Survey(declared if measured == declared else measured, scales, order, zeros)


# Thousands of experts share a few surveys. One with a damaged scale holds a list, and so cannot be a key.
_shared_survey: Callable[..., Survey] = lru_cache(maxsize=4096)(_with_measured_spec)


def _survey_scales(scales: Array, midpoint: int) -> ScaleSurvey:
    magnitudes = magnitude_bits(scales)
    largest = number_from(magnitudes.item(magnitudes.argmax()), scales.dtype)  # max() is slower to start
    if not math.isfinite(largest):
        positions = np.argwhere(non_finite(scales))
        value = float(widened(scales)[tuple(positions[0])])
        return ScaleSurvey(scales.size, largest, NonFiniteScales(positions[0].tolist(), value, len(positions)))
    if largest * midpoint > FLOAT16_MAX:
        return ScaleSurvey(scales.size, largest, overflows_float16=True)
    if scales.dtype == FLOAT16:
        return ScaleSurvey(scales.size, largest)
    floor = magnitude_bits(rounded(np.array([_VANISHES_IN_FLOAT16]), scales.dtype))[0]
    lost = np.count_nonzero((magnitudes > 0) & (magnitudes <= floor))
    return ScaleSurvey(scales.size, largest, lost_in_float16=int(lost))


def _survey_order(g_idx: Array, declared: Spec) -> OrderSurvey:
    usual = in_order(declared.inputs, declared.group_size)
    # Codecs return this very array for rows in order, which spares thousands of experts the work below.
    if g_idx is usual or declared.groups == 1:
        return OrderSurvey(declared.group_size)
    digest = hash(g_idx.tobytes()) if is_shuffled(g_idx) else None
    rows = np.bincount(g_idx, minlength=declared.groups)
    # Where the last group is short, g_idx knows the group size better than the shapes do.
    size = int(rows[0])
    if (rows[:-1] == size).all() and 0 < rows[-1] <= size:
        return OrderSurvey(size, digest)
    group = int(np.flatnonzero(rows != np.bincount(usual))[0])
    return OrderSurvey(declared.group_size, digest, UnevenGroup(group, int(rows[group]), not g_idx.any()))


def _survey_zeros(groups: Groups, midpoint: int) -> ZeroSurvey | None:
    zeros = groups.zeros
    if zeros is None:
        return None
    return ZeroSurvey(
        size=zeros.size,
        lowest=int(zeros.min()),
        highest=int(zeros.max()),
        off_centre=float(np.count_nonzero(zeros != midpoint) / zeros.size),
        all_ones_fields=groups.all_ones_fields,
        smeared=groups.smeared,
    )
