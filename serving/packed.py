"""Shard and fuse a kernel's own tensors by slicing them, with no repack."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from gptqkit.formats.dtypes import Array
from gptqkit.formats.fields import round_up
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts import rocm
from gptqkit.formats.layouts.codec import KernelCodec
from gptqkit.formats.layouts.marlin import MarlinCodec, permute_grouped, permute_single

Parts: TypeAlias = dict[str, Array]
_OUTPUTS_FIRST = (rocm.MOE, rocm.HYBRID)


class Window(NamedTuple):
    """One rank's share of a module. In an act-order module, `inputs` counts sorted rows."""

    inputs: range
    outputs: range


def _steps(codec: KernelCodec, bits: int) -> tuple[int, int]:
    """The multiples of inputs and of outputs at which the bytes come apart."""
    if isinstance(codec, MarlinCodec):
        return 16, 64
    return (8 if codec in (rocm.TRITON, rocm.MOE) else 32), (32 if bits == 3 else 32 // bits)


def can_cut(codec: KernelCodec, spec: Spec, window: Window, is_last: bool) -> bool:
    """Only the last part of a fused layer may end inside a tile, and only where the rest of the tile is padding."""
    (input_step, output_step), inputs, outputs = _steps(codec, spec.bits), len(window.inputs), window.outputs
    whole_rows = inputs % input_step == 0 and (spec.groups == 1 or inputs % spec.group_size == 0)
    ends_well = outputs.stop % output_step == 0 or (is_last and outputs.stop == spec.outputs)
    return (inputs == spec.inputs or whole_rows) and outputs.start % output_step == 0 and ends_well


def shard_spec(spec: Spec, inputs: int, outputs: int) -> Spec:
    part_of_one_group = spec.groups == 1 and inputs % spec.group_size
    return spec._replace(
        inputs=inputs, outputs=outputs, group_size=-1 if part_of_one_group else spec.group_size, act_order=False
    )


def cut(codec: KernelCodec, spec: Spec, parts: Mapping[str, Array], window: Window) -> Parts:
    """Views, for `join`. Marlin's scales come out in the grouped order, however many rows they have."""
    stored = codec.padded(spec) if isinstance(codec, MarlinCodec) else spec
    (input_step, output_step), (inputs, outputs) = _steps(codec, spec.bits), window

    def share(span: range, step: int, total: int, length: int) -> slice:
        return slice(span.start * length // total, min(round_up(span.stop, step), total) * length // total)

    groups = slice(1) if spec.groups == 1 else slice(inputs.start // spec.group_size, inputs.stop // spec.group_size)
    result = {}
    for part in parts.keys() - {"g_idx"}:
        values = parts[part].T if codec in _OUTPUTS_FIRST else parts[part]
        if part == "scales" and isinstance(codec, MarlinCodec) and len(values) == 1:
            values = permute_grouped(permute_single(values))
        rows = share(inputs, input_step, stored.inputs, len(values)) if part == "codes" else groups
        values = values[rows, share(outputs, output_step, stored.outputs, values.shape[1])]
        result[part] = values.T if codec in _OUTPUTS_FIRST else values
    return result


def join(codec: KernelCodec, spec: Spec, pieces: Sequence[Parts]) -> Parts:
    """What `codec.pack` would give for the fused shard, which `spec` describes."""
    axis = int(codec not in _OUTPUTS_FIRST)
    parts = {part: np.concatenate([piece[part] for piece in pieces], axis) for part in pieces[0]}
    if isinstance(codec, MarlinCodec):
        for part, (_, shape) in codec.sorted_outline(spec).items():
            parts[part] = np.pad(parts[part], [(0, a - b) for a, b in zip(shape, parts[part].shape, strict=True)])
        # The kernel picks the order of the scales by the number of rows that it is handed.
        if len(parts["scales"]) == 1:
            parts["scales"] = permute_single(permute_grouped(parts["scales"]))
    return parts
