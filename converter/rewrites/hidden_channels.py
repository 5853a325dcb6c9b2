"""An MLP's hidden channels, which nothing outside the MLP sees. Fold, pad and rescale all work on them."""

from collections.abc import Callable
from functools import partial

import numpy as np

from gptqkit.converter.rewrites.draft import Draft
from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.blueprint import Mlp
from gptqkit.formats.dtypes import Array
from gptqkit.formats.layer import Layer
from gptqkit.formats.layouts.strips import is_large
from gptqkit.formats.loader_tensors import fixed_mlps
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.tensor import Tensor, computed_whole
from gptqkit.formats.transforms import reorder_outputs_in_place, take_along, take_outputs

# In an index of channels: a new channel, all of whose weights are zero.
PADDING = -1


def _is_whole(model: Model, mlp: Mlp) -> bool:
    """Whether the model has every module of the MLP."""
    return all(model.module(name) for name in (*mlp.feeders, mlp.down))


def whole_mlps(draft: Draft) -> list[Mlp]:
    """The MLPs that can be rewritten. There are none in a family that is not known."""
    if draft.blueprint is None or draft.keeps_channels:
        return []
    # A tensor of unknown use may depend on the order, the count or the scale of the channels.
    fixed = fixed_mlps(draft.model, draft.blueprint)
    return [mlp for mlp in draft.blueprint.mlps if mlp.down not in fixed and _is_whole(draft.model, mlp)]


def rearranged_feeders(model: Model, mlp: Mlp, width: int, channels: Callable[[], Array]) -> dict[str, Linear | Tensor]:
    """The MLP's gate and up, with their biases, rewritten so that new channel r is old channel `channels()[r]`."""
    replacements: dict[str, Linear | Tensor] = {}
    outputs = mlp.copies * width
    index = partial(output_index, channels, mlp.copies, mlp.width)
    for name in mlp.feeders:
        if linear := model.linears.get(name):
            spec = linear.spec._replace(outputs=outputs)
            replacements[name] = linear.derive(spec, partial(_with_outputs, linear, index))
        if weight := model.tensors.get(f"{name}.weight"):
            axis = 1 if roles.stores_inputs_first(model.decoder_type, name) else 0
            replacements[f"{name}.weight"] = rearranged_tensor(weight, axis, outputs, index)
        if bias := model.tensors.get(f"{name}.bias"):
            replacements[f"{name}.bias"] = rearranged_tensor(bias, 0, outputs, index)
    return replacements


def rearranged_tensor(tensor: Tensor, axis: int, size: int, index: Callable[[], Array]) -> Tensor:
    """The tensor's slices along `axis`, in the order of `index()`, which has `size` entries."""
    shape = (*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])
    return computed_whole(tensor.dtype, shape, tensor.file, lambda: take_along(tensor.read(), index(), axis))


def output_index(channels: Callable[[], Array], copies: int, old_width: int) -> Array:
    """The channels as an index of a feeder's outputs. A fused gate and up holds them twice over."""
    chosen = channels()
    is_padding = chosen == PADDING
    return np.concatenate([np.where(is_padding, PADDING, chosen + copy * old_width) for copy in range(copies)])


def _with_outputs(linear: Linear, index: Callable[[], Array]) -> Layer:
    outputs = index()
    if is_large(linear.spec) and len(outputs) == linear.spec.outputs:
        return reorder_outputs_in_place(linear.layer(), outputs)
    return take_outputs(linear.layer(), outputs)
