"""Infer a module's settings from its shapes, for the layouts whose config may be wrong."""

from collections.abc import Mapping

from gptqkit.formats.dtypes import FLOATS, name_of
from gptqkit.formats.faults import CheckpointError, unreadable
from gptqkit.formats.layouts.codec import Codec
from gptqkit.formats.layouts.rules import PACKING_MISMATCH
from gptqkit.formats.tensor import Tensor

_RANKS = {"codes": 2, "scales": 2, "zeros": 2, "g_idx": 1, "shape": 1}
_FLOAT_DTYPES = set(FLOATS.values())


def misshapen(codec: Codec, module: str, stored: Mapping[str, Tensor], part: str, message: str) -> CheckpointError:
    return unreadable(PACKING_MISMATCH, message, stored[part].file, f"{module}.{codec.suffixes[part]}")


def check_kinds(codec: Codec, module: str, stored: Mapping[str, Tensor]) -> None:
    """Ranks and kinds of dtype, which inference takes for granted."""
    for part, tensor in stored.items():
        if len(tensor.shape) != _RANKS[part] or 0 in tensor.shape:
            message = f"Its shape is {list(tensor.shape)}, but it must have {_RANKS[part]} dimension(s), none empty."
            raise misshapen(codec, module, stored, part, message)
        if part == "scales" and tensor.dtype not in _FLOAT_DTYPES:
            raise misshapen(codec, module, stored, part, f"It is {name_of(tensor.dtype)}, but scales must be floats.")
        if part != "scales" and tensor.dtype.kind not in "iu":
            message = f"It is {name_of(tensor.dtype)}, but must hold integers. A cast to float destroys packed values."
            raise misshapen(codec, module, stored, part, message)


def group_size_for(inputs: int, groups: int, declared: int | None) -> int | None:
    """The group size that gives so many groups: the declared one if it does, else the likeliest."""
    if declared is not None and declared > 0 and -(-inputs // declared) == groups:
        return declared
    if groups == 1:
        return -1
    return next(iter(group_size_candidates(inputs, groups)), None)


def group_size_candidates(inputs: int, groups: int) -> list[int]:
    even = [] if inputs % groups else [inputs // groups]
    power_of_two = 1 << (-(-inputs // groups) - 1).bit_length()
    return even + ([power_of_two] if -(-inputs // power_of_two) == groups and power_of_two not in even else [])
