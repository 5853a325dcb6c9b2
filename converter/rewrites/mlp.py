"""Rewrites of an MLP's hidden channels, which nothing outside the MLP sees: fold and pad."""

from collections.abc import Callable, Collection
from functools import partial

import numpy as np

from gptqkit.converter.rewrites.draft import Draft
from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.blueprint import Mlp
from gptqkit.formats.dtypes import Array
from gptqkit.formats.fields import pack_rows, round_up
from gptqkit.formats.layer import Layer, Spec, in_order, sorting_order
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.tensor import Tensor, computed_whole
from gptqkit.formats.transforms import take_along, take_inputs, take_outputs


def whole_mlps(draft: Draft) -> list[Mlp]:
    mlps = draft.blueprint.mlps if draft.blueprint else []
    return [mlp for mlp in mlps if all(draft.model.module(name) for name in (*mlp.feeders, mlp.down))]


def _selected(tensor: Tensor, axis: int, size: int, index: Callable[[], Array]) -> Tensor:
    shape = (*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])
    return computed_whole(tensor.dtype, shape, tensor.file, lambda: take_along(tensor.read(), index(), axis))


def _rearrange_feeders(model: Model, mlp: Mlp, width: int, channels: Callable[[], Array]) -> None:
    """New hidden channel r is old channel channels()[r]."""

    def index(copies: int) -> Array:
        chosen = channels()
        return np.concatenate([np.where(chosen < 0, -1, chosen + copy * mlp.width) for copy in range(copies)])

    def layer(linear: Linear, copies: int) -> Layer:
        return take_outputs(linear.layer(), index(copies))

    for name in mlp.feeders:
        copies = roles.copies_in(name)
        if linear := model.linears.get(name):
            model.linears[name] = linear.derive(
                linear.spec._replace(outputs=copies * width), partial(layer, linear, copies)
            )
        for part, axis in (("weight", int(roles.stores_inputs_first(model.model_type, name))), ("bias", 0)):
            if tensor := model.tensors.get(f"{name}.{part}"):
                model.tensors[f"{name}.{part}"] = _selected(tensor, axis, copies * width, partial(index, copies))


def foldable(draft: Draft) -> dict[str, Mlp]:
    """By the name of the down projection."""
    downs = ((mlp, draft.model.linears.get(mlp.down)) for mlp in whole_mlps(draft))
    return {mlp.down: mlp for mlp, down in downs if down and down.spec.act_order and down.spec.full_groups}


def fold(draft: Draft, mlps: Collection[Mlp]) -> None:
    """Sort down's rows by group, and have gate and up produce their outputs in that order."""

    def order(down: Linear) -> Array:
        return sorting_order(down.groups().g_idx)

    def sorted_layer(down: Linear) -> Layer:
        layer = down.layer()
        return take_inputs(layer, sorting_order(layer.g_idx))

    for mlp in mlps:
        down = draft.model.linears[mlp.down]
        _rearrange_feeders(draft.model, mlp, mlp.width, partial(order, down))
        draft.model.linears[mlp.down] = down.derive(down.spec._replace(act_order=False), partial(sorted_layer, down))
    draft.note("fold", "the down projection's act-order moved into the outputs of gate and up", len(mlps))


def pad(draft: Draft, multiple: int) -> bool:
    """Widen every MLP to a multiple of `multiple`, with zero weights. False if none could be or had to be."""
    model, mlps = draft.model, whole_mlps(draft)
    fixed = {mlp.width_key for mlp in (draft.blueprint.mlps if draft.blueprint else []) if not _paddable(model, mlp)}
    if any(mlp.width_key is None for mlp in mlps):
        fixed |= {None, "moe_intermediate_size"}  # DeepSeek's shared experts take their width from this one
    chosen = [mlp for mlp in mlps if mlp.width_key not in fixed and mlp.width % multiple]
    for mlp in chosen:
        width = round_up(mlp.width, multiple)
        channels = partial(_first_then_padding, mlp.width, width)
        _rearrange_feeders(model, mlp, width, channels)
        if down := model.linears.get(mlp.down):
            spec = down.spec._replace(inputs=width)
            model.linears[mlp.down] = down.derive(spec, partial(_with_zero_inputs, down, spec))
        else:
            name, axis = f"{mlp.down}.weight", int(not roles.stores_inputs_first(model.model_type, mlp.down))
            model.tensors[name] = _selected(model.tensors[name], axis, width, channels)
        model.config = model.config.with_setting(str(mlp.width_key), width)
        draft.note("pad", f"{mlp.width_key} from {mlp.width} to {width}")
    draft.refresh()
    return bool(chosen)


def _paddable(model: Model, mlp: Mlp) -> bool:
    down = model.linears.get(mlp.down)
    whole = all(model.module(name) for name in (*mlp.feeders, mlp.down))
    if down is None:
        return whole
    spec = down.spec
    return whole and spec.full_groups and not spec.zero_past_top and spec.inputs * spec.bits % 32 == 0


def _first_then_padding(count: int, width: int) -> Array:
    return np.concatenate([np.arange(count), np.full(width - count, -1)])


def _with_zero_inputs(linear: Linear, spec: Spec) -> Layer:
    layer = linear.layer()
    added = in_order(spec.inputs, spec.group_size)[layer.inputs :]
    groups = _first_then_padding(len(layer.scales), spec.groups)
    zeros = take_along(layer.zero_points(), groups, 0, spec.midpoint)
    # A code equal to its zero point is a zero weight, even where it joins a group that has a scale.
    codes = np.vstack([layer.codes, pack_rows(zeros[added].T, spec.bits).T])
    scales, g_idx = take_along(layer.scales, groups, 0), np.concatenate([layer.g_idx, added])
    return Layer(spec.bits, codes, scales, None if layer.zeros is None else zeros, g_idx)
