"""Check a stored module's shapes, and infer from them what the config may have got wrong."""

from gptqkit.formats.dtypes import FLOATS, name_of
from gptqkit.formats.faults import CheckpointError, Fault
from gptqkit.formats.fields import divide_up
from gptqkit.formats.layer import ONE_GROUP, Spec
from gptqkit.formats.layouts.base import outline_of
from gptqkit.formats.layouts.codec import Codec, Outline
from gptqkit.formats.layouts.rules import CONFIG_TENSOR_MISMATCH, PACKING_MISMATCH
from gptqkit.formats.layouts.stored import StoredModule, once_for_each_form
from gptqkit.formats.layouts.stored_linear import stored_linear
from gptqkit.formats.model import Linear

_DIMENSIONS = {"codes": 2, "scales": 2, "zeros": 2, "g_idx": 1, "shape": 1}
_FLOAT_DTYPES = set(FLOATS.values())


def check_dimensions_and_dtypes(module: StoredModule) -> None:
    """Raise unless each part has the number of dimensions and the sort of dtype that inference takes for granted."""
    for part, tensor in module.parts.items():
        dimensions = _DIMENSIONS[part]
        if len(tensor.shape) != dimensions or 0 in tensor.shape:
            message = f"The tensor must be {dimensions}-dimensional and not empty, but has shape {list(tensor.shape)}."
            raise module.misshapen(part, message, "dimensions")
        if part == "scales" and tensor.dtype not in _FLOAT_DTYPES:
            message = f"The tensor is {name_of(tensor.dtype)}, but scales must be floats."
            raise module.misshapen(part, message, "scales are not floats")
        if part != "scales" and tensor.dtype.kind not in "iu":
            message = f"The tensor is {name_of(tensor.dtype)}, not integers. A cast to float destroys packed values."
            raise module.misshapen(part, message, "not integers")


def checked_linear(codec: Codec, module: StoredModule, spec: Spec) -> Linear:
    """The module, if its tensors are exactly those that the codec writes for this spec."""
    _check_outline(module, (codec, spec))
    return stored_linear(codec, module, spec)


@once_for_each_form
def _check_outline(module: StoredModule, written_as: tuple[Codec, Spec]) -> None:
    if faults := _misfits(module, outline_of(*written_as)):
        raise CheckpointError(*faults)


def _misfits(module: StoredModule, expected: Outline) -> list[Fault]:
    """A fault for each part that is absent, surplus, or of another dtype or shape."""
    faults = []
    for part in sorted(expected.keys() | module.parts.keys()):
        tensor = module.parts.get(part)
        if tensor is None:
            faults.append(module.lacks(part))
        elif part not in expected:
            message = "The config says that the module has no such tensor."
            faults.append(module.fault(CONFIG_TENSOR_MISMATCH, part, message, "surplus part"))
        elif (tensor.dtype, tensor.shape) != expected[part]:
            dtype, shape = expected[part]
            found = f"{name_of(tensor.dtype)} {list(tensor.shape)}"
            message = f"The tensor is {found}, but the module needs {name_of(dtype)} {list(shape)}."
            data = {"shape": list(tensor.shape), "expected": list(shape)}
            faults.append(module.fault(PACKING_MISMATCH, part, message, "not as the layout has it", data=data))
    return faults


def group_size_for(inputs: int, groups: int, declared: int | None) -> int | None:
    """The group size that gives so many groups: the declared one if it does, else the likeliest, else None."""
    if declared is not None and declared > 0 and divide_up(inputs, declared) == groups:
        return declared
    if groups == 1:
        return ONE_GROUP
    return next(iter(group_size_candidates(inputs, groups)), None)


def group_size_candidates(inputs: int, groups: int) -> list[int]:
    """The usual group sizes that give so many groups: an even split, then a power of two with a short last group."""
    candidates = []
    if inputs % groups == 0:
        candidates.append(inputs // groups)
    power_of_two = least_power_of_two(divide_up(inputs, groups))
    if divide_up(inputs, power_of_two) == groups and power_of_two not in candidates:
        candidates.append(power_of_two)
    return candidates


def least_power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
