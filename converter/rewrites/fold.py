"""Remove a down projection's act-order: sort its rows by group, and have gate and up produce that order."""

from collections.abc import Collection
from functools import partial

from gptqkit.converter.rewrites.draft import Draft
from gptqkit.converter.rewrites.hidden_channels import rearranged_feeders, whole_mlps
from gptqkit.converter.rewrites.moves import Rearrangement
from gptqkit.formats.architectures.blueprint import Mlp
from gptqkit.formats.dtypes import Array
from gptqkit.formats.layer import Layer, sorting_order
from gptqkit.formats.layouts.strips import is_large
from gptqkit.formats.model import Linear
from gptqkit.formats.rewrite_kinds import RewriteKind
from gptqkit.formats.tensor import Tensor
from gptqkit.formats.transforms import reorder_inputs_in_place, take_inputs


def foldable(draft: Draft) -> list[Mlp]:
    """The MLPs whose down projection is in act-order, and would be in order once sorted."""
    mlps = []
    for mlp in whole_mlps(draft):
        down = draft.model.linears.get(mlp.down)
        if down and down.spec.act_order and down.spec.full_groups:
            mlps.append(mlp)
    return mlps


def fold(draft: Draft, mlps: Collection[Mlp]) -> Draft:
    """Fold these MLPs, each of which is `foldable`. The model's function stays exactly the same."""
    replacements: dict[str, Linear | Tensor] = {}
    moves = []
    for mlp in mlps:
        down = draft.model.linears[mlp.down]
        channels = partial(_sorted_channels, down)
        moves.append(Rearrangement(RewriteKind.FOLD, mlp.down, mlp.width, channels))
        replacements |= rearranged_feeders(draft.model, mlp, mlp.width, channels)
        replacements[mlp.down] = down.derive(down.spec._replace(act_order=False), partial(_sorted_layer, down))
    detail = "the down projection's act-order moved into the outputs of gate and up"
    return draft.replacing(replacements).moving(moves).noting(RewriteKind.FOLD, detail, len(mlps))


def _sorted_channels(down: Linear) -> Array:
    return sorting_order(down.groups().g_idx)


def _sorted_layer(down: Linear) -> Layer:
    layer = down.layer()
    reorder = reorder_inputs_in_place if is_large(down.spec) else take_inputs
    return reorder(layer, sorting_order(layer.g_idx))
