"""Compare each packed module with its declared `bits`, `group_size`, `pack_dtype`, `desc_act` and `sym`."""

from collections.abc import Iterator, Mapping

from gptqkit.formats.faults import Fault
from gptqkit.formats.layouts.rules import CONFIG_TENSOR_MISMATCH, G_IDX_INVALID
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.quantization_schemes import Scheme
from gptqkit.formats.rule import Cure, Rule, Topic
from gptqkit.formats.survey import ZeroSurvey
from gptqkit.validators.rules.subject import Subject

DESC_ACT_NEEDLESS = Rule(
    "desc-act-needless",
    "warning",
    Topic.PACKED_VALUES,
    explanation="`desc_act` is true, which says that the rows were quantized out of order, but they are in order.",
    why=(
        "With act-order (`desc_act: true`), each group of weights that shares a scale is made of scattered rows, and"
        " the tensor g_idx says which. lmdeploy, and vLLM from 0.30, cannot run that and refuse any model with the"
        " flag. Here g_idx lists the rows in plain order, so the flag only keeps those engines away."
    ),
    example=(
        "A model is quantized with both `desc_act` and `static_groups`, which keeps each group's rows together. vLLM"
        " refuses it, though it could run these tensors."
    ),
    fix="`gptqkit convert SRC DST --to gptq` clears `desc_act`. If g_idx was regenerated, the true order is lost.",
    cured_by=Cure.ANY_CONVERSION,
)

# A smaller share of zero points off the midpoint is damage to a symmetric module.
_TRULY_ASYMMETRIC_SHARE = 0.2
# The stored part that shows each setting's true value, where its fault is placed.
_SHOWN_BY = {"bits": "codes", "group_size": "scales", "desc_act": "g_idx", "sym": "zeros"}


def check_packing(model: Model, linear: Linear, scheme: Scheme) -> Iterator[Fault]:
    """Check the settings that a module's shapes and dtypes show."""
    spec = linear.spec
    if scheme.bits not in (None, spec.bits):
        yield _wrong_setting(model, linear, scheme, "bits", spec.bits)
    if scheme.group_size not in (None, spec.group_size):
        yield _wrong_setting(model, linear, scheme, "group_size", spec.group_size)

    stated = model.quantization.settings.get("pack_dtype", "int32")
    found = f"int{spec.word_bits}"
    if stated.removeprefix("torch.") != found:
        message = f"`pack_dtype` is {stated} in {model.quantization.file}, but the tensors are {found}."
        data = {"stated": stated, "found": found}
        yield linear.fault(CONFIG_TENSOR_MISMATCH, message, config_only=True, cause="pack_dtype", data=data)


def check_desc_act(subject: Subject, schemes: Mapping[str, Scheme]) -> Iterator[Fault]:
    """Compare `desc_act` with the order of each module's rows."""
    model = subject.model
    quantization = model.quantization
    surveyed = not subject.options.headers_only
    schemes = {
        name: scheme for name, scheme in schemes.items() if scheme.desc_act or model.linears[name].spec.act_order
    }
    with_g_idx = {name for name in schemes if model.linears[name].places("g_idx")}
    # gptqkit writes one flag for the whole model, and sets it if any module needs it.
    some_shuffled = any(model.linears[name].spec.act_order for name in with_g_idx)
    set_for_other_modules = some_shuffled and quantization.written_by_us

    for name, scheme in schemes.items():
        linear = model.linears[name]
        spec = linear.spec
        if spec.groups == 1:
            continue  # the order of its rows means nothing
        if name not in with_g_idx:
            # Static groups stay in order even under `desc_act`.
            if scheme.desc_act and not quantization.static_groups:
                yield _order_lost(linear)
        elif surveyed and spec.full_groups:
            if spec.act_order and scheme.desc_act is False:
                yield _wrong_setting(model, linear, scheme, "desc_act", True)
            elif scheme.desc_act and not spec.act_order and not set_for_other_modules:
                yield linear.fault(DESC_ACT_NEEDLESS, "`desc_act` is true, but g_idx is in order.", "g_idx")


def _order_lost(linear: Linear) -> Fault:
    message = "`desc_act` is true and the module has no g_idx, so the order of its rows is lost."
    fix = "Download the checkpoint again. If its rows are known to be in order, add `--ignore g-idx-invalid`."
    return linear.fault(G_IDX_INVALID, message, fix=fix, cause="absent")


def check_sym(subject: Subject, schemes: Mapping[str, Scheme]) -> Iterator[Fault]:
    """Check the modules that are declared symmetric.

    If all of them are plainly asymmetric, the config is wrong. Otherwise the odd zero points are damaged.
    """
    model = subject.model
    surveys = subject.surveys
    declared_symmetric = [name for name, scheme in schemes.items() if scheme.sym and name in surveys]
    config_is_wrong = all(_is_truly_asymmetric(surveys[name].zeros) for name in declared_symmetric)
    for name in declared_symmetric:
        linear = model.linears[name]
        zeros = surveys[name].zeros
        if config_is_wrong:
            yield _wrong_setting(model, linear, schemes[name], "sym", False)
        elif zeros and zeros.off_centre:
            yield _damaged_zeros(linear, zeros)


def _is_truly_asymmetric(zeros: ZeroSurvey | None) -> bool:
    if zeros is None or zeros.lowest == zeros.highest:
        return False
    return zeros.off_centre > _TRULY_ASYMMETRIC_SHARE


def _damaged_zeros(linear: Linear, zeros: ZeroSurvey) -> Fault:
    message = f"`sym` is true, but {zeros.off_centre:.2%} of the zero points are not {linear.spec.midpoint}."
    fix = "The zero points look damaged: download them again. To keep them, add `--ignore config-tensor-mismatch`."
    data = {"share": zeros.off_centre}
    return linear.fault(CONFIG_TENSOR_MISMATCH, message, "zeros", fix=fix, cause="damaged zero points", data=data)


def _wrong_setting(model: Model, linear: Linear, scheme: Scheme, key: str, found: int | bool) -> Fault:
    """The fault for a setting that the tensors contradict, and that a new config would cure."""
    stated = getattr(scheme, key)
    where = model.quantization.file
    cause = key
    if scheme.origin:
        where = f"{scheme.origin} of {where}"
        cause = f"{key} for some modules"
    # Lower case spells True and False as JSON does.
    message = f"`{key}` is {str(stated).lower()} in {where}, but the tensors imply {str(found).lower()}."
    data = {"stated": stated, "found": found}
    return linear.fault(CONFIG_TENSOR_MISMATCH, message, _SHOWN_BY[key], config_only=True, cause=cause, data=data)
