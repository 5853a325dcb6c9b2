"""Infer a GPTQ module's bits and sizes from its shapes. gptq_misfits.py explains shapes that make no layer."""

from gptqkit.formats.faults import CheckpointError
from gptqkit.formats.fields import word_count
from gptqkit.formats.layer import BIT_WIDTHS, Spec
from gptqkit.formats.layouts import gptq_misfits
from gptqkit.formats.layouts.gptq_misfits import USUAL_BITS
from gptqkit.formats.layouts.shapes import check_dimensions_and_dtypes, group_size_candidates, group_size_for
from gptqkit.formats.layouts.stored import StoredModule, once_for_each_form
from gptqkit.formats.quantization_schemes import Scheme

# Those that we cannot read are tried too, so that they are named as unsupported and not as damage.
_ANY_WIDTH = (8, 7, 6, 5, 4, 3, 2, 1)
_WORD_SIZES = (8, 16, 32)


@once_for_each_form
def infer_spec(module: StoredModule, declared: Scheme) -> Spec:
    """The module's bits and sizes, from its shapes alone. The config only breaks ties."""
    if "zeros" not in module.parts:
        raise CheckpointError(module.lacks("zeros"))
    check_dimensions_and_dtypes(module)
    codes = module.parts["codes"]
    scales = module.parts["scales"]
    zeros = module.parts["zeros"]
    word_bits = 8 * codes.dtype.itemsize
    outputs = codes.shape[1]
    groups = scales.shape[0]
    if word_bits not in _WORD_SIZES or zeros.dtype.itemsize != codes.dtype.itemsize:
        raise gptq_misfits.word_sizes(module)
    if scales.shape[1] != outputs:
        raise gptq_misfits.output_counts(module)
    if zeros.shape[0] != groups:
        raise gptq_misfits.group_counts(module, declared)
    bits, inputs = _bits_and_inputs(module, declared, word_bits)
    return Spec(
        bits,
        inputs,
        outputs,
        _group_size(module, declared, inputs, groups),
        scales.dtype,
        symmetric=declared.sym is not False,
        act_order=bool(declared.desc_act) and groups > 1,
        word_bits=word_bits,
    )


def _bits_and_inputs(module: StoredModule, declared: Scheme, word_bits: int) -> tuple[int, int]:
    """The bit width at which both qzeros and qweight have their number of words, and the inputs that this gives."""
    rows, outputs = module.parts["codes"].shape
    zero_words = module.parts["zeros"].shape[1]
    tried = (declared.bits or USUAL_BITS, *_ANY_WIDTH)
    widths = [bits for bits in tried if word_count(outputs, bits, word_bits) == zero_words]
    if not widths:
        raise gptq_misfits.zero_words(module)
    g_idx = module.parts.get("g_idx")
    inputs = g_idx.shape[0] if g_idx else rows * word_bits // widths[0]
    for bits in widths:
        if word_count(inputs, bits, word_bits) == rows:
            if bits not in BIT_WIDTHS:
                raise gptq_misfits.unsupported_bits(module, bits)
            return bits, inputs
    raise gptq_misfits.input_counts(module, declared, widths, inputs)


def _group_size(module: StoredModule, declared: Scheme, inputs: int, groups: int) -> int:
    """The group size. Where neither g_idx nor the config can confirm it, only one must be possible."""
    group_size = group_size_for(inputs, groups, declared.group_size)
    if group_size is None:
        raise gptq_misfits.no_group_size(module, inputs, groups)
    if "g_idx" not in module.parts and group_size != declared.group_size and groups > 1:
        candidates = group_size_candidates(inputs, groups)
        if len(candidates) > 1:
            raise gptq_misfits.ambiguous_group_size(module, groups, candidates)
    return group_size
