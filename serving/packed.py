"""Shard and fuse a kernel's own tensors by slicing them, with no repack."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from gptqkit.formats.dtypes import Array
from gptqkit.formats.fields import round_up
from gptqkit.formats.kernels import plugin
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts import rocm
from gptqkit.formats.layouts.codec import PERM, Codec, KernelCodec
from gptqkit.formats.layouts.marlin_codec import MarlinCodec, permute_grouped, permute_single

Parts: TypeAlias = dict[str, Array]


class Window(NamedTuple):
    """One rank's share of a module. In an act-order module, `inputs` counts sorted rows."""

    inputs: range
    outputs: range


def output_axis(codec: Codec) -> int:
    """The axis along which the codec's tensors hold a layer's outputs."""
    return 0 if codec in (rocm.MOE, rocm.HYBRID) else 1


def can_cut(codec: KernelCodec, spec: Spec, window: Window, is_last: bool) -> bool:
    """Whether the tensors come apart at the window's edges. `is_last`: nothing follows it in its fused layer."""
    own = plugin.OWN_KERNELS.get(codec)
    if own is None:
        return False
    inputs = len(window.inputs)
    whole_groups = spec.groups == 1 or inputs % spec.group_size == 0
    rows_part = inputs == spec.inputs or (whole_groups and inputs % own.input_step == 0)
    step = own.output_step(spec.bits)
    # The last part may end inside a tile, where the rest of the tile is padding.
    ends_in_padding = is_last and window.outputs.stop == spec.outputs
    columns_part = window.outputs.start % step == 0 and (window.outputs.stop % step == 0 or ends_in_padding)
    return rows_part and columns_part


def rank_spec(spec: Spec, inputs: int, outputs: int) -> Spec:
    """The spec of a rank's share, with its rows sorted."""
    group_size = plugin.rank_group_size(spec, inputs)
    return spec._replace(inputs=inputs, outputs=outputs, group_size=group_size, act_order=False)


def cut(codec: KernelCodec, spec: Spec, parts: Mapping[str, Array], window: Window) -> Parts:
    """Views of the window, for `join`. Marlin's scales come out in the grouped order, however many rows they have."""
    own = plugin.OWN_KERNELS[codec]
    stored = codec.padded(spec) if isinstance(codec, MarlinCodec) else spec
    result = {}
    for part in parts.keys() - {PERM}:
        values = _outputs_last(codec, parts[part])
        if part == "scales" and isinstance(codec, MarlinCodec) and len(values) == 1:
            values = permute_grouped(permute_single(values))
        if part == "codes":
            rows = _stored_slice(window.inputs, own.input_step, stored.inputs, len(values))
        else:
            rows = _groups_of(window.inputs, spec)
        columns = _stored_slice(window.outputs, own.output_step(spec.bits), stored.outputs, values.shape[1])
        result[part] = _outputs_last(codec, values[rows, columns])
    return result


def _outputs_last(codec: KernelCodec, values: Array) -> Array:
    """A view with the outputs along the columns. Applied twice, it gives the codec's own order back."""
    return values.T if output_axis(codec) == 0 else values


def _stored_slice(channels: range, step: int, total: int, length: int) -> slice:
    """Where these channels lie on an axis that packs `total` of them into `length` entries, in whole steps."""
    stop = min(round_up(channels.stop, step), total)
    return slice(channels.start * length // total, stop * length // total)


def _groups_of(inputs: range, spec: Spec) -> slice:
    if spec.groups == 1:
        return slice(1)
    return slice(inputs.start // spec.group_size, inputs.stop // spec.group_size)


def join(codec: KernelCodec, spec: Spec, pieces: Sequence[Parts]) -> Parts:
    """Fuse what `cut` gave into what `codec.pack` would give for the rank's share, which `spec` describes."""
    parts = {part: np.concatenate([piece[part] for piece in pieces], output_axis(codec)) for part in pieces[0]}
    if not isinstance(codec, MarlinCodec):
        return parts
    for part, (_, shape) in codec.sorted_outline(spec).items():
        padding = [(0, wanted - found) for wanted, found in zip(shape, parts[part].shape, strict=True)]
        parts[part] = np.pad(parts[part], padding)
    # The kernel picks the order of the scales by the number of rows that it is handed.
    if len(parts["scales"]) == 1:
        parts["scales"] = permute_single(permute_grouped(parts["scales"]))
    return parts
