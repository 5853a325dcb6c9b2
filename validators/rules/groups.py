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
    why=(
        "Each weight is rebuilt as scale * (code - zero point), and one scale serves a whole group of weights. A scale"
        " that is NaN or infinite spreads to all of the model's output. A scale of zero erases its group. Loaders check"
        " for neither."
    ),
    example=(
        "The quantizer's arithmetic fails in one module and leaves a NaN scale. The model loads, and answers every"
        ' prompt with "!!!!".'
    ),
    fix=FIX_BY_FETCHING,
    in_engines=InEngines.MISREAD,
)
SCALE_RANGE = Rule(
    "scale-range",
    "error",
    Topic.PACKED_VALUES,
    explanation="The config asks for float16, and some scales are too large or too small for that type.",
    why=(
        "A scale is the step between the values that a group's weights can take. An engine casts the scales to the"
        " float type that it serves in. float16 holds nothing above 65,504 or below about 0.00000006, so weights that"
        " are sound in the file become infinite or zero."
    ),
    example=(
        'Scales of 0.000000001 are stored in float32, and the config\'s `dtype` is "float16". Cast to that, they are'
        " all zero."
    ),
    fix='Serve in bfloat16 and set `dtype` to "bfloat16", or quantize again.',
    in_engines=InEngines.MISREAD,
)
DTYPE_MISMATCH = Rule(
    "dtype-mismatch",
    "warning",
    Topic.PACKED_VALUES,
    explanation="The model is meant for one float type, and an engine or kernel would run it in another.",
    why=(
        "bfloat16 has the range of float32, while float16 holds nothing above 65,504 or below about 0.00000006. Many"
        " GPTQ kernels compute only in float16. A model made for bfloat16 often runs well in them, but it may also"
        " overflow, or lose its smallest scales."
    ),
    example="A bfloat16 model has scales of 0.000000001. They are sound as stored, and zero in a float16 kernel.",
    fix="Prefer an engine that computes in bfloat16. `gptqkit probe SRC` shows whether the activations fit float16.",
)
BAD_PAYLOAD = Rule(
    "bad-payload",
    "error",
    Topic.PACKED_VALUES,
    explanation=(
        "The stored weights (codes) or their zero points are blank or constant, as a failed packer or an unfinished"
        " download leaves them."
    ),
    why=(
        "Real quantized weights vary from one to the next. Thousands of equal ones in a row mean that the data was"
        " never written. The file's size and shapes are still right, so it loads without an error and answers nonsense."
    ),
    example=(
        "A download tool reserves the whole file, fetches it in pieces, and is stopped. A stretch in the middle of"
        " qweight is still zero bytes."
    ),
    fix=FIX_BY_FETCHING,
    in_engines=InEngines.MISREAD,
)
ZERO_WRAP = Rule(
    "zero-wrap",
    "error",
    Topic.PACKED_VALUES,
    explanation="AutoGPTQ wrote a zero point of 0 as -1, which overwrote the later zero points of the same word.",
    why=(
        "A zero point is the code that stands for a weight of zero. GPTQ v1 stores each minus one, eight to a 32-bit"
        " word at 4 bits, so it has no way to store 0. AutoGPTQ wrote -1 there, whose sign bits ran over the zero"
        " points that follow in the word. Those groups now decode with the wrong offset, and the model is quietly less"
        " accurate."
    ),
    example=(
        "In a model with `sym: false`, the third zero point of a word is 0. It and the five after it are all stored as"
        " 15."
    ),
    fix=(
        "The lost zero points cannot be restored, so quantize again with GPTQModel. To keep the model as it is, add"
        " `--ignore zero-wrap --zero-rule plain` if it has act-order or was served by vLLM, and otherwise"
        " `--ignore zero-wrap --zero-rule wrap`."
    ),
    in_engines=InEngines.MISREAD,
)
ZERO_RULE_NEEDED = Rule(
    "zero-rule-needed",
    "error",
    Topic.PACKED_VALUES,
    explanation=(
        "Some stored zero points have every bit set. Loaders read such a value in three ways, and nothing says which"
        " way this file's producer meant."
    ),
    why=(
        "A zero point is the code that stands for a weight of zero. GPTQ v1 stores each minus one, so a loader adds"
        " one, and at 4 bits a stored 15 then no longer fits. It becomes 0 and adds one to its neighbour (`carry`), or"
        " just 0 (`wrap`), or 16 (`plain`). Each gives other weights, and gptqkit does not guess."
    ),
    example=(
        "A 4-bit model with `sym: false` has stored zero points of 15, and its config does not name the tool that made"
        " it."
    ),
    fix=(
        "Add `--zero-rule carry` if GPTQModel made it, `--zero-rule wrap` if AutoGPTQ did, or `--zero-rule plain` to"
        " read it as the kernels do."
    ),
    in_engines=InEngines.MISREAD,
)
ZERO_AMBIGUOUS = Rule(
    "zero-ambiguous",
    "warning",
    Topic.PACKED_VALUES,
    explanation=(
        "Some stored zero points have every bit set. gptqkit reads them as the producer meant, but engines differ."
    ),
    why=(
        "A zero point is the code that stands for a weight of zero. GPTQ v1 stores each minus one, so a loader adds"
        " one, and at 4 bits a stored 15 then no longer fits. Some loaders take it as 0 and others as 16. An engine"
        " that differs from the producer shifts that group's weights by their whole range, and reports nothing."
    ),
    example=(
        "GPTQModel stores a zero point of 0 as 15. A kernel that reads it as 16 makes every weight of that group 16"
        " steps too low."
    ),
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
    found = f"Every bit is set in {zeros.all_ones_fields:,} of the stored zero points"
    data = {"fields": zeros.all_ones_fields, "zero_rule": model.zero_rule}
    # Only AutoGPTQ's packer lets a zero point of 0 overwrite its neighbours.
    smeared = zeros.smeared and producer in ("auto-gptq", None)
    if smeared:
        message = f"{found}, in runs to the ends of their words: the packer overwrote the true values."
        yield linear.fault(ZERO_WRAP, message, "zeros", data=data)
    if subject.options.zero_rule is None and (smeared or model.zero_rule is None):
        why = "AutoGPTQ's own loaders read that in two ways" if producer == "auto-gptq" else "the producer is unknown"
        yield linear.fault(ZERO_RULE_NEEDED, f"{found}, and {why}.", "zeros", fatal=True, data=data)
    elif not smeared:
        message = f"{found}. gptqkit read them as `--zero-rule {model.zero_rule}` does, and an engine may not."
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
