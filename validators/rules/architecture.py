"""Compare the tensors with those that the architecture calls for."""

import re
from collections.abc import Iterator

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.blueprint import Blueprint, Projection
from gptqkit.formats.config import CONFIG
from gptqkit.formats.containers.rules import DUPLICATE_TENSOR
from gptqkit.formats.dtypes import all_zero, widened
from gptqkit.formats.faults import Fault
from gptqkit.formats.layouts.rules import CONFIG_TENSOR_MISMATCH, MISSING_TENSOR, PACKING_MISMATCH
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.rule import FIX_FOR_ENGINE, Cure, InEngines, Rule, Topic
from gptqkit.formats.tensor import Tensor
from gptqkit.validators.rules.subject import Subject

TENSOR_UNEXPECTED = Rule(
    "tensor-unexpected",
    "warning",
    Topic.ARCHITECTURE,
    explanation="The architecture has no use for this tensor. Loaders skip it or fail on its name.",
    fix="Check that config.json belongs to these weights.",
)
BIAS_MISMATCH = Rule(
    "bias-mismatch",
    "error",
    Topic.ARCHITECTURE,
    explanation=(
        "A bias that the architecture needs is absent, or one that it lacks is not zero. vLLM drops the latter."
    ),
    fix="Check `attention_bias` and `mlp_bias` against the base model's config, or restore the tensor from it.",
    in_engines=InEngines.MISREAD,
)
BIAS_UNUSED = Rule(
    "bias-unused",
    "warning",
    Topic.ARCHITECTURE,
    explanation="AutoGPTQ gives every packed module a bias of zeros. Old loaders fail on those with a KeyError.",
    fix="Harmless in current engines. Any `gptqkit convert` drops them.",
    cured_by=Cure.ANY_CONVERSION,
)
LM_HEAD_TIE = Rule(
    "lm-head-tie",
    "error",
    Topic.ARCHITECTURE,
    explanation="`tie_word_embeddings`, `lm_head` and the stored head disagree, so engines use different heads.",
    fix="Set `tie_word_embeddings` to false if the stored head is the true one, and to true if there is none.",
    in_engines=InEngines.MISREAD,
)
ROUTER_QUANTIZED = Rule(
    "router-quantized",
    "warning",
    Topic.ARCHITECTURE,
    explanation="A router is packed. Engines keep routers dense, and fail on its tensors.",
    fix=FIX_FOR_ENGINE,
    cured_by=Cure.CONVERSION_FOR_AN_ENGINE,
)
MODULE_RENAMED = Rule(
    "module-renamed",
    "warning",
    Topic.ARCHITECTURE,
    explanation="The producer saved modules under names that only it knows.",
    fix=FIX_FOR_ENGINE,
    cured_by=Cure.CONVERSION_FOR_AN_ENGINE,
)


_RESIZE = "Set the field in config.json to the value that the tensors imply, or restore the model's own config."
# Buffers that old checkpoints saved and loaders rebuild, and parts that are optional by design.
_HARMLESS = re.compile(
    r"inv_freq$|(cos|sin)_cached$|\.(attn|attention)\.(masked_)?bias$|\.[kv]_scale$|(^|\.)(mtp|score|visual|vision)[._]"
)


def check_names(subject: Subject) -> Iterator[Fault]:
    """What names alone show, in any architecture."""
    model = subject.model
    for name, linear in model.linears.items():
        if roles.is_router(name) and linear.spec.outputs < linear.spec.inputs:
            yield linear.fault(ROUTER_QUANTIZED, "The router is packed.")
        if (standard := roles.standard_name(model.model_type, name)) != name:
            yield linear.fault(MODULE_RENAMED, f"Engines know this module as {standard}.")
        elif model.model_type == "phi3" and roles.leaf(name) == "gate_proj":
            yield linear.fault(MODULE_RENAMED, "Engines expect gate_proj and up_proj as one gate_up_proj.")
        elif roles.is_unstacked_expert(model.model_type, name):
            message = "vLLM and transformers expect this family's experts stacked, and skip these, packed or dense."
            yield linear.fault(MODULE_RENAMED, message, fix="Load it with GPTQModel.")
        if f"{name}.weight" in model.tensors:
            message = "The module is stored both packed and dense."
            yield Fault(DUPLICATE_TENSOR, message, model.tensors[f"{name}.weight"].file, f"{name}.weight", fatal=True)
        bias = model.tensors.get(f"{name}.bias")
        if bias and bias.shape != (linear.spec.outputs,):
            message = f"Its shape is {list(bias.shape)}, but the module has {linear.spec.outputs} outputs."
            yield Fault(PACKING_MISMATCH, message, bias.file, f"{name}.bias", fatal=True)


def check_architecture(subject: Subject) -> Iterator[Fault]:
    model, blueprint, headers_only = subject.model, subject.blueprint, subject.options.headers_only
    if blueprint is None:
        return
    extras = _extras(model, blueprint)
    strays = {".".join(name.split(".")[-3:]): name for name in extras}

    def missing(name: str) -> Iterator[Fault]:
        if not blueprint.optional.isdisjoint((name, f"{name}.weight")):
            return
        stray = strays.get(".".join(name.split(".")[-3:]))
        message = "The architecture needs this, and no file has it."
        yield Fault(
            MISSING_TENSOR, message + (f" It may have been renamed to {stray}." if stray else ""), _file(model), name
        )

    for name, projection in blueprint.projections.items():
        module = model.module(name)
        if module is not None:
            yield from _check_sizes(model, name, module, projection)
            if f"{name}.bias" not in blueprint.optional:
                yield from _check_bias(model, name, projection, headers_only)
        elif model.complete and name not in model.unreadable and name != blueprint.head:
            yield from missing(name)
    for name, shape in blueprint.tensors.items():
        tensor = model.tensors.get(name)
        if tensor is None:
            if model.complete and name.removesuffix(".weight") not in model.linears:
                yield from missing(name)
        elif tensor.shape != shape:
            key = "vocab_size" if name == blueprint.embedding and tensor.shape[:1] != shape[:1] else None
            stated = f"`{key}` is {shape[0]}" if key else f"The config's sizes give it the shape {list(shape)}"
            message = f"{stated}, but the tensor is {list(tensor.shape)}."
            yield Fault(CONFIG_TENSOR_MISMATCH, message, tensor.file, name, _RESIZE)
    yield from _check_head(model, blueprint, headers_only)
    yield from _check_extras(model, blueprint, extras)


def _file(model: Model) -> str | None:
    index = next((name for name in model.folder.files if name.endswith(".index.json")), None)
    return next(iter(model.weight_files)) if len(model.weight_files) == 1 else index


def _check_sizes(model: Model, name: str, module: Linear | Tensor, projection: Projection) -> Iterator[Fault]:
    if isinstance(module, Linear):
        sizes, (file, place) = (module.spec.inputs, module.spec.outputs), module.places("codes") or (None, name)
    elif len(module.shape) != 2:
        yield Fault(
            PACKING_MISMATCH, f"Its shape is {list(module.shape)}, not a matrix's.", module.file, f"{name}.weight"
        )
        return
    else:
        first, second = module.shape
        sizes = (first, second) if roles.stores_inputs_first(model.model_type, name) else (second, first)
        file, place = module.file, f"{name}.weight"
    for found, stated, key in zip(
        sizes, projection[:2], (projection.inputs_from, projection.outputs_from), strict=True
    ):
        if found != stated:
            parts = 1 if key == "hidden_size" else roles.copies_in(name)
            message = f"`{key}` is {stated // parts} in {CONFIG}, but the tensors imply {found // parts}."
            yield Fault(CONFIG_TENSOR_MISMATCH, message, file, place, _RESIZE)


def _check_bias(model: Model, module: str, projection: Projection, headers_only: bool) -> Iterator[Fault]:
    name = f"{module}.bias"
    bias = model.tensors.get(name)
    if bias is None:
        if projection.bias and model.complete:
            yield Fault(BIAS_MISMATCH, "The architecture has this bias, and no file holds it.", _file(model), name)
    elif not projection.bias:
        if headers_only:
            yield Fault(BIAS_UNUSED, "The architecture has no such bias. Its values were not read.", bias.file, name)
        elif not all_zero(bias.read()):
            yield Fault(BIAS_MISMATCH, "The architecture has no such bias, and it is not zero.", bias.file, name)
        elif model.layout.name != "turbomind":
            yield Fault(BIAS_UNUSED, "The architecture has no such bias. It is all zeros.", bias.file, name)


def _check_head(model: Model, blueprint: Blueprint, headers_only: bool) -> Iterator[Fault]:
    if blueprint.head is None or blueprint.head in model.unreadable:
        return
    head, embedding, name = (
        model.module(blueprint.head),
        model.tensors.get(blueprint.embedding),
        f"{blueprint.head}.weight",
    )
    if head is None and not blueprint.tied and model.complete:
        yield Fault(LM_HEAD_TIE, "There is no head, and `tie_word_embeddings` is false.", _file(model), name)
    elif isinstance(head, Linear) and blueprint.tied:
        yield head.fault(LM_HEAD_TIE, "The head is packed, but `tie_word_embeddings` says that it is the embedding.")
    elif (
        isinstance(head, Tensor)
        and blueprint.tied
        and embedding
        and not headers_only
        and not same_values(head, embedding)
    ):
        message = "`tie_word_embeddings` is true, but the stored head differs from the embedding."
        yield Fault(LM_HEAD_TIE, message, head.file, name)


def same_values(left: Tensor, right: Tensor) -> bool:
    return left.shape == right.shape and all(
        a.tobytes() == b.tobytes() if a.dtype == b.dtype else (widened(a) == widened(b)).all()
        for a, b in zip(left.blocks(), right.blocks(), strict=True)
    )


def _extras(model: Model, blueprint: Blueprint) -> list[str]:
    names = [
        name
        for name in model.linears
        if name not in blueprint.projections and f"{name}.weight" not in blueprint.tensors
    ]
    for name in model.tensors:
        module, _, part = name.rpartition(".")
        known = name in blueprint.optional or (module in blueprint.projections and part in ("weight", "bias"))
        if not known and name not in blueprint.tensors and module not in model.linears and not _HARMLESS.search(name):
            names.append(name)
    return names


def _check_extras(model: Model, blueprint: Blueprint, extras: list[str]) -> Iterator[Fault]:
    drafts = model.config.draft_layers
    kinds = {roles.wildcard(name) for name in blueprint.projections}
    numbered = {name: int(match[1]) for name in extras if (match := re.search(r"\.(\d{1,9})\.", name))}
    beyond = (name for name, number in numbered.items() if number >= blueprint.layers + drafts)
    surplus = [name for name in beyond if roles.wildcard(name.removesuffix(".weight")) in kinds]
    if surplus and blueprint.layers:
        found = max(numbered[name] for name in surplus) + 1 - drafts
        message = f"`num_hidden_layers` is {blueprint.layers} in {CONFIG}, but the tensors imply {found}."
        yield Fault(CONFIG_TENSOR_MISMATCH, message, CONFIG, surplus[0], _RESIZE)
    for name in extras:
        if numbered.get(name, -1) < blueprint.layers or not (drafts or surplus):
            file = model.tensors[name].file if name in model.tensors else _file(model)
            yield Fault(TENSOR_UNEXPECTED, "The architecture has no such tensor.", file, name)


CHECKS = (check_names, check_architecture)
