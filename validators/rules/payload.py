"""Checks that read the bulk of a checkpoint: codes and unquantized tensors."""

import numpy as np

from gptqkit.formats.dtypes import Array, all_finite, is_float, magnitude_bits, non_finite, widened
from gptqkit.formats.faults import Fault
from gptqkit.formats.fields import unpack_rows
from gptqkit.formats.layer import Layer
from gptqkit.formats.layouts.rules import ZERO_CONVENTION
from gptqkit.formats.model import Linear
from gptqkit.formats.rule import InEngines, Rule, Topic
from gptqkit.formats.survey import MINOR_SHARE
from gptqkit.formats.tensor import Tensor
from gptqkit.validators.rules.groups import BAD_PAYLOAD, BAD_SCALES
from gptqkit.validators.rules.subject import Subject

SCALE_UNDERFLOW = Rule(
    "scale-underflow",
    "warning",
    Topic.PACKED_VALUES,
    explanation=(
        "A few scales are zero although their codes vary. Those groups were too small for 16 bits and are lost."
    ),
    fix="Usually harmless. `gptqkit probe SRC --against BASE` measures the effect.",
)
NON_FINITE_WEIGHT = Rule(
    "non-finite-weight",
    "error",
    Topic.PACKED_VALUES,
    explanation="An unquantized tensor holds NaN or infinity, which spreads to every logit.",
    fix="Download the checkpoint again, or copy the tensor from the base model.",
    in_engines=InEngines.MISREAD,
)


_BLANK_RUN = 256  # words: thousands of codes in a row at their lowest value, which no quantizer produces
_COLUMNS_AT_ONCE = 256
_SAMPLED_MODULES = 7
_MASKS = ("masked_bias", "attn.bias", "attention.bias", "causal_mask")


def check_codes(linear: Linear, layer: Layer) -> list[Fault]:
    words = layer.codes.reshape(-1)
    if len(words) >= _BLANK_RUN and _repeats(layer):
        message = "The codes are blank: all zero." if not words[0] else f"The codes are constant: {words[0]:#010x}."
        return [linear.fault(BAD_PAYLOAD, message)]
    return _blank_stretch(linear, layer) + _zero_scales(linear, layer)


def _repeats(layer: Layer) -> bool:
    codes, period = layer.codes, 3 if layer.bits == 3 else 1
    if (codes[0] != codes[0, 0]).any():
        return False
    return all((codes[row::period] == codes[row, 0]).all() for row in range(min(period, len(codes))))


def _blank_stretch(linear: Linear, layer: Layer) -> list[Fault]:
    """Zero bytes in the middle of a file: a run along a row, or whole columns where the layout is transposed."""
    codes, outputs = layer.codes, layer.outputs
    runs = codes.reshape(-1)[: codes.size // _BLANK_RUN * _BLANK_RUN].reshape(-1, _BLANK_RUN)
    suspects = np.flatnonzero((runs[:, 0] | runs[:, -1]) == 0)
    starts = suspects[~runs[suspects].any(axis=1)] * _BLANK_RUN if len(suspects) else suspects
    if len(codes) >= _BLANK_RUN:
        columns = np.flatnonzero((codes[0] | codes[-1]) == 0)
        starts = np.append(starts, columns[~codes[:, columns].any(axis=0)]) if len(columns) else starts
    if not len(starts):
        return []
    # Code 0 is a zero weight where the scale or the zero point is 0, as in padding.
    rows, columns = starts // outputs * 32 // layer.bits, starts % outputs
    place = layer.g_idx[rows], columns
    live = np.flatnonzero((magnitude_bits(layer.scales)[place] > 0) & (layer.zero_points()[place] > 0))
    if not len(live):
        return []
    message = f"A stretch of the codes is blank, from [k, n] = [{rows[live[0]]}, {columns[live[0]]}]."
    return [linear.fault(BAD_PAYLOAD, message)]


def _zero_scales(linear: Linear, layer: Layer) -> list[Fault]:
    magnitudes = magnitude_bits(layer.scales)
    if magnitudes.min() or not magnitudes.max():
        return []
    zero = magnitudes == 0
    columns, lost = np.flatnonzero(zero.any(axis=0)), 0
    for start in range(0, len(columns), _COLUMNS_AT_ONCE):
        some = columns[start : start + _COLUMNS_AT_ONCE]
        codes = unpack_rows(layer.codes[:, some].T, layer.bits, layer.inputs)
        for group in np.flatnonzero(zero[:, some].any(axis=1)):
            members = codes[:, layer.g_idx == group]
            lost += int(np.count_nonzero(zero[group, some] & (members != members[:, :1]).any(axis=1)))
    if not lost:
        return []
    rule = BAD_SCALES if lost > MINOR_SHARE * zero.size else SCALE_UNDERFLOW
    return [linear.fault(rule, f"{lost:,} of {zero.size:,} scales are zero although their codes vary.", "scales")]


def check_block(name: str, tensor: Tensor, block: Array, first_row: int) -> Fault | None:
    """The fault for the first value in a block of the tensor that is NaN or infinite, if any is."""
    if not is_float(tensor.dtype) or name.endswith(_MASKS) or all_finite(block):
        return None
    index = np.argwhere(non_finite(block))[0]
    value = float(widened(block)[tuple(index)])
    index[0] += first_row
    message = f"The value at {index.tolist()} is {'NaN' if np.isnan(value) else value}."
    return Fault(NON_FINITE_WEIGHT, message, tensor.file, name)


def sample_codes(layer: Layer, rows: int = 256, columns: int = 1024) -> tuple[Array, Array]:
    """A corner of the layer's codes, [n, k], and the zero point of each."""
    rows = min(rows, layer.inputs)
    codes = unpack_rows(layer.codes[: -(-rows * layer.bits // 32), :columns].T, layer.bits, rows)
    return codes, layer.zero_points()[layer.g_idx[:rows], :columns].T


def check_asymmetric_convention(subject: Subject) -> list[Fault]:
    """Weights centre on zero, so codes centre on their zero points. One whole step off means the other format."""
    model = subject.model
    if not model.layout.is_gptq or subject.options.zero_format or subject.options.headers_only:
        return []
    asymmetric = [linear for linear in model.linears.values() if not linear.spec.symmetric]
    sampled = asymmetric[:: max(len(asymmetric) // _SAMPLED_MODULES, 1)][:_SAMPLED_MODULES]
    offsets = []
    for linear in sampled:
        codes, zeros = sample_codes(linear.layer())
        steps = codes - zeros
        # Codes that do not follow their zero points, as in random test data, show nothing.
        if steps.size >= 4096 and steps.var() < codes.var() + 0.25 * zeros.var():
            offsets.append((float(steps.mean()), float(steps.std()) / steps.size**0.5))
    wrong = -1 if model.layout.name == "gptq" else 1
    if (
        not offsets
        or 2 * len(offsets) <= len(sampled)
        or any(abs(mean - wrong) > 0.35 + 4 * noise for mean, noise in offsets)
    ):
        return []
    mean = float(np.mean([mean for mean, _ in offsets]))
    if abs(mean - wrong) > 0.3:
        return []
    stated, other = ("v1", "v2") if model.layout.name == "gptq" else ("v2", "v1")
    message = (
        f"`checkpoint_format` says {stated}, but read so, the weights lie {mean:+.2f} steps from zero on average."
        f" The zero points look like {other}."
    )
    fix = f"Give --zero-format {other} to read them so, or --zero-format {stated} to keep the label."
    return [sampled[0].fault(ZERO_CONVENTION, message, "zeros", fix=fix)]


CHECKS = (check_asymmetric_convention,)
