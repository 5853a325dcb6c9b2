"""Survey a module's scales, zero points and g_idx: a few percent of its bytes, and all that planning needs."""

from typing import NamedTuple

import numpy as np

from gptqkit.formats.dtypes import FLOAT16, Array, magnitude_bits, name_of, non_finite, number_from, rounded, widened
from gptqkit.formats.faults import Fault
from gptqkit.formats.layer import Groups, in_order, is_shuffled
from gptqkit.formats.model import Linear, Model

_FP16_MAX = 65504.0
MINOR_SHARE = 0.01
_ENOUGH_ZEROS = 64


class Survey(NamedTuple):
    """What the checks across modules need from one."""

    off_centre: float = 0.0  # the share of zero points that are not the midpoint
    varied_zeros: bool = False


def survey(model: Model, linear: Linear, rule_was_given: bool, faults: list[Fault]) -> Survey:
    """Check the module, and set its spec from what it really holds."""
    groups = linear.groups()
    _check_scales(model, linear, groups.scales, faults)
    linear.order = _check_order(linear, groups.g_idx, faults)
    if groups.zeros is None:
        if not linear.spec.symmetric:
            linear.spec = linear.spec._replace(symmetric=True)
        return Survey()
    _check_ambiguity(model, linear, groups, rule_was_given, faults)
    spec, zeros = linear.spec, groups.zeros
    low, high = int(zeros.min()), int(zeros.max())
    linear.spec = spec._replace(symmetric=False, zero_at_floor=low == 0, zero_past_top=high == 1 << spec.bits)
    if low == high and zeros.size >= _ENOUGH_ZEROS:
        if abs(low - spec.midpoint) == 1 and model.layout.startswith("gptq"):
            message = (
                f"Every zero point reads as {low}, one off the midpoint: it is stored the other way from the rest."
            )
            faults.append(linear.fault("zero-convention", message, "zeros", fix="Quantize or download it again."))
        elif low <= 1:
            faults.append(linear.fault("bad-payload", f"The zero points are blank: all read as {low}.", "zeros"))
    return Survey(np.count_nonzero(zeros != spec.midpoint) / zeros.size, low != high)


def _check_scales(model: Model, linear: Linear, scales: Array, faults: list[Fault]) -> None:
    magnitudes = magnitude_bits(scales)
    largest = number_from(magnitudes.max(), scales.dtype)
    if not largest < np.inf:
        bad = np.argwhere(non_finite(scales))
        value = float(widened(scales)[tuple(bad[0])])
        message = f"The scale at {bad[0].tolist()} is {'NaN' if np.isnan(value) else value} ({len(bad):,} not finite)."
        faults.append(linear.fault("bad-scales", message, "scales"))
        return
    if largest == 0:
        faults.append(linear.fault("bad-scales", "Every scale is zero, so every weight is.", "scales"))
        return
    problem = None
    if largest * linear.spec.midpoint > _FP16_MAX:
        problem = f"The largest scale is {largest:.4g}, which gives weights beyond float16's range."
    elif scales.dtype != FLOAT16:
        # Half of float16's smallest step, and anything less, rounds to zero.
        floor = magnitude_bits(rounded(np.array([2.0**-25]), scales.dtype))[0]
        lost = np.count_nonzero((magnitudes <= floor) & (magnitudes > 0))
        if lost > MINOR_SHARE * scales.size:
            problem = f"{lost:,} of {scales.size:,} {name_of(scales.dtype)} scales become zero in float16."
    if problem:
        linear.spec = linear.spec._replace(scales_fit_fp16=False)
        faults.append(linear.fault("scale-range" if model.dtype == FLOAT16 else "dtype-mismatch", problem, "scales"))


def _check_order(linear: Linear, g_idx: Array, faults: list[Fault]) -> int | None:
    spec = linear.spec
    if g_idx is in_order(spec.inputs, spec.group_size):
        if spec.act_order:
            linear.spec = spec._replace(act_order=False)
        return None
    shuffled, sizes = is_shuffled(g_idx), np.bincount(g_idx, minlength=spec.groups)
    # g_idx knows the group size better than the shapes do, where the last group is short.
    size = int(sizes[0]) if spec.groups > 1 else spec.group_size
    full = bool((sizes[:-1] == size).all()) and (spec.groups == 1 or 0 < sizes[-1] <= size)
    linear.spec = spec._replace(
        act_order=shuffled or not full, full_groups=full, group_size=size if full else spec.group_size
    )
    if not full:
        group = int(np.flatnonzero(sizes != np.bincount(in_order(spec.inputs, spec.group_size)))[0])
        message = f"Group {group} has {sizes[group]} rows, not {spec.group_size}. Kernels assume that groups are full."
        if not g_idx.any():
            message = f"g_idx is all zeros, but there are {spec.groups} groups. Some engines obey it and some do not."
        faults.append(linear.fault("g-idx-invalid", message, "g_idx"))
    return hash(g_idx.tobytes()) if shuffled else None


def _check_ambiguity(model: Model, linear: Linear, groups: Groups, rule_was_given: bool, faults: list[Fault]) -> None:
    if not groups.all_ones_fields:
        return
    producer = model.quantization.producer.name
    found = f"{groups.all_ones_fields:,} stored zero point(s) are all ones"
    smeared = groups.smeared and producer in ("auto-gptq", None)
    if smeared:
        message = f"{found}, in runs to the ends of their words: the packer overwrote the true values."
        faults.append(linear.fault("zero-wrap", message, "zeros"))
    if not rule_was_given and (smeared or model.zero_rule is None):
        cause = "AutoGPTQ's own loaders read them in two ways" if producer == "auto-gptq" else "the producer is unknown"
        faults.append(linear.fault("zero-rule-needed", f"{found}, and {cause}.", "zeros", fatal=True))
    elif not smeared:
        message = f"{found}. They were read by the rule `{model.zero_rule}`; an engine may use another."
        faults.append(linear.fault("zero-ambiguous", message, "zeros"))
