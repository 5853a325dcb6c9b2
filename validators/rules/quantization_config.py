"""Compare what the config says with what the tensors are."""

from collections.abc import Iterator, Mapping

import numpy as np

from gptqkit.formats.architectures import roles
from gptqkit.formats.config import CONFIG
from gptqkit.formats.containers.weight_files import PICKLE_SUFFIXES
from gptqkit.formats.faults import Fault
from gptqkit.formats.layouts.gptq_config import dense_modules
from gptqkit.formats.layouts.prepacked import METHOD, entry_for
from gptqkit.formats.layouts.rules import CONFIG_TENSOR_MISMATCH, G_IDX_INVALID
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.quantization_config import Scheme
from gptqkit.formats.rule import FIX_BY_RELABELLING, FIX_FOR_ENGINE, Cure, Rule, Topic
from gptqkit.formats.survey import Survey
from gptqkit.validators.rules.architecture import LM_HEAD_TIE
from gptqkit.validators.rules.subject import Subject

FILE_LAYOUT = Rule(
    "file-layout",
    "warning",
    Topic.FILES,
    explanation="The weights are a pickle or have a custom name. transformers looks only for its own names.",
    fix="`gptqkit convert SRC DST --to gptq` writes model.safetensors.",
    cured_by=Cure.ANY_CONVERSION,
)
METADATA_MISSING = Rule(
    "metadata-missing",
    "warning",
    Topic.FILES,
    explanation='A safetensors header lacks `format: "pt"`, on which transformers 4 fails.',
    fix="`gptqkit convert SRC DST --to gptq` adds it.",
    cured_by=Cure.ANY_CONVERSION,
)
CONFIG_MISSING = Rule(
    "config-missing",
    "error",
    Topic.CONFIG,
    explanation="There is no config.json, so no engine knows what model the tensors belong to.",
    fix="Copy config.json and the tokenizer from the model that was quantized.",
)
CONFIG_LOCATION = Rule(
    "config-location",
    "warning",
    Topic.CONFIG,
    explanation="The quantization settings are not in config.json, the only place where most engines look.",
    fix=FIX_BY_RELABELLING,
    cured_by=Cure.ANY_CONVERSION,
)
MODULE_LIST_MISMATCH = Rule(
    "module-list-mismatch",
    "error",
    Topic.CONFIG,
    explanation="The config says that a packed module is dense, or the reverse. Loaders then skip its weights.",
    fix=FIX_BY_RELABELLING,
)
MODULE_UNLISTED = Rule(
    "module-unlisted",
    "warning",
    Topic.CONFIG,
    explanation=(
        "A kind of module is dense in every layer, and the config does not say so. Some loaders expect it packed."
    ),
    fix=FIX_BY_RELABELLING,
    cured_by=Cure.ANY_CONVERSION,
)
DYNAMIC_RULES = Rule(
    "dynamic-rules",
    "warning",
    Topic.CONFIG,
    explanation=(
        "`dynamic` gives a module different settings in vLLM, which matches fused names in file order, than in"
        " GPTQModel, which matches stored names with exclusions first."
    ),
    fix=FIX_BY_RELABELLING,
    cured_by=Cure.ANY_CONVERSION,
)
DESC_ACT_NEEDLESS = Rule(
    "desc-act-needless",
    "warning",
    Topic.PACKED_VALUES,
    explanation="`desc_act` is true, but the rows are in order. vLLM from 0.30 and lmdeploy refuse the flag.",
    fix="`gptqkit convert SRC DST --to gptq` clears it. If g_idx was regenerated, the true order is lost.",
    cured_by=Cure.ANY_CONVERSION,
)
FUSED_MIXED = Rule(
    "fused-mixed",
    "warning",
    Topic.PACKED_VALUES,
    explanation="Modules that engines join into one layer differ in bits, group size, packing or g_idx.",
    fix=FIX_FOR_ENGINE,
    cured_by=Cure.CONVERSION_FOR_AN_ENGINE,
)
EXPERT_UNQUANTIZED = Rule(
    "expert-unquantized",
    "warning",
    Topic.ARCHITECTURE,
    explanation="Some experts of a layer are dense and others packed. Fused expert kernels need them alike.",
    fix=FIX_FOR_ENGINE,
    cured_by=Cure.CONVERSION_FOR_AN_ENGINE,
)


_TRULY_ASYMMETRIC = 0.2  # a smaller share of odd zero points is damage to a symmetric layer
_SAME_HESSIAN = 0.25  # two runs of a quantizer on one input may order near-ties differently, but no more


def check_files(subject: Subject) -> Iterator[Fault]:
    model = subject.model
    if CONFIG not in model.folder.files:
        yield Fault(CONFIG_MISSING, "There is no config.json.", CONFIG)
    if model.layout.name == "turbomind":
        return
    if model.linears and not model.quantization.copies:
        message = "The tensors are packed, but no config has quantization settings."
        yield Fault(CONFIG_TENSOR_MISMATCH, message, CONFIG, config_only=True)
    elif model.quantization.copies and CONFIG not in model.quantization.copies:
        yield Fault(CONFIG_LOCATION, "config.json has no `quantization_config`.", model.quantization.file)
    if model.layout.name != "dense" and model.complete and not model.linears and not model.unreadable:
        message = f"The config says {model.layout.name}, but no module is packed."
        yield Fault(CONFIG_TENSOR_MISMATCH, message, model.quantization.file, fix="Remove the quantization settings.")
    for name, metadata in model.weight_files.items():
        if name.endswith(PICKLE_SUFFIXES):
            yield Fault(FILE_LAYOUT, "The weights are a pickle.", name)
        elif "format" not in metadata:
            yield Fault(METADATA_MISSING, "The header has no `format` entry.", name)
    if not has_standard_names(model) and not any(name.endswith(PICKLE_SUFFIXES) for name in model.weight_files):
        first = next(iter(model.weight_files))
        yield Fault(FILE_LAYOUT, "It is not named model.safetensors, and no index names it.", first)


def has_standard_names(model: Model) -> bool:
    usual = {"model.safetensors", "pytorch_model.bin"}
    indexed = any(f"{name}.index.json" in model.folder.files for name in usual)
    return indexed or not model.weight_files or not usual.isdisjoint(model.weight_files)


def check_label(subject: Subject) -> Iterator[Fault]:
    model, surveys = subject.model, None if subject.options.headers_only else subject.surveys
    label = model.quantization
    if model.layout.name in ("turbomind", "dense") or not label.copies:
        return
    if label.method == METHOD:
        for module in dense_modules(model):
            if entry_for(label.settings, module):
                yield Fault(MODULE_LIST_MISMATCH, "The config says that this module is packed.", label.file, module)
        return
    schemes = {name: label.scheme(name) for name in model.linears}
    for name, linear in model.linears.items():
        yield from _check_module(model, linear, schemes[name])
    yield from _check_dense_modules(model)
    if label.settings.get("dynamic"):
        yield from _check_dynamic(model, schemes)
    declared = {name: scheme for name, scheme in schemes.items() if scheme}
    yield from _check_desc_act(model, declared, surveyed=surveys is not None)
    if surveys is not None:
        yield from _check_sym(model, declared, surveys)


def _mismatch(
    model: Model, linear: Linear, scheme: Scheme, key: str, true: object, part: str, curable: bool = True
) -> Fault:
    stated, true = (str(value).lower() for value in (getattr(scheme, key), true))
    where = f"{scheme.origin} of {model.quantization.file}" if scheme.origin else model.quantization.file
    message = f"`{key}` is {stated} in {where}, but the tensors imply {true}."
    return linear.fault(CONFIG_TENSOR_MISMATCH, message, part, config_only=curable)


def _check_module(model: Model, linear: Linear, scheme: Scheme | None) -> Iterator[Fault]:
    label, spec = model.quantization, linear.spec
    if roles.is_head(linear.name) and model.layout.name != "compressed-tensors":
        if not label.settings.get("lm_head"):
            fix = "Set `lm_head` to true, as `gptqkit convert SRC DST --to gptq` does."
            yield linear.fault(LM_HEAD_TIE, "The head is packed, but `lm_head` is not true.", fix=fix, config_only=True)
    elif scheme is None or label.listed(linear.name) is False:
        key = (
            "module list"
            if scheme
            else "`ignore` or `targets`"
            if model.layout.name == "compressed-tensors"
            else "`dynamic`"
        )
        message = f"The module is packed, but by the {key} of {label.file} it is dense."
        yield linear.fault(MODULE_LIST_MISMATCH, message, config_only=True)
    if scheme is None:
        return
    if scheme.bits not in (None, spec.bits):
        yield _mismatch(model, linear, scheme, "bits", spec.bits, "codes")
    if scheme.group_size not in (None, spec.group_size):
        yield _mismatch(model, linear, scheme, "group_size", spec.group_size, "scales")
    words = label.settings.get("pack_dtype", "int32")
    if words.removeprefix("torch.") != f"int{spec.word_bits}":
        message = f"`pack_dtype` is {words} in {label.file}, but the tensors are int{spec.word_bits}."
        yield linear.fault(CONFIG_TENSOR_MISMATCH, message, config_only=True)


def _check_dense_modules(model: Model) -> Iterator[Fault]:
    label = model.quantization
    if label.settings.get("lm_head") and not any(map(roles.is_head, [*model.linears, *model.unreadable])):
        fix = "Set `lm_head` to false, as `gptqkit convert SRC DST --to gptq` does."
        yield Fault(
            LM_HEAD_TIE, "`lm_head` is true, but the head is not packed.", label.file, fix=fix, config_only=True
        )
    packed_kinds = {roles.wildcard(name) for name in model.linears}
    stacks = {kind.partition("*")[0] for kind in packed_kinds}
    layers = model.config.layers
    for module in dense_modules(model):
        kind = roles.wildcard(module)
        stack = kind.partition("*")[0]
        is_draft = layers is not None and int(module[len(stack) :].partition(".")[0]) >= layers
        # Vision towers and draft layers normally stay dense without a word.
        if stack not in stacks or is_draft or label.scheme(module) is None or label.listed(module) is False:
            continue
        file, name = model.tensors[f"{module}.weight"].file, f"{module}.weight"
        if kind in packed_kinds:
            message = f"The module is dense, but by {label.file} it is packed like its neighbours."
            yield Fault(MODULE_LIST_MISMATCH, message, file, name, config_only=True)
        elif roles.split_of(module) != "none":
            yield Fault(MODULE_UNLISTED, f"The module is dense, and {label.file} does not exclude it.", file, name)


def _check_dynamic(model: Model, schemes: Mapping[str, Scheme | None]) -> Iterator[Fault]:
    for served, (first, *_) in roles.group_by_served_name(model.linears).items():
        rule, own = model.quantization.dynamic_rule(served, exclusions_first=False), schemes[first]
        seen = rule[1] if rule else model.quantization.base
        if own and (seen is None or seen[:3] != own[:3]):
            message = f"vLLM matches `dynamic` against {served}, and so misses this module's settings."
            yield model.linears[first].fault(DYNAMIC_RULES, message)


def _check_desc_act(model: Model, schemes: Mapping[str, Scheme], surveyed: bool) -> Iterator[Fault]:
    label = model.quantization
    with_g_idx = {name for name in schemes if model.linears[name].places("g_idx")}
    any_shuffled = surveyed and any(model.linears[name].spec.act_order for name in with_g_idx)
    for name, scheme in schemes.items():
        linear = model.linears[name]
        if linear.spec.groups == 1:
            continue
        if name not in with_g_idx:
            if scheme.desc_act and not label.static_groups:
                message = "`desc_act` is true and the module has no g_idx, so the order of its rows is lost."
                fix = "Download it again. If its rows are known to be in order, give --ignore g-idx-invalid."
                yield linear.fault(G_IDX_INVALID, message, fix=fix)
        elif not surveyed or not linear.spec.full_groups:
            continue
        elif linear.spec.act_order and scheme.desc_act is False:
            yield _mismatch(model, linear, scheme, "desc_act", True, "g_idx")
        elif scheme.desc_act and not linear.spec.act_order and not (any_shuffled and label.written_by_us):
            yield linear.fault(DESC_ACT_NEEDLESS, "`desc_act` is true, but g_idx is in order.", "g_idx")


def _check_sym(model: Model, schemes: Mapping[str, Scheme], surveys: Mapping[str, Survey]) -> Iterator[Fault]:
    claimed = {name: surveys[name].zeros for name, scheme in schemes.items() if scheme.sym and name in surveys}
    mislabelled = all(
        found and found.lowest != found.highest and found.off_centre > _TRULY_ASYMMETRIC for found in claimed.values()
    )
    for name, found in claimed.items():
        linear = model.linears[name]
        if mislabelled:
            yield _mismatch(model, linear, schemes[name], "sym", False, "zeros")
        elif found and found.off_centre:
            message = f"`sym` is true, but {found.off_centre:.2%} of the zero points are not {linear.spec.midpoint}."
            fix = "The zero points look damaged: download it again. To keep them, give --ignore config-tensor-mismatch."
            yield linear.fault(CONFIG_TENSOR_MISMATCH, message, "zeros", fix=fix)


def check_fused_sets(subject: Subject) -> Iterator[Fault]:
    model = subject.model
    dense = dense_modules(model)
    for served, members in roles.group_by_served_name([*model.linears, *dense]).items():
        packed = [model.linears[name] for name in members if name in model.linears]
        if packed and len(packed) < len(members):
            rule = EXPERT_UNQUANTIZED if roles.expert_of(members[0]) else FUSED_MIXED
            for name in members:
                if name not in model.linears:
                    message = f"It is dense, but other parts of {served} are packed."
                    yield Fault(rule, message, model.tensors[f"{name}.weight"].file, f"{name}.weight")
        for linear in packed[1:]:
            own, first = ((each.spec.bits, each.spec.group_size) for each in (linear, packed[0]))
            if own != first:
                message = f"Its bits and group size are {own}, but {packed[0].name} has {first}."
                yield linear.fault(FUSED_MIXED, message)
    yield from _check_shared_order(model)


def orders_disagree(model: Model) -> Iterator[tuple[Linear, Linear]]:
    leaders: dict[tuple[str, int], Linear] = {}
    for name, linear in model.linears.items():
        first = leaders.setdefault((roles.fused_name(name), linear.spec.group_size), linear)
        if linear.order != first.order and linear.spec.inputs == first.spec.inputs:
            yield linear, first


def _check_shared_order(model: Model) -> Iterator[Fault]:
    # These order the rows by their input alone, which the parts of a fused layer share.
    always_shares = (
        model.quantization.producer.name in ("gptqmodel", "auto-gptq") and not model.quantization.written_by_us
    )
    for linear, first in orders_disagree(model):
        share = float(np.mean(linear.groups().g_idx != first.groups().g_idx))
        message = f"Its g_idx differs from that of {first.name} in {share:.0%} of the rows, though they share an input."
        rule = G_IDX_INVALID if always_shares and share > _SAME_HESSIAN else FUSED_MIXED
        yield linear.fault(rule, message, "g_idx")


CHECKS = (check_files, check_label, check_fused_sets)
