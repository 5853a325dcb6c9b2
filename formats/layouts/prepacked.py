"""Our own checkpoint format for kernel layouts. No stock engine reads it, and each fails loudly on it.

`quantization_config.modules` maps a module's name, or its name with `*` for every number, to its codec and sizes.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import partial

from gptqkit.formats import limits
from gptqkit.formats.architectures import roles
from gptqkit.formats.containers.json_file import Json, as_object
from gptqkit.formats.faults import FORMAT_UNSUPPORTED, CheckpointError, unreadable
from gptqkit.formats.kernels.reasons import joined
from gptqkit.formats.layer import BIT_WIDTHS, Spec
from gptqkit.formats.layouts.base import Layout, QuantMethod, claim_modules, outline_of, refusals_of
from gptqkit.formats.layouts.codec import KernelCodec
from gptqkit.formats.layouts.gptq_config import provenance
from gptqkit.formats.layouts.rules import CONFIG_TENSOR_MISMATCH
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.tensor import Tensor

METHOD = "gptqkit"
FORMAT_VERSION = 1
_FIELDS = ("codec", "bits", "group_size", "sym", "act_order", "in_features", "out_features")
_TYPES = (str, int, int, bool, bool, int, int)
PLUGIN = "vLLM with gptqkit installed beside it: `vllm serve DST`. Stock engines stop with an error."


class Prepacked(Layout):
    method = QuantMethod.GPTQKIT

    def quantization_config(self, model: Model) -> Json:
        entries: dict[str, dict[str, tuple[object, ...]]] = defaultdict(dict)
        for name, linear in model.linears.items():
            spec = linear.spec
            sizes = (spec.bits, spec.group_size, spec.symmetric, spec.act_order, spec.inputs, spec.outputs)
            entries[roles.wildcard(name)][name] = (self.codec(name, spec).name, *sizes)
        modules = {}
        for pattern, members in entries.items():
            modules[pattern] = usual = Counter(members.values()).most_common(1)[0][0]
            modules |= {name: entry for name, entry in members.items() if entry != usual}
        # A wildcard must not claim a module that stays dense.
        weights = (name.removesuffix(".weight") for name in model.tensors if name.endswith(".weight"))
        dense = {name: None for name in weights if roles.wildcard(name) in entries}
        return {
            "quant_method": METHOD,
            "format_version": FORMAT_VERSION,
            "layout": self.name,
            "modules": {name: dict(zip(_FIELDS, entry, strict=True)) for name, entry in modules.items()} | dense,
            "meta": provenance(model),
        }

    def loaded_by(self, model: Model) -> list[str]:
        return [PLUGIN]


def check_version(settings: Json, file: str | None) -> None:
    if settings.get("format_version") != FORMAT_VERSION:
        message = (
            f"`format_version` is {str(settings.get('format_version'))[:20]}; this release reads {FORMAT_VERSION}."
        )
        raise unreadable(FORMAT_UNSUPPORTED, message, file, fix="Upgrade gptqkit.")


def entry_for(settings: Json, module: str) -> Json | None:
    """A module's row of the table, or None if it is dense."""
    modules = as_object(settings.get("modules"))
    return as_object(modules.get(module, modules.get(roles.wildcard(module)))) or None


def claim(model: Model, codecs: Mapping[str, KernelCodec]) -> None:
    settings, file = model.quantization.settings, model.quantization.file
    check_version(settings, file)

    def describe(module: str, stored: dict[str, Tensor], suffix: str) -> Linear:
        entry = entry_for(settings, module) or {}
        place = f"{module}.{suffix}"
        if tuple(type(entry.get(key)) for key in _FIELDS) != _TYPES or entry["codec"] not in codecs:
            raise unreadable(CONFIG_TENSOR_MISMATCH, "`modules` has no valid entry for this module.", file, place)
        name, bits, group_size, symmetric, act_order, inputs, outputs = (entry[key] for key in _FIELDS)
        codec, spec = (
            codecs[name],
            Spec(bits, inputs, outputs, group_size, stored["scales"].dtype, symmetric, act_order),
        )
        sane = bits in BIT_WIDTHS and all(0 < size <= limits.DIMENSION for size in (inputs, outputs))
        sane = sane and (group_size == -1 or group_size > 0) and codec.suffixes["codes"] == suffix
        if reasons := joined(refusals_of(codec, spec)) if sane else "its sizes or its codec are wrong":
            message = f"`modules` describes a layer that {name} cannot hold: {reasons}."
            raise unreadable(CONFIG_TENSOR_MISMATCH, message, file, place)
        if faults := codec.misfits(module, stored, outline_of(codec, spec)):
            raise CheckpointError(*faults)
        return codec.linear(module, spec, stored)

    present = {roles.leaf(name) for name in model.tensors}
    for suffix, suffixes in {codec.suffixes["codes"]: codec.suffixes for codec in codecs.values()}.items():
        if not present.isdisjoint(suffixes.values()):
            claim_modules(model, suffixes, partial(describe, suffix=suffix), tuple(suffixes))
