"""Rules about a module's scales, zero points and g_idx."""

import math
from collections.abc import Iterator

from gptqkit.formats.dtypes import FLOAT16, name_of
from gptqkit.formats.faults import Fault
from gptqkit.formats.layouts.rules import G_IDX_INVALID, ZERO_CONVENTION
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.rule import FIX_BY_FETCHING, InEngines, Rule, Topic
from gptqkit.formats.survey import ScaleSurvey, UnevenGroup, ZeroSurvey
from gptqkit.validators.rules.subject import Subject

BAD_SCALES = Rule(
    "bad-scales",
    "error",
    Topic.PACKED_VALUES,
    explanation="Scales are NaN or infinite, or are zero where the codes still hold weights.",
    fix=FIX_BY_FETCHING,
    in_engines=InEngines.MISREAD,
)
SCALE_RANGE = Rule(
    "scale-range",
    "error",
    Topic.PACKED_VALUES,
    explanation="Scales overflow or vanish in the dtype that the config asks engines to serve in.",
    fix='Serve in bfloat16 and set `dtype` to "bfloat16", or quantize again.',
    in_engines=InEngines.MISREAD,
)
DTYPE_MISMATCH = Rule(
    "dtype-mismatch",
    "warning",
    Topic.PACKED_VALUES,
    explanation="The model is meant for one float type, and an engine or kernel would run it in another.",
    fix="Prefer an engine that computes in bfloat16, or check the float16 run with `gptqkit probe`.",
)
BAD_PAYLOAD = Rule(
    "bad-payload",
    "error",
    Topic.PACKED_VALUES,
    explanation=(
        "Codes or zero points are blank or constant, as a failed packer or an unfinished download leaves them."
    ),
    fix=FIX_BY_FETCHING,
    in_engines=InEngines.MISREAD,
)
ZERO_WRAP = Rule(
    "zero-wrap",
    "error",
    Topic.PACKED_VALUES,
    explanation="AutoGPTQ wrote a zero point of 0 as -1, which overwrote the later zero points of the same word.",
    fix=(
        "They cannot be restored: quantize again with GPTQModel. To convert it as it is, give --ignore zero-wrap"
        " and a --zero-rule: plain if it was served with act-order or by vLLM, else wrap."
    ),
    in_engines=InEngines.MISREAD,
)
ZERO_RULE_NEEDED = Rule(
    "zero-rule-needed",
    "error",
    Topic.PACKED_VALUES,
    explanation=(
        "Some v1 zero points are all ones. Readers take that as 0 with a carry, as 0, or as 2^bits, and nothing"
        " says which this file's producer meant."
    ),
    fix="Give --zero-rule: carry for GPTQModel, wrap for AutoGPTQ, or plain to read it as the kernels do.",
    in_engines=InEngines.MISREAD,
)
ZERO_AMBIGUOUS = Rule(
    "zero-ambiguous",
    "warning",
    Topic.PACKED_VALUES,
    explanation="Some v1 zero points are all ones. gptqkit reads them as the producer meant, but engines differ.",
    fix="`gptqkit convert SRC DST --to gptq` writes an equal copy that every reader agrees on.",
)


# So many equal zero points are no chance.
_ENOUGH_ZEROS = 64


def check_surveys(subject: Subject) -> Iterator[Fault]:
    """Judge each module's scales, g_idx and zero points by its survey."""
    for name, survey in subject.surveys.items():
        linear = subject.model.linears[name]
        yield from _check_scales(subject.model, linear, survey.scales)
        if survey.order.uneven:
            yield _uneven_groups(linear, survey.order.uneven)
        if survey.zeros:
            yield from _check_all_ones_fields(subject, linear, survey.zeros)
            yield from _check_constant_zeros(subject.model, linear, survey.zeros)


def _check_scales(model: Model, linear: Linear, scales: ScaleSurvey) -> Iterator[Fault]:
    # Only a float16 model is sure to be served in float16.
    range_rule = SCALE_RANGE if model.dtype == FLOAT16 else DTYPE_MISMATCH
    if bad := scales.non_finite:
        shown = "NaN" if math.isnan(bad.value) else str(bad.value)
        message = f"The scale at {bad.position} is {shown} ({bad.total:,} not finite)."
        yield linear.fault(BAD_SCALES, message, "scales", cause=shown, data={"position": bad.position})
    elif scales.largest == 0:
        yield linear.fault(BAD_SCALES, "Every scale is zero, so every weight is.", "scales", cause="all zero")
    elif scales.overflows_float16:
        message = f"The largest scale is {scales.largest:.4g}, which gives weights beyond float16's range."
        yield linear.fault(range_rule, message, "scales", cause="overflow", data={"largest": scales.largest})
    elif not scales.fit_float16:
        dtype = name_of(linear.spec.scale_dtype)
        message = f"{scales.lost_in_float16:,} of {scales.size:,} {dtype} scales become zero in float16."
        yield linear.fault(range_rule, message, "scales", cause="underflow", data={"lost": scales.lost_in_float16})


def _uneven_groups(linear: Linear, uneven: UnevenGroup) -> Fault:
    spec = linear.spec
    if uneven.g_idx_is_blank:
        message = f"g_idx is all zeros, but there are {spec.groups} groups. Some engines obey it and some do not."
        return linear.fault(G_IDX_INVALID, message, "g_idx", cause="all zero")
    message = (
        f"Group {uneven.group} has {uneven.rows} rows, not {spec.group_size}. Kernels assume that groups are full."
    )
    data = {"group": uneven.group, "rows": uneven.rows}
    return linear.fault(G_IDX_INVALID, message, "g_idx", cause="uneven groups", data=data)


def _check_all_ones_fields(subject: Subject, linear: Linear, zeros: ZeroSurvey) -> Iterator[Fault]:
    """Say how the v1 fields that readers disagree about were read, or that nothing tells how to read them."""
    if not zeros.all_ones_fields:
        return
    model = subject.model
    producer = model.quantization.producer.name
    found = f"{zeros.all_ones_fields:,} stored zero point(s) are all ones"
    data = {"fields": zeros.all_ones_fields, "zero_rule": model.zero_rule}
    # Only AutoGPTQ's packer lets a zero point of 0 overwrite its neighbours.
    smeared = zeros.smeared and producer in ("auto-gptq", None)
    if smeared:
        message = f"{found}, in runs to the ends of their words: the packer overwrote the true values."
        yield linear.fault(ZERO_WRAP, message, "zeros", data=data)
    if subject.options.zero_rule is None and (smeared or model.zero_rule is None):
        why = "AutoGPTQ's own loaders read them in two ways" if producer == "auto-gptq" else "the producer is unknown"
        yield linear.fault(ZERO_RULE_NEEDED, f"{found}, and {why}.", "zeros", fatal=True, data=data)
    elif not smeared:
        message = f"{found}. They were read by the rule `{model.zero_rule}`; an engine may use another."
        yield linear.fault(ZERO_AMBIGUOUS, message, "zeros", data=data)


def _check_constant_zeros(model: Model, linear: Linear, zeros: ZeroSurvey) -> Iterator[Fault]:
    """A quantizer gives every group the midpoint, or each its own zero point. Any other constant is a fault."""
    if zeros.lowest != zeros.highest or zeros.size < _ENOUGH_ZEROS:
        return
    value = zeros.lowest
    if abs(value - linear.spec.midpoint) == 1 and model.layout.is_gptq:
        message = f"Every zero point reads as {value}, one off the midpoint: it is stored the other way from the rest."
        fix = "Quantize or download it again."
        yield linear.fault(ZERO_CONVENTION, message, "zeros", fix=fix, cause="one module", data={"value": value})
    elif value <= 1:  # a stored 0, read as v2 or as v1
        message = f"The zero points are blank: all read as {value}."
        yield linear.fault(BAD_PAYLOAD, message, "zeros", cause="blank zero points", data={"value": value})


CHECKS = (check_surveys,)
