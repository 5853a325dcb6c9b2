"""Explain a GPTQ module whose shapes make no layer. Each function returns the error for one kind of misfit.

Where two tensors disagree, the blame goes to the one that the others, or the config, outvote.
"""

from gptqkit.formats.faults import FORMAT_UNSUPPORTED, CheckpointError
from gptqkit.formats.fields import word_count
from gptqkit.formats.layer import BIT_WIDTHS
from gptqkit.formats.layouts.rules import CONFIG_TENSOR_MISMATCH
from gptqkit.formats.layouts.shapes import group_size_for
from gptqkit.formats.layouts.stored import StoredModule
from gptqkit.formats.quantization_schemes import Scheme

USUAL_BITS = 4  # assumed where the config does not say
_OUTPUTS_IN_AWQ_WORD = 8


def word_sizes(module: StoredModule) -> CheckpointError:
    """qweight and qzeros are not made of words of one usual size."""
    codes = module.parts["codes"]
    zeros = module.parts["zeros"]
    message = f"qweight is {codes.dtype} and qzeros {zeros.dtype}; both must be int32, int16 or int8."
    culprit = "zeros" if _word_bits(module) == 32 else "codes"
    return module.misshapen(culprit, message, "word size")


def output_counts(module: StoredModule) -> CheckpointError:
    """qweight and scales have different numbers of columns."""
    code_columns = module.parts["codes"].shape[1]
    groups, outputs = module.parts["scales"].shape
    zero_rows, zero_columns = module.parts["zeros"].shape
    if code_columns == zero_columns and outputs == _OUTPUTS_IN_AWQ_WORD * code_columns:
        message = "The tensors have AWQ's shapes, but the config says GPTQ."
        fix = 'Set `quant_method` to "awq".'
        return CheckpointError(module.fault(CONFIG_TENSOR_MISMATCH, "codes", message, "AWQ's shapes", fix))
    scales_fit_zeros = any(word_count(outputs, bits, _word_bits(module)) == zero_columns for bits in BIT_WIDTHS)
    if scales_fit_zeros and zero_rows == groups:
        return _blame(module, "codes", f"scales and qzeros have {outputs} outputs", "outputs")
    return _blame(module, "scales", f"qweight has {code_columns} outputs", "outputs")


def group_counts(module: StoredModule, declared: Scheme) -> CheckpointError:
    """scales and qzeros have different numbers of rows."""
    if _fits_declared_groups(module, declared, _inputs_at(module, declared.bits or USUAL_BITS)):
        return _blame(module, "zeros", f"the scales have {_groups_in(module, 'scales')}", "groups")
    return _blame(module, "scales", f"qzeros has {_groups_in(module, 'zeros')}", "groups")


def zero_words(module: StoredModule) -> CheckpointError:
    """qzeros has a number of columns that no bit width gives."""
    outputs = module.parts["codes"].shape[1]
    return _blame(module, "zeros", f"no bit width packs {outputs} zero points into that many words", "no bit width")


def input_counts(module: StoredModule, declared: Scheme, widths: list[int], inputs: int) -> CheckpointError:
    """qweight does not hold g_idx's inputs at any of the `widths` that qzeros allows."""
    if declared.bits and declared.bits not in widths and inputs * declared.bits == _column_bits(module):
        return _blame(module, "zeros", f"qweight and g_idx imply {declared.bits} bits", "bits")
    bits = widths[0]
    held = _inputs_at(module, bits)
    if _fits_declared_groups(module, declared, inputs) and not _fits_declared_groups(module, declared, held):
        return _blame(module, "codes", f"g_idx has {inputs} inputs and qzeros implies {bits} bits", "inputs")
    return _blame(module, "g_idx", f"qweight holds {held} inputs at {bits} bits", "inputs")


def unsupported_bits(module: StoredModule, bits: int) -> CheckpointError:
    """The shapes agree, on a width that has no one packing."""
    message = f"The shapes imply {bits} bits. Only 2, 3, 4 and 8 have one known packing."
    return CheckpointError(module.fault(FORMAT_UNSUPPORTED, "codes", message, "bits", data={"bits": bits}))


def no_group_size(module: StoredModule, inputs: int, groups: int) -> CheckpointError:
    """scales has a number of rows that no usual group size gives."""
    return _blame(module, "scales", f"no usual group size makes {groups} groups of {inputs} inputs", "no group size")


def ambiguous_group_size(module: StoredModule, groups: int, sizes: list[int]) -> CheckpointError:
    """Two group sizes fit, and nothing says which is meant."""
    message = f"With no g_idx, its {groups} groups could have size {sizes[0]} or {sizes[1]}."
    fix = "Set the true `group_size` in the config."
    fault = module.fault(CONFIG_TENSOR_MISMATCH, "scales", message, "ambiguous group size", fix, {"sizes": sizes})
    return CheckpointError(fault)


def _groups_in(module: StoredModule, part: str) -> str:
    groups = module.parts[part].shape[0]
    return "1 group" if groups == 1 else f"{groups} groups"


def _blame(module: StoredModule, part: str, contradiction: str, cause: str) -> CheckpointError:
    message = f"The shape of {module.suffixes[part]} is {list(module.parts[part].shape)}, but {contradiction}."
    return module.misshapen(part, message, f"{module.suffixes[part]}: {cause}")


def _word_bits(module: StoredModule) -> int:
    return 8 * module.parts["codes"].dtype.itemsize


def _column_bits(module: StoredModule) -> int:
    """The length of one output's stream of codes."""
    return module.parts["codes"].shape[0] * _word_bits(module)


def _inputs_at(module: StoredModule, bits: int) -> int:
    return _column_bits(module) // bits


def _fits_declared_groups(module: StoredModule, declared: Scheme, inputs: int) -> bool:
    """Whether so many inputs, in groups of the declared size, give scales its number of rows."""
    groups = module.parts["scales"].shape[0]
    return group_size_for(inputs, groups, declared.group_size) == declared.group_size
