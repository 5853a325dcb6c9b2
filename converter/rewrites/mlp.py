"""Rewrites of an MLP's hidden channels, which nothing outside the MLP sees: fold, pad and rescale."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from gptqkit.converter.rewrites.draft import Draft
from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.blueprint import Mlp
from gptqkit.formats.channels import take_along, take_inputs, take_outputs
from gptqkit.formats.dtypes import Array, rounded, widened
from gptqkit.formats.faults import CheckpointError, Fault
from gptqkit.formats.fields import pack_rows, round_up
from gptqkit.formats.layer import Layer, Spec, in_order, sorting_order
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.tensor import Tensor, computed_whole, mapped


def _whole_mlps(draft: Draft) -> list[Mlp]:
    mlps = draft.blueprint.mlps if draft.blueprint else []
    return [mlp for mlp in mlps if all(draft.model.module(name) for name in (*mlp.feeders, mlp.down))]


def _copies(feeder: str) -> int:
    return 2 if roles.leaf(feeder) == "gate_up_proj" else 1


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
        copies = _copies(name)
        if linear := model.linears.get(name):
            model.linears[name] = linear.derive(
                linear.spec._replace(outputs=copies * width), partial(layer, linear, copies)
            )
        for part, axis in (("weight", int(roles.stores_inputs_first(model.model_type, name))), ("bias", 0)):
            if tensor := model.tensors.get(f"{name}.{part}"):
                model.tensors[f"{name}.{part}"] = _selected(tensor, axis, copies * width, partial(index, copies))


def foldable(draft: Draft) -> dict[str, Mlp]:
    """By the name of the down projection."""
    downs = ((mlp, draft.model.linears.get(mlp.down)) for mlp in _whole_mlps(draft))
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
    model, mlps = draft.model, _whole_mlps(draft)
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
        model.config[str(mlp.width_key)] = width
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


def rescale(draft: Draft, exponents: Mapping[str, Mapping[int, int]]) -> None:
    """Multiply groups of a down projection by 2^p and the up outputs that feed them by 2^-p.

    `exponents` maps a down projection to p for each of its groups. The function is the same, and the activations
    between the two shrink by 2^p. Raises where a scale would lose bits.
    """
    model, mlps = draft.model, {mlp.down: mlp for mlp in _whole_mlps(draft) if mlp.gated}
    for name, by_group in exponents.items():
        down, mlp = model.linears.get(name), mlps.get(name)
        up = model.linears.get(mlp.feeders[-1]) if mlp else None
        if down is None or up is None or not all(0 <= group < down.spec.groups for group in by_group):
            message = "The probe's report names it, but it is not the packed down projection of a gated MLP here."
            raise CheckpointError(
                Fault("layout-unsupported", message, None, name, "Probe this checkpoint again.", True)
            )
        factors = np.ones(down.spec.groups, np.float32)
        factors[list(by_group)] = np.exp2(list(by_group.values()))
        inverse = 1 / factors[down.groups().g_idx]
        inverse = np.concatenate([np.ones_like(inverse)] * (_copies(up.name) - 1) + [inverse])
        for linear, factor in ((down, factors[:, None]), (up, inverse)):
            times = partial(_exactly_times, linear, factor)
            times(linear.groups().scales)
            model.linears[linear.name] = linear.derive(linear.spec, partial(_with_scales, linear, times))
        if bias := model.tensors.get(f"{up.name}.bias"):
            times = partial(_exactly_times, up, inverse)
            times(bias.read())
            model.tensors[f"{up.name}.bias"] = mapped(bias, bias.dtype, times)
        draft.note("rescale", "a power of two moved from up_proj to down_proj")


def _with_scales(linear: Linear, change: Callable[[Array], Array]) -> Layer:
    layer = linear.layer()
    return replace(layer, scales=change(layer.scales))


def _exactly_times(linear: Linear, factors: Array, values: Array) -> Array:
    exact = widened(values) * factors
    result = rounded(exact, values.dtype)
    if lost := int(np.count_nonzero(widened(result) != exact)):
        message = f"The rescale would cost {lost:,} of its {values.dtype} scales or biases some bits."
        fix = "Serve it with a kernel that sums in float32, such as Marlin."
        raise CheckpointError(linear.fault("layout-unsupported", message, "scales", fix=fix, fatal=True))
    return result
