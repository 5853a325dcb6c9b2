"""Widen MLPs with channels whose weights are zero, so that their sizes suit a kernel or a TP size."""

from functools import partial

import numpy as np

from gptqkit.converter.rewrites.draft import Draft
from gptqkit.converter.rewrites.hidden_channels import (
    PADDING,
    rearranged_feeders,
    rearranged_tensor,
    whole_mlps,
)
from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.blueprint import Mlp
from gptqkit.formats.dtypes import Array
from gptqkit.formats.fields import pack_rows, round_up
from gptqkit.formats.layer import Layer, Spec, in_order
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.rewrite_kinds import RewriteKind
from gptqkit.formats.tensor import Tensor
from gptqkit.formats.transforms import take_along

_WORD_BITS = 32
# DeepSeek's shared experts have no key of their own: their width is a multiple of this setting.
_EXPERT_WIDTH_KEY = "moe_intermediate_size"


def paddable(draft: Draft) -> list[Mlp]:
    """The MLPs that can be widened. Those that take their width from one config key change together or not at all."""
    if draft.blueprint is None:
        return []
    mlps = whole_mlps(draft)
    able = {mlp.down for mlp in mlps if _can_pad(draft.model, mlp)}
    fixed_keys = {mlp.width_key for mlp in draft.blueprint.mlps if mlp.down not in able}
    if any(mlp.width_key is None for mlp in mlps):
        fixed_keys |= {None, _EXPERT_WIDTH_KEY}
    return [mlp for mlp in mlps if mlp.width_key not in fixed_keys]


def pad(draft: Draft, multiple: int) -> Draft | None:
    """Widen every paddable MLP to a multiple of `multiple`. Returns None if that would change nothing."""
    mlps = [mlp for mlp in paddable(draft) if mlp.width % multiple]
    if not mlps:
        return None
    config = draft.model.config
    replacements: dict[str, Linear | Tensor] = {}
    details = []
    for mlp in mlps:
        width = round_up(mlp.width, multiple)
        replacements |= _padded_mlp(draft.model, mlp, width)
        config = config.with_setting(str(mlp.width_key), width)
        details.append(f"{mlp.width_key} from {mlp.width} to {width}")
    padded = draft.replacing(replacements).with_config(config).with_new_blueprint()
    return padded.noting_each(RewriteKind.PAD, details)


def _can_pad(model: Model, mlp: Mlp) -> bool:
    """Whether rows of zero weights can follow the down projection's own."""
    down = model.linears.get(mlp.down)
    if down is None:
        return True
    spec = down.spec
    ends_on_a_word = spec.inputs * spec.bits % _WORD_BITS == 0
    # A zero weight is a code equal to its zero point, and no code is as large as 2^bits.
    return spec.full_groups and ends_on_a_word and not spec.zero_past_top


def _padded_mlp(model: Model, mlp: Mlp, width: int) -> dict[str, Linear | Tensor]:
    """The MLP's modules and biases at the new width."""
    channels = partial(_first_then_padding, mlp.width, width)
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
