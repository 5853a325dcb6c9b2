"""Rewrites that change no weight: drop what is inert, and restore the names and keys that engines expect."""

from functools import partial

import numpy as np

from gptqkit.converter.rewrites.draft import Draft
from gptqkit.formats.architectures import roles
from gptqkit.formats.config import CONFIG
from gptqkit.formats.containers.weight_files import PICKLE_SUFFIXES
from gptqkit.formats.dtypes import Array, all_zero
from gptqkit.formats.layer import Layer
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.tensor import Tensor, computed_whole
from gptqkit.validators.rules.quantization_config import has_standard_names


def drop_inert(draft: Draft, headers_only: bool, buffers: bool) -> None:
    """With `headers_only`, for a dry run, such biases are taken to be zero."""
    tensors, blueprint = draft.model.tensors, draft.blueprint
    if blueprint is None:
        return
    for name, tensor in list(tensors.items()):
        module, _, part = name.rpartition(".")
        if part == "bias" and blueprint.lacks_bias(module) and (headers_only or all_zero(tensor.read())):
            del tensors[name]
            draft.note("drop-inert", "all-zero biases that the architecture lacks")
        elif buffers and name.endswith("rotary_emb.inv_freq"):
            del tensors[name]
            draft.note("drop-inert", "rotary buffers, which engines compute from the config")


def restore_names(draft: Draft) -> None:
    model = draft.model
    standard = partial(roles.standard_name, model.model_type)
    names = [*model.linears, *model.tensors]
    renamed = sum(standard(name) != name for name in names)
    if renamed and len(set(map(standard, names))) == len(names):
        model.linears = {standard(name): x.derive(x.spec, x.layer, standard(name)) for name, x in model.linears.items()}
        model.tensors = {standard(name): tensor for name, tensor in model.tensors.items()}
        draft.note("rename", "Mixtral's experts and router to block_sparse_moe", renamed)
        draft.refresh()


def fuse_gate_up(draft: Draft) -> None:
    """Phi-3 has one gate_up_proj, which GPTQModel saves in two. Parts that differ in scheme or order stay apart."""
    model = draft.model
    if model.model_type != "phi3" or draft.blueprint is None:
        return
    for mlp in draft.blueprint.mlps:
        if len(mlp.feeders) != 2:
            continue
        fused, (gate, up) = roles.fused_name(mlp.feeders[0]), map(model.module, mlp.feeders)
        if (
            isinstance(gate, Linear)
            and isinstance(up, Linear)
            and (gate.spec[:5], gate.order) == (up.spec[:5], up.order)
        ):
            spec = gate.spec._replace(
                outputs=2 * gate.spec.outputs,
                symmetric=gate.spec.symmetric and up.spec.symmetric,
                zero_at_floor=gate.spec.zero_at_floor or up.spec.zero_at_floor,
                zero_past_top=gate.spec.zero_past_top or up.spec.zero_past_top,
            )
            del model.linears[gate.name], model.linears[up.name]
            model.linears[fused] = gate.derive(spec, partial(_side_by_side, gate, up), fused)
        elif not (isinstance(gate, Tensor) and isinstance(up, Tensor)):
            continue
        for part in ("weight", "bias"):
            first, second = (model.tensors.get(f"{name}.{part}") for name in mlp.feeders)
            if first and second and (first.dtype, first.shape) == (second.dtype, second.shape):
                del model.tensors[f"{mlp.feeders[0]}.{part}"], model.tensors[f"{mlp.feeders[1]}.{part}"]
                shape = (2 * first.shape[0], *first.shape[1:])
                model.tensors[f"{fused}.{part}"] = computed_whole(
                    first.dtype, shape, first.file, partial(_stacked, first, second)
                )
        draft.note("rename", "Phi-3's gate_proj and up_proj joined as gate_up_proj")
    draft.refresh()


def _stacked(first: Tensor, second: Tensor) -> Array:
    return np.concatenate([first.read(), second.read()])


def _side_by_side(gate: Linear, up: Linear) -> Layer:
    a, b = gate.layer(), up.layer()
    zeros = None if a.zeros is None and b.zeros is None else np.hstack([a.zero_points(), b.zero_points()])
    return Layer(a.bits, np.hstack([a.codes, b.codes]), np.hstack([a.scales, b.scales]), zeros, a.g_idx)


def note_new_form(draft: Draft, source: Model, layout: str) -> None:
    """Record what writing any output changes, so that a user sees why it loads where the source did not."""
    specs = [linear.spec for linear in source.linears.values()]
    formats = {"gptq": "v1", "gptq-v2": "v2"}
    if layout != source.layout.name and formats.keys() >= {layout, source.layout.name}:
        draft.note("relabel", f"zero points from {formats[source.layout.name]} to {formats[layout]}", len(specs))
    if source.quantization.base.desc_act and specs and not any(spec.act_order for spec in specs):
        draft.note("relabel", "`desc_act` cleared, since the rows are in order")
    draft.note("relabel", "narrow words joined into int32", sum(spec.word_bits != 32 for spec in specs))
    if source.quantization.copies and CONFIG not in source.quantization.copies:
        draft.note("relabel", f"the quantization settings written into {CONFIG}")
    if any(name.endswith(PICKLE_SUFFIXES) for name in source.weight_files):
        draft.note("relabel", "pickles written as safetensors", len(source.weight_files))
    elif source.layout.name != "turbomind" and not has_standard_names(source):
        draft.note("relabel", "weights files given the usual names", len(source.weight_files))


def add_legacy_rope(draft: Draft) -> None:
    """Engines from before transformers 5 ignore `rope_parameters`, and fall back to theta 10000 without a word."""
    config = draft.model.config.with_legacy_rope()
    if config is not draft.model.config:
        draft.model.config = config
        draft.note("legacy-rope", "rope_theta and rope_scaling written beside rope_parameters")
