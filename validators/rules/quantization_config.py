"""Compare what the config says with what the tensors are."""

from collections.abc import Iterator, Mapping

import numpy as np

from gptqkit.formats.architectures import roles
from gptqkit.formats.config_files import CONFIG
from gptqkit.formats.containers.json_file import as_int
from gptqkit.formats.containers.weight_files import PICKLE_SUFFIXES
from gptqkit.formats.faults import Fault
from gptqkit.formats.layouts.gptq_config import dense_modules
from gptqkit.formats.layouts.prepacked import METHOD, entry_for
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.quantization_config import Scheme
from gptqkit.validators.rules.groups import Survey

_TRULY_ASYMMETRIC = 0.2  # a smaller share of odd zero points is damage to a symmetric layer
_SAME_HESSIAN = 0.25  # two runs of a quantizer on one input may order near-ties differently, but no more


def check_files(model: Model) -> Iterator[Fault]:
    if CONFIG not in model.folder.files:
        yield Fault("config-missing", "There is no config.json.", CONFIG)
    if model.layout == "turbomind":
        return
    if model.linears and not model.quantization.copies:
        message = "The tensors are packed, but no config has quantization settings."
        yield Fault("config-tensor-mismatch", message, CONFIG, config_only=True)
    elif model.quantization.copies and CONFIG not in model.quantization.copies:
        yield Fault("config-location", "config.json has no `quantization_config`.", model.quantization.file)
    if model.layout != "dense" and model.complete and not model.linears and not model.unreadable:
        message = f"The config says {model.layout}, but no module is packed."
        yield Fault("config-tensor-mismatch", message, model.quantization.file, fix="Remove the quantization settings.")
    for name, metadata in model.weight_files.items():
        if name.endswith(PICKLE_SUFFIXES):
            yield Fault("file-layout", "The weights are a pickle.", name)
        elif "format" not in metadata:
            yield Fault("metadata-missing", "The header has no `format` entry.", name)
    if not has_standard_names(model) and not any(name.endswith(PICKLE_SUFFIXES) for name in model.weight_files):
        first = next(iter(model.weight_files))
        yield Fault("file-layout", "It is not named model.safetensors, and no index names it.", first)


def has_standard_names(model: Model) -> bool:
    usual = {"model.safetensors", "pytorch_model.bin"}
    indexed = any(f"{name}.index.json" in model.folder.files for name in usual)
    return indexed or not model.weight_files or not usual.isdisjoint(model.weight_files)


def check_label(model: Model, surveys: Mapping[str, Survey] | None) -> Iterator[Fault]:
    """`surveys` is None when only headers were read."""
    label = model.quantization
    if model.layout in ("turbomind", "dense") or not label.copies:
        return
    if label.method == METHOD:
        for module in dense_modules(model):
            if entry_for(label.settings, module):
                yield Fault("module-list-mismatch", "The config says that this module is packed.", label.file, module)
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
    return linear.fault("config-tensor-mismatch", message, part, config_only=curable)


def _check_module(model: Model, linear: Linear, scheme: Scheme | None) -> Iterator[Fault]:
    label, spec = model.quantization, linear.spec
    if roles.is_head(linear.name) and model.layout != "compressed-tensors":
        if not label.settings.get("lm_head"):
            fix = "Set `lm_head` to true, as `gptqkit convert SRC DST --to gptq` does."
            yield linear.fault(
                "lm-head-tie", "The head is packed, but `lm_head` is not true.", fix=fix, config_only=True
            )
    elif scheme is None or label.listed(linear.name) is False:
        key = (
            "module list"
            if scheme
            else "`ignore` or `targets`"
            if model.layout == "compressed-tensors"
            else "`dynamic`"
        )
        message = f"The module is packed, but by the {key} of {label.file} it is dense."
        yield linear.fault("module-list-mismatch", message, config_only=True)
    if scheme is None:
        return
    if scheme.bits not in (None, spec.bits):
        yield _mismatch(model, linear, scheme, "bits", spec.bits, "codes")
    if scheme.group_size not in (None, spec.group_size):
        yield _mismatch(model, linear, scheme, "group_size", spec.group_size, "scales")
    words = label.settings.get("pack_dtype", "int32")
    if words.removeprefix("torch.") != f"int{spec.word_bits}":
        message = f"`pack_dtype` is {words} in {label.file}, but the tensors are int{spec.word_bits}."
        yield linear.fault("config-tensor-mismatch", message, config_only=True)


def _check_dense_modules(model: Model) -> Iterator[Fault]:
    label = model.quantization
    if label.settings.get("lm_head") and not any(map(roles.is_head, [*model.linears, *model.unreadable])):
        fix = "Set `lm_head` to false, as `gptqkit convert SRC DST --to gptq` does."
        yield Fault(
            "lm-head-tie", "`lm_head` is true, but the head is not packed.", label.file, fix=fix, config_only=True
        )
    packed_kinds = {roles.wildcard(name) for name in model.linears}
    stacks = {kind.partition("*")[0] for kind in packed_kinds}
    layers = as_int(model.config.get("num_hidden_layers"))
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
            yield Fault("module-list-mismatch", message, file, name, config_only=True)
        elif roles.split_of(module) != "none":
            yield Fault("module-unlisted", f"The module is dense, and {label.file} does not exclude it.", file, name)


def _check_dynamic(model: Model, schemes: Mapping[str, Scheme | None]) -> Iterator[Fault]:
    for served, (first, *_) in roles.group_by_served_name(model.linears).items():
        rule, own = model.quantization.dynamic_rule(served, exclusions_first=False), schemes[first]
        seen = rule[1] if rule else model.quantization.base
        if own and (seen is None or seen[:3] != own[:3]):
            message = f"vLLM matches `dynamic` against {served}, and so misses this module's settings."
            yield model.linears[first].fault("dynamic-rules", message)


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
                yield linear.fault("g-idx-invalid", message, fix=fix)
        elif not surveyed or not linear.spec.full_groups:
            continue
        elif linear.spec.act_order and scheme.desc_act is False:
            yield _mismatch(model, linear, scheme, "desc_act", True, "g_idx")
        elif scheme.desc_act and not linear.spec.act_order and not (any_shuffled and label.written_by_us):
            yield linear.fault("desc-act-needless", "`desc_act` is true, but g_idx is in order.", "g_idx")


def _check_sym(model: Model, schemes: Mapping[str, Scheme], surveys: Mapping[str, Survey]) -> Iterator[Fault]:
    claimed = {name: surveys[name] for name, scheme in schemes.items() if scheme.sym and name in surveys}
    mislabelled = all(found.varied_zeros and found.off_centre > _TRULY_ASYMMETRIC for found in claimed.values())
    for name, found in claimed.items():
        linear = model.linears[name]
        if mislabelled:
            yield _mismatch(model, linear, schemes[name], "sym", False, "zeros")
        elif found.off_centre:
            message = f"`sym` is true, but {found.off_centre:.2%} of the zero points are not {linear.spec.midpoint}."
            fix = "The zero points look damaged: download it again. To keep them, give --ignore config-tensor-mismatch."
            yield linear.fault("config-tensor-mismatch", message, "zeros", fix=fix)


def check_fused_sets(model: Model) -> Iterator[Fault]:
    dense = dense_modules(model)
    for served, members in roles.group_by_served_name([*model.linears, *dense]).items():
        packed = [model.linears[name] for name in members if name in model.linears]
        if packed and len(packed) < len(members):
            rule = "expert-unquantized" if roles.expert_of(members[0]) else "fused-mixed"
            for name in members:
                if name not in model.linears:
                    message = f"It is dense, but other parts of {served} are packed."
                    yield Fault(rule, message, model.tensors[f"{name}.weight"].file, f"{name}.weight")
        for linear in packed[1:]:
            own, first = ((each.spec.bits, each.spec.group_size) for each in (linear, packed[0]))
            if own != first:
                message = f"Its bits and group size are {own}, but {packed[0].name} has {first}."
                yield linear.fault("fused-mixed", message)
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
        rule = "g-idx-invalid" if always_shares and share > _SAME_HESSIAN else "fused-mixed"
        yield linear.fault(rule, message, "g_idx")
