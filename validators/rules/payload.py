"""Checks that read the bulk of a checkpoint: codes and unquantized tensors. They run with the scan."""

from typing import NamedTuple

import numpy as np

from gptqkit.formats.dtypes import Array, all_finite, is_float, magnitude_bits, non_finite, widened
from gptqkit.formats.faults import Fault
from gptqkit.formats.fields import unpack_rows, word_count
from gptqkit.formats.layer import Layer
from gptqkit.formats.model import Linear
from gptqkit.formats.rule import InEngines, Rule, Topic
from gptqkit.formats.survey import MINOR_SHARE
from gptqkit.formats.tensor import Tensor
from gptqkit.validators.rules.groups import BAD_PAYLOAD, BAD_SCALES

SCALE_UNDERFLOW = Rule(
    "scale-underflow",
    "warning",
    Topic.PACKED_VALUES,
    explanation=(
        "A few scales are zero although their codes vary. Those groups were too small for 16 bits and are lost."
    ),
    why=(
        "Each weight is rebuilt as scale * (code - zero point). If a group's weights are tiny, its scale rounds to"
        " zero when it is saved, and the whole group reads as zeros. Such weights contributed almost nothing, so a few"
        " lost groups rarely matter. Many are reported as bad-scales."
    ),
    example="One of a module's 512 scales was 0.00000001, which float16 stores as 0.",
    fix="None is usually needed. `gptqkit probe SRC` shows whether the model still predicts well.",
)
NON_FINITE_WEIGHT = Rule(
    "non-finite-weight",
    "error",
    Topic.PACKED_VALUES,
    explanation="An unquantized tensor holds NaN or infinity, which spreads to the model's output.",
    why=(
        "Embeddings, normalizations and biases stay as floats in a quantized model. Any sum that includes a NaN is"
        " NaN, so one bad value reaches every later layer. Loaders do not look for it: the server starts, and answers"
        ' "!!!!" or fails while sampling.'
    ),
    example=(
        "A bfloat16 model is cast to float16 before it is quantized, and one large value in a normalization becomes"
        " infinite."
    ),
    fix="Download the checkpoint again, or copy the tensor from the base model.",
    in_engines=InEngines.MISREAD,
)

_WORD_BITS = 32
# So many zero words are thousands of codes in a row at their lowest value, which no quantizer produces.
_BLANK_RUN_WORDS = 256
# So few are counted sooner than a search for blank runs is set up.
_FEW_WORDS = 1 << 14
# Unpacked codes are large, so only a few columns are held at a time.
_COLUMNS_AT_ONCE = 256
# Old checkpoints saved their attention masks, which hold -inf by design.
_MASKS = ("masked_bias", "attn.bias", "attention.bias", "causal_mask")
# Gemma 4's towers clip to these bounds, and an infinite one means no clipping.
_CLIP_BOUNDS = (".input_min", ".input_max", ".output_min", ".output_max")


class CodeSample(NamedTuple):
    """A corner of a layer's codes and the zero point of each, both [n, k]."""

    codes: Array
    zeros: Array


def check_codes(linear: Linear, layer: Layer) -> list[Fault]:
    """Look for codes that are constant, blank in part, or lost under a scale of zero."""
    if layer.codes.size >= _BLANK_RUN_WORDS and _is_constant(layer):
        return [_constant_codes(linear, int(layer.codes[0, 0]))]
    return _check_blank_stretches(linear, layer) + _check_zero_scales(linear, layer)


def may_be_damaged(band: Layer) -> bool:
    """A quick look at a run of a module's inputs. If no run may be damaged, `check_codes` finds nothing."""
    # A blank run covers one of these words or the first of the next band. A blank column crosses every row.
    sampled_words = band.codes.reshape(-1)[::_BLANK_RUN_WORDS]
    has_blanks = not (sampled_words.all() and band.codes[0].all() and magnitude_bits(band.scales).all())
    return has_blanks or _is_constant(band)


def _is_constant(layer: Layer) -> bool:
    """Whether every word is the same. A constant 3-bit code repeats only every three words."""
    codes = layer.codes
    if codes.item(0, -1) != codes.item(0, 0) or (codes[0] != codes[0, 0]).any():
        return False  # two words settle it for most sound layers, and the first row for any
    period = 3 if layer.bits == 3 else 1
    return all((codes[row::period] == codes[row, 0]).all() for row in range(min(period, len(codes))))


def _constant_codes(linear: Linear, word: int) -> Fault:
    if word == 0:
        return linear.fault(BAD_PAYLOAD, "The codes are blank: all zero.", cause="blank codes")
    message = f"The codes are constant: {word:#010x}."
    return linear.fault(BAD_PAYLOAD, message, cause="constant codes", data={"word": word})


def _check_blank_stretches(linear: Linear, layer: Layer) -> list[Fault]:
    """Look for zero bytes in the middle of a file, as an unfinished download leaves them."""
    if layer.codes.size <= _FEW_WORDS and np.count_nonzero(layer.codes) == layer.codes.size:
        return []
    starts = _blank_runs(layer.codes)
    if len(layer.codes) >= _BLANK_RUN_WORDS:
        # In a transposed layout, a stretch of the file is whole columns. A column starts at its own number.
        starts += _blank_columns(layer.codes)
    if not starts:
        return []

    word_rows, columns = np.divmod(starts, layer.outputs)
    rows = word_rows * _WORD_BITS // layer.bits
    groups = layer.g_idx[rows]
    # Code 0 is a zero weight where the scale or the zero point is 0, as in padding.
    has_scale = magnitude_bits(layer.scales)[groups, columns] > 0
    has_zero_point = layer.zero_points()[groups, columns] > 0
    damaged = np.flatnonzero(has_scale & has_zero_point)
    if not len(damaged):
        return []
    position = [int(rows[damaged[0]]), int(columns[damaged[0]])]
    message = f"A stretch of the codes is blank, from [input, output] = {position}."
    return [linear.fault(BAD_PAYLOAD, message, cause="blank stretch", data={"position": position})]


def _blank_runs(codes: Array) -> list[int]:
    """Where each aligned run of zero words starts, counting along the rows."""
    whole_runs = codes.size // _BLANK_RUN_WORDS
    runs = codes.reshape(-1)[: whole_runs * _BLANK_RUN_WORDS].reshape(-1, _BLANK_RUN_WORDS)
    # Only a run with a zero at each end is read in full.
    suspects = np.flatnonzero((runs[:, 0] | runs[:, -1]) == 0)
    if not len(suspects):
        return []
    blank = suspects[~runs[suspects].any(axis=1)]
    return list(blank * _BLANK_RUN_WORDS)


def _blank_columns(codes: Array) -> list[int]:
    suspects = np.flatnonzero((codes[0] | codes[-1]) == 0)
    if not len(suspects):
        return []
    return list(suspects[~codes[:, suspects].any(axis=0)])


def _check_zero_scales(linear: Linear, layer: Layer) -> list[Fault]:
    """A scale of zero is sound for a pruned group, whose codes are all one value. Under varied codes it is a loss."""
    magnitudes = magnitude_bits(layer.scales)
    # The survey reports a module whose scales are all zero.
    if np.count_nonzero(magnitudes) in (0, magnitudes.size):
        return []
    lost = _count_varied_groups(layer, magnitudes == 0)
    if not lost:
        return []
    rule = BAD_SCALES if lost > MINOR_SHARE * magnitudes.size else SCALE_UNDERFLOW
    message = f"{lost:,} of {magnitudes.size:,} scales are zero although their codes vary."
    data = {"lost": lost, "scales": magnitudes.size}
    return [linear.fault(rule, message, "scales", cause="zero under varied codes", data=data)]


def _count_varied_groups(layer: Layer, wanted: Array) -> int:
    """Of the groups that the [G, N] mask picks, count those whose codes are not all one value."""
    wanted_columns = np.flatnonzero(wanted.any(axis=0))
    count = 0
    for start in range(0, len(wanted_columns), _COLUMNS_AT_ONCE):
        columns = wanted_columns[start : start + _COLUMNS_AT_ONCE]
        codes = unpack_rows(layer.codes[:, columns].T, layer.bits, layer.inputs)
        for group in np.flatnonzero(wanted[:, columns].any(axis=1)):
            members = codes[:, layer.g_idx == group]
            varied = (members != members[:, :1]).any(axis=1)
            count += int(np.count_nonzero(wanted[group, columns] & varied))
    return count


def check_block(name: str, tensor: Tensor, block: Array, first_row: int) -> Fault | None:
    """The fault for the first value in a block of the tensor that is NaN or infinite, if any is."""
    if not is_float(tensor.dtype) or name.endswith(_MASKS + _CLIP_BOUNDS) or all_finite(block):
        return None
    position = np.argwhere(non_finite(block))[0].tolist()
    value = float(widened(block)[tuple(position)])
    position[0] += first_row
    shown = "NaN" if np.isnan(value) else str(value)
    message = f"The value at {position} is {shown}."
    return Fault(NON_FINITE_WEIGHT, message, tensor.file, name, cause=shown, data={"position": position})


def sample_codes(layer: Layer, rows: int = 256, columns: int = 1024) -> CodeSample:
    """Unpack the first rows of the layer's first columns."""
    rows = min(rows, layer.inputs)
    words = layer.codes[: word_count(rows, layer.bits), :columns]
    zeros = layer.zero_points()[layer.g_idx[:rows], :columns]
    return CodeSample(unpack_rows(words.T, layer.bits, rows), zeros.T)
