"""AWQ-GEMM: 4 bits, true zero points, no g_idx.

qweight [K, N/8] and qzeros [G, N/8]: field i of a word holds output 0, 2, 4, 6, 1, 3, 5, 7 of its eight. scales [G, N].
"""

from collections.abc import Mapping
from functools import cache

import numpy as np

from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.dtypes import BFLOAT16, FLOAT16, INT32, Array
from gptqkit.formats.faults import CheckpointError, Fault
from gptqkit.formats.fields import pack_rows, unpack_rows
from gptqkit.formats.kernels.reasons import Reason, SpecCheck
from gptqkit.formats.layer import Groups, Layer, Spec, in_order, none_if_symmetric
from gptqkit.formats.layouts import gptq
from gptqkit.formats.layouts.along_outputs import pack_along_outputs, unpack_along_outputs
from gptqkit.formats.layouts.awq_config import modules_to_not_convert
from gptqkit.formats.layouts.base import Layout, QuantMethod
from gptqkit.formats.layouts.codec import Codec, Outline
from gptqkit.formats.layouts.gptq_config import provenance
from gptqkit.formats.layouts.quark import FieldFormat, check_fields, field_format
from gptqkit.formats.layouts.reading import Contents, Signs, StoredCheckpoint, read_modules
from gptqkit.formats.layouts.rules import CONFIG_TENSOR_MISMATCH, LAYOUT_UNSUPPORTED
from gptqkit.formats.layouts.shapes import check_dimensions_and_dtypes, checked_linear, group_size_for
from gptqkit.formats.layouts.stored import StoredModule, claim_modules
from gptqkit.formats.layouts.strips import Axis
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.quantization_config import QuantizationConfig

_BITS = 4
_PER_WORD = 8
_SIGN_BITS = np.uint32(0x88888888)


def _evens_first(columns: Array) -> Array:
    """Put each eight columns into the order of a word's fields."""
    result = np.empty_like(columns)
    for field, output in enumerate((0, 2, 4, 6, 1, 3, 5, 7)):
        result[:, field::8] = columns[:, output::8]
    return result


def _by_output(fields: Array) -> Array:
    """Put fields back into the order of the outputs.

    The kernel shifts a word right by 4i to get outputs 2i and 2i + 1 from its two halves.
    """
    result = np.empty_like(fields)
    for i in range(4):
        result[:, 2 * i :: 8] = fields[:, i::8]
        result[:, 2 * i + 1 :: 8] = fields[:, i + 4 :: 8]
    return result


class AwqCodec(Codec):
    """AWQ's tensors. They have GPTQ's names, and a g_idx among them is a fault."""

    name = "awq"
    suffixes = gptq.SUFFIXES
    scale_dtypes = (FLOAT16, BFLOAT16)
    axis = Axis.INPUTS

    def refusals(self, spec: Spec) -> list[Reason]:
        check = SpecCheck(spec).bits(_BITS).in_order().whole_groups().multiples(_PER_WORD, _PER_WORD)
        return check.zeros_fit_fields().scales(self.scale_dtypes).reasons

    def outline(self, spec: Spec) -> Outline:
        words = spec.outputs // _PER_WORD
        return {
            "codes": (INT32, (spec.inputs, words)),
            "zeros": (INT32, (spec.groups, words)),
            "scales": (spec.scale_dtype, (spec.groups, spec.outputs)),
        }

    def pack(self, layer: Layer, spec: Spec) -> dict[str, Array]:
        return {
            "codes": pack_along_outputs(_evens_first(layer.codes), _BITS).view(np.int32),
            "zeros": pack_rows(_evens_first(layer.zero_points()), _BITS).view(np.int32),
            "scales": layer.scales,
        }

    def unpack_groups(self, parts: Mapping[str, Array], spec: Spec) -> Groups:
        zeros = _by_output(unpack_rows(parts["zeros"], _BITS, spec.outputs))
        return Groups(parts["scales"], none_if_symmetric(zeros, _BITS), in_order(spec.inputs, spec.group_size))

    def unpack_codes(self, parts: Mapping[str, Array], spec: Spec) -> Array:
        return _by_output(unpack_along_outputs(parts["codes"], _BITS))


class QuarkCodec(AwqCodec):
    """Reads Quark's variants of AWQ's tensors. Nothing writes them."""

    def __init__(self, fields: FieldFormat) -> None:
        self._fields = fields

    def unpack_groups(self, parts: Mapping[str, Array], spec: Spec) -> Groups:
        return super().unpack_groups({**parts, "zeros": self._as_standard(parts["zeros"])}, spec)

    def unpack_codes(self, parts: Mapping[str, Array], spec: Spec) -> Array:
        return super().unpack_codes({**parts, "codes": self._as_standard(parts["codes"])}, spec)

    def _as_standard(self, stored: Array) -> Array:
        """The words that AutoAWQ would have written."""
        words = stored.view(np.uint32)
        if self._fields.signed:
            words = words ^ _SIGN_BITS  # adds 8 to each field, of the codes and the zero points alike
        if self._fields.in_sequence:
            outputs = unpack_rows(words, _BITS, words.shape[1] * _PER_WORD)
            words = pack_rows(_evens_first(outputs), _BITS)
        return words.view(np.int32)


CODEC = AwqCodec()


@cache
def _codec_for(fields: FieldFormat) -> AwqCodec:
    """One codec for each format, since outlines are remembered by codec."""
    return CODEC if fields.is_standard else QuarkCodec(fields)


def describe(module: StoredModule, quantization: QuantizationConfig) -> Linear:
    """The module, with its sizes taken from its shapes."""
    check_dimensions_and_dtypes(module)
    inputs, code_columns = module.parts["codes"].shape
    scales = module.parts["scales"]
    groups, outputs = scales.shape
    if code_columns == outputs:
        message = "The tensor has GPTQ's shape, but `quant_method` says AWQ."
        fix = 'Set `quant_method` to "gptq".'
        raise CheckpointError(module.fault(CONFIG_TENSOR_MISMATCH, "codes", message, "GPTQ's shapes", fix))
    group_size = group_size_for(inputs, groups, quantization.base.group_size)
    if group_size is None or inputs % _PER_WORD or outputs % _PER_WORD:
        message = f"The shape of the scales does not fit {inputs} inputs at 4 bits."
        raise module.misshapen("scales", message, "scales: inputs")
    codec = _codec_for(field_format(quantization))
    return checked_linear(codec, module, Spec(_BITS, inputs, outputs, group_size, scales.dtype, symmetric=False))


class Awq(Layout):
    """An AWQ checkpoint in the GEMM format."""

    name = "awq"
    method = QuantMethod.AWQ
    uniform = True
    dense_head = True

    def packed_suffixes(self) -> set[str]:
        return {CODEC.suffixes["codes"]}

    def recognises(self, signs: Signs) -> bool:
        return signs.method == self.method.value and signs.format in (None, "gemm", "gptq")

    def read(self, stored: StoredCheckpoint) -> Contents:
        claimed = claim_modules(stored.weights.tensors, CODEC.suffixes, gptq.TELLING_PARTS)
        check_fields(stored, claimed.modules)
        return read_modules(self, stored, claimed, lambda module: describe(module, stored.quantization))

    def codec(self, module: str, spec: Spec) -> Codec:
        return CODEC

    def model_refusals(self, model: Model, tp: int) -> list[Fault]:
        sizes = sorted({linear.spec.group_size for linear in model.linears.values()})
        if len(sizes) <= 1:
            return []
        message = f"AWQ has one group size for a model, and this one has {sizes}."
        return [Fault(LAYOUT_UNSUPPORTED, message, fatal=True, cause="several group sizes", data={"sizes": sizes})]

    def quantization_config(self, model: Model) -> Json:
        quantization: Json = {
            "quant_method": self.method.value,
            "bits": _BITS,
            "group_size": next(iter(model.linears.values())).spec.group_size,
            "zero_point": True,
            "version": "gemm",
        }
        if dense := modules_to_not_convert(model):
            quantization["modules_to_not_convert"] = dense
        quantization["meta"] = provenance(model)
        return quantization

    def loaded_by(self, model: Model) -> list[str]:
        return [
            "vLLM, SGLang, lmdeploy and transformers, as any AWQ checkpoint. `gptqkit inspect DST` has the details."
        ]


AWQ = Awq()
LAYOUTS = (AWQ,)
