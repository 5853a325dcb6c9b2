"""Tensors that lie inside a packed module or an MLP, and that only some loaders apply.

AWQ's activation scales are the one kind that is understood. Others are adapters, input scales and rotations.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.blueprint import Blueprint
from gptqkit.formats.dtypes import Shape, is_float
from gptqkit.formats.layouts.base import QuantMethod
from gptqkit.formats.model import Linear, Model


class _ScaledActivation(NamedTuple):
    """The names, within an MLP, of the activation that AWQ wraps and of the module that it feeds."""

    activation: str
    down: str


# AutoAWQ's `get_act_for_scaling` and transformers' `AWQ_SCALES_MAPPINGS` wrap these, to compute act(x) / scales.
_SCALED_ACTIVATIONS = {
    "bloom": _ScaledActivation("gelu_impl", "dense_4h_to_h"),
    "falcon": _ScaledActivation("act", "dense_4h_to_h"),
    "gpt_bigcode": _ScaledActivation("act", "c_proj"),
    "gpt_neox": _ScaledActivation("act", "dense_4h_to_h"),
    "gptj": _ScaledActivation("act", "fc_out"),
    "mpt": _ScaledActivation("act", "down_proj"),
    "RefinedWeb": _ScaledActivation("act", "dense_4h_to_h"),
    "RefinedWebModel": _ScaledActivation("act", "dense_4h_to_h"),
    "starcoder2": _ScaledActivation("act", "c_proj"),
}

_LAYER = re.compile(r".*?\.\d+\.")
_NO_LAYER = ""
_HARMLESS = re.compile(
    r"""
    inv_freq$ | (cos|sin)_cached$            # rotary buffers that old checkpoints saved and loaders rebuild
    | \.(attn|attention)\.(masked_)?bias$    # attention masks, likewise
    | \.[kv]_scale$                          # scales for a quantized cache
    """,
    re.VERBOSE,
)


def is_harmless(name: str) -> bool:
    """Whether the tensor is known to leave the model's function alone."""
    return bool(_HARMLESS.search(name))


def activation_scales(model: Model) -> dict[str, str]:
    """The names of the tensors that an AWQ loader would divide a module's inputs by, for each such module."""
    names = _SCALED_ACTIVATIONS.get(model.model_type)
    if names is None:
        return {}
    ending = f".{names.activation}.scales"
    found = {}
    for name, tensor in model.tensors.items():
        if name.endswith(ending) and is_float(tensor.dtype):
            down = f"{name.removesuffix(ending)}.{names.down}"
            if tensor.shape == (_inputs_of(model, down),):
                found[down] = name
    return found


def applied_activation_scales(model: Model) -> dict[str, str]:
    """As `activation_scales`, if the model's own loader applies them. Any other checkpoint merely carries them."""
    return activation_scales(model) if model.layout.method is QuantMethod.AWQ else {}


def _inputs_of(model: Model, name: str) -> int | None:
    """The count of a module's inputs, or None if the model has no such matrix."""
    module = model.module(name)
    if isinstance(module, Linear):
        return module.spec.inputs
    if module is None or len(module.shape) != 2:
        return None
    return module.shape[0 if roles.stores_inputs_first(model.decoder_type, name) else 1]


def loader_tensors(model: Model, blueprint: Blueprint | None) -> list[str]:
    """The tensors inside a packed module or an MLP that are no part of the architecture, and not known as harmless."""
    blocks = {_parent(mlp.down) for mlp in blueprint.mlps} if blueprint else set()
    found = []
    for name in model.tensors:
        if _is_part_of_the_architecture(model, blueprint, name):
            continue
        # An activation's scales show by their name, even in a family whose MLPs are not known.
        is_inside = roles.leaf(name) == "scales" and model.model_type in _SCALED_ACTIVATIONS
        is_inside = is_inside or any(owner in model.linears or owner in blocks for owner in _ancestors(name))
        if is_inside and not is_harmless(name):
            found.append(name)
    return found


def unaccounted_shapes(model: Model, blueprint: Blueprint) -> dict[str, Shape]:
    """The packed modules and the tensors that are no part of the architecture, and not known as harmless."""
    shapes: dict[str, Shape] = {}
    for name, linear in model.linears.items():
        if name not in blueprint.projections and f"{name}.weight" not in blueprint.tensors:
            shapes[name] = (linear.spec.outputs, linear.spec.inputs)
    for name, tensor in model.tensors.items():
        if not _is_part_of_the_architecture(model, blueprint, name) and not is_harmless(name):
            shapes[name] = tensor.shape
    return shapes


def fixed_mlps(model: Model, blueprint: Blueprint) -> set[str]:
    """The down projections of the MLPs in which something unknown may depend on the hidden channels.

    That is any unaccounted tensor inside the MLP, and one beside it that has an axis as long as the MLP is wide.
    """
    if model.config.runs_another_class:
        return {mlp.down for mlp in blueprint.mlps}
    holders: set[str] = set()
    sizes_by_layer: dict[str, set[int]] = defaultdict(set)
    for name, shape in unaccounted_shapes(model, blueprint).items():
        holders.update(_ancestors(name))
        sizes_by_layer[_layer_of(name)].update(shape)
    if not sizes_by_layer:
        return set()
    fixed = set()
    for mlp in blueprint.mlps:
        sizes_beside = sizes_by_layer[_layer_of(mlp.down)] | sizes_by_layer[_NO_LAYER]
        if _parent(mlp.down) in holders or mlp.width in sizes_beside:
            fixed.add(mlp.down)
    return fixed


def _layer_of(name: str) -> str:
    """The name up to its first number."""
    match = _LAYER.match(name)
    return match[0] if match else _NO_LAYER


def _is_part_of_the_architecture(model: Model, blueprint: Blueprint | None, name: str) -> bool:
    module, _, part = name.rpartition(".")
    if part == "bias" and module in model.linears:
        return True
    if blueprint is None:
        return False
    if name in blueprint.tensors or name in blueprint.optional:
        return True
    return part in ("weight", "bias") and module in blueprint.projections


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _ancestors(name: str) -> Iterator[str]:
    """The modules that the name lies in, from the innermost on."""
    while name := _parent(name):
        yield name
