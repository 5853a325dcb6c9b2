"""Give modules the names that engines expect, where their producer saved them under others."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from gptqkit.converter.rewrites.draft import Draft
from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.standard_names import placed_names, standard_names, with_names, wrong_prefixes
from gptqkit.formats.architectures.tower_nesting import nested_tower_names
from gptqkit.formats.layer import Layer
from gptqkit.formats.model import Linear
from gptqkit.formats.rewrite_kinds import RewriteKind
from gptqkit.formats.tensor import Tensor, computed_whole


def restore_prefixes(draft: Draft) -> Draft:
    """Move a decoder, a head, a tower or draft layers to the prefix that loaders expect."""
    moves = wrong_prefixes(draft.model)
    if not moves:
        return draft
    draft = _renamed(draft, placed_names(draft.model, moves))
    for move in moves:
        detail = f"the {move.title} from {move.found!r} to {move.expected!r}"
        draft = draft.noting(RewriteKind.RENAME, detail, len(move.names))
    return draft


def restore_names(draft: Draft) -> Draft:
    """Undo the renaming of Mixtral's experts and router, unless two names would become one."""
    standard = standard_names(draft.model)
    if not standard:
        return draft
    detail = "Mixtral's experts and router to block_sparse_moe"
    return _renamed(draft, standard).noting(RewriteKind.RENAME, detail, len(standard))


def nest_tower(draft: Draft) -> Draft:
    """Give a CLIP or SigLIP tower the level `vision_model`, which it had before transformers 5."""
    nested = nested_tower_names(draft.model)
    if not nested:
        return draft
    return _renamed(draft, nested).noting(RewriteKind.RENAME, "the vision tower moved under vision_model", len(nested))


def _renamed(draft: Draft, new_names: Mapping[str, str]) -> Draft:
    return replace(draft, model=with_names(draft.model, new_names)).with_new_blueprint()


def fuse_gate_up(draft: Draft) -> Draft:
    """Join gate and up in a family that has one gate_up_proj. Parts that differ in scheme or order stay apart."""
    model = draft.model
    if not roles.fuses_gate_up(model.decoder_type) or draft.blueprint is None:
        return draft
    linears = dict(model.linears)
    tensors = dict(model.tensors)
    pairs = [mlp.feeders for mlp in draft.blueprint.mlps if len(mlp.feeders) == 2]
    pairs = [(gate, up) for gate, up in pairs if _can_fuse(model.module(gate), model.module(up))]
    for gate, up in pairs:
        fused = roles.fused_name(gate)
        if gate in linears:
            linears[fused] = _fused_module(fused, linears.pop(gate), linears.pop(up))
        for part in ("weight", "bias"):
            if _can_stack(tensors.get(f"{gate}.{part}"), tensors.get(f"{up}.{part}")):
                tensors[f"{fused}.{part}"] = _stacked(tensors.pop(f"{gate}.{part}"), tensors.pop(f"{up}.{part}"))
    joined = draft.with_weights(linears, tensors).with_new_blueprint()
    return joined.noting(RewriteKind.RENAME, "gate_proj and up_proj joined as gate_up_proj", len(pairs))


def _can_fuse(gate: Linear | Tensor | None, up: Linear | Tensor | None) -> bool:
    """Whether both are dense, or both are packed alike."""
    if not (isinstance(gate, Linear) and isinstance(up, Linear)):
        return isinstance(gate, Tensor) and isinstance(up, Tensor)
    return (
        gate.spec.bits == up.spec.bits
        and gate.spec.inputs == up.spec.inputs
        and gate.spec.outputs == up.spec.outputs
        and gate.spec.group_size == up.spec.group_size
        and gate.spec.scale_dtype == up.spec.scale_dtype
        and gate.order == up.order
    )


def _fused_module(name: str, gate: Linear, up: Linear) -> Linear:
    """One module with gate's outputs and then up's."""
    spec = gate.spec._replace(
        outputs=gate.spec.outputs + up.spec.outputs,
        symmetric=gate.spec.symmetric and up.spec.symmetric,
        zero_at_floor=gate.spec.zero_at_floor or up.spec.zero_at_floor,
        zero_past_top=gate.spec.zero_past_top or up.spec.zero_past_top,
    )
    return gate.derive(spec, partial(_side_by_side, gate, up), name)


def _side_by_side(gate: Linear, up: Linear) -> Layer:
    left = gate.layer()
    right = up.layer()
    codes = np.hstack([left.codes, right.codes])
    scales = np.hstack([left.scales, right.scales])
    zeros = None
    if left.zeros is not None or right.zeros is not None:
        zeros = np.hstack([left.zero_points(), right.zero_points()])
    return Layer(left.bits, codes, scales, zeros, left.g_idx)


def _can_stack(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return False
    return first.dtype == second.dtype and first.shape == second.shape


def _stacked(first: Tensor, second: Tensor) -> Tensor:
    """One tensor with the first's rows and then the second's."""
    rows, *row_shape = first.shape
    shape = (2 * rows, *row_shape)
    return computed_whole(first.dtype, shape, first.file, lambda: np.concatenate([first.read(), second.read()]))
