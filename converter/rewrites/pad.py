"""Widen MLPs with channels whose weights are zero, so that their sizes suit a kernel or a TP size."""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import numpy as np

from gptqkit.converter.rewrites.draft import Draft
from gptqkit.converter.rewrites.hidden_channels import (
    PADDING,
    rearranged_feeders,
    rearranged_tensor,
    whole_mlps,
)
from gptqkit.converter.rewrites.moves import Rearrangement
from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.blueprint import Blueprint, Mlp
from gptqkit.formats.dtypes import Array
from gptqkit.formats.fields import pack_rows, round_up
from gptqkit.formats.layer import Layer, Spec, in_order
from gptqkit.formats.loader_tensors import unaccounted_shapes
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.rewrite_kinds import RewriteKind
from gptqkit.formats.tensor import Tensor
from gptqkit.formats.transforms import take_along

_WORD_BITS = 32


def pad(draft: Draft, multiple: int) -> Draft | None:
    """Widen MLPs to a multiple of `multiple`, wherever the config can say so. Returns None if nothing changes."""
    if draft.blueprint is None:
        return None
    narrow = {key: width for key, width in _narrowest_by_key(draft.blueprint).items() if width % multiple}
    if not narrow:
        return None
    able = {mlp.down for mlp in whole_mlps(draft) if _can_pad(draft.model, mlp)}
    padded = draft
    for key, width in narrow.items():
        padded = _with_wider_key(padded, key, width, round_up(width, multiple), able) or padded
    return None if padded is draft else padded


def _narrowest_by_key(blueprint: Blueprint) -> dict[str, int]:
    """For each config key that sizes MLPs, the least of their widths."""
    widths: dict[str, int] = {}
    for mlp in blueprint.mlps:
        if mlp.width_key:
            widths[mlp.width_key] = min(mlp.width, widths.get(mlp.width_key, mlp.width))
    return widths


def _with_wider_key(draft: Draft, key: str, width: int, new_width: int, able: Collection[str]) -> Draft | None:
    """Change one config key, and pad every MLP that it sizes. None unless those are `able`, and all that it sizes."""
    config = draft.model.config
    stated = config.stated_size(key)
    if stated is None and config.has_remote_code:
        return None  # nothing shows that this code reads the key
    # A key may state a multiple of the width, as Qwen 1's does.
    old = stated or width
    new = old * new_width // width
    widened = draft.with_config(config.with_size(key, new)).with_new_blueprint()
    if draft.blueprint is None or widened.blueprint is None:
        return None
    growths = _growths(draft.blueprint, widened.blueprint)
    if not growths or not all(growth.mlp.down in able for growth in growths):
        return None
    if not _nothing_else_changes(draft.blueprint, widened.blueprint, growths):
        return None
    if _may_size_an_unknown_tensor(draft.model, draft.blueprint, growths):
        return None

    replacements: dict[str, Linear | Tensor] = {}
    for growth in growths:
        replacements |= _padded_mlp(draft.model, growth)
    padded = widened.replacing(replacements).moving(growth.as_move() for growth in growths)
    return padded.noting(RewriteKind.PAD, f"{key} from {old} to {new}", len(growths))


class _Growth(NamedTuple):
    """An MLP, and the width that the padded config gives it."""

    mlp: Mlp
    width: int

    def channels(self) -> Array:
        return _first_then_padding(self.mlp.width, self.width)

    def as_move(self) -> Rearrangement:
        return Rearrangement(RewriteKind.PAD, self.mlp.down, self.width, self.channels)


def _growths(before: Blueprint, after: Blueprint) -> list[_Growth]:
    """The MLPs that the change widens. Shared experts are among them, where their width follows from the key."""
    widths = {mlp.down: mlp.width for mlp in after.mlps}
    return [_Growth(mlp, widths[mlp.down]) for mlp in before.mlps if widths.get(mlp.down, 0) > mlp.width]


def _nothing_else_changes(before: Blueprint, after: Blueprint, growths: list[_Growth]) -> bool:
    """Whether the padded config calls for the same tensors as before, but for the modules of these MLPs."""
    if before.tensors != after.tensors or before.projections.keys() != after.projections.keys():
        return False
    padded = {name for growth in growths for name in growth.mlp.modules}
    for name, old in before.projections.items():
        new = after.projections[name]
        if name not in padded and (old.inputs, old.outputs) != (new.inputs, new.outputs):
            return False
    return True


def _may_size_an_unknown_tensor(model: Model, blueprint: Blueprint, growths: list[_Growth]) -> bool:
    """Whether a tensor outside the blueprint has an axis of the old width, or twice it, as a fused gate and up has."""
    sizes = {copies * growth.mlp.width for growth in growths for copies in (1, 2)}
    return any(sizes.intersection(shape) for shape in unaccounted_shapes(model, blueprint).values())


def _can_pad(model: Model, mlp: Mlp) -> bool:
    """Whether rows of zero weights can follow the down projection's own."""
    down = model.linears.get(mlp.down)
    if down is None:
        return True
    spec = down.spec
    ends_on_a_word = spec.inputs * spec.bits % _WORD_BITS == 0
    # A zero weight is a code equal to its zero point, and no code is as large as 2^bits.
    return spec.full_groups and ends_on_a_word and not spec.zero_past_top


def _padded_mlp(model: Model, growth: _Growth) -> dict[str, Linear | Tensor]:
    """The MLP's modules and biases at the new width."""
    mlp, width = growth
    channels = growth.channels
    replacements = rearranged_feeders(model, mlp, width, channels)
    if down := model.linears.get(mlp.down):
        spec = down.spec._replace(inputs=width)
        replacements[mlp.down] = down.derive(spec, partial(_with_zero_inputs, down, spec))
    else:
        name = f"{mlp.down}.weight"
        axis = 0 if roles.stores_inputs_first(model.decoder_type, mlp.down) else 1
        replacements[name] = rearranged_tensor(model.tensors[name], axis, width, channels)
    return replacements


def _first_then_padding(count: int, width: int) -> Array:
    """An index that keeps `count` entries in place and pads them to `width`."""
    return np.concatenate([np.arange(count), np.full(width - count, PADDING)])


def _with_zero_inputs(linear: Linear, spec: Spec) -> Layer:
    """The module's layer with rows of zero weights added, up to the inputs of `spec`."""
    layer = linear.layer()
    added_g_idx = in_order(spec.inputs, spec.group_size)[layer.inputs :]
    groups = _first_then_padding(len(layer.scales), spec.groups)
    scales = take_along(layer.scales, groups, 0)
    zeros = take_along(layer.zero_points(), groups, 0, spec.midpoint)
    # A code equal to its zero point is a zero weight, even where it joins a group that has a scale.
    added_codes = pack_rows(zeros[added_g_idx].T, spec.bits).T
    codes = np.vstack([layer.codes, added_codes])
    g_idx = np.concatenate([layer.g_idx, added_g_idx])
    return Layer(spec.bits, codes, scales, None if layer.zeros is None else zeros, g_idx)
