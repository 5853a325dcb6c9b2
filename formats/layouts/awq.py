"""AWQ-GEMM: 4 bits, true zero points, no g_idx.

qweight [K, N/8] and qzeros [G, N/8]: field i of a word holds output 0, 2, 4, 6, 1, 3, 5, 7 of its eight. scales [G, N].
"""

from collections.abc import Mapping

import numpy as np

from gptqkit.formats.architectures import roles
from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.dtypes import BFLOAT16, FLOAT16, INT32, Array
from gptqkit.formats.faults import CheckpointError, Fault, unreadable
from gptqkit.formats.fields import pack_rows, unpack_rows
from gptqkit.formats.kernels.reasons import Reason, SpecCheck
from gptqkit.formats.layer import Groups, Layer, Spec, in_order, none_if_symmetric
from gptqkit.formats.layouts.along_outputs import pack_along_outputs, unpack_along_outputs
from gptqkit.formats.layouts.base import Layout, QuantMethod, outline_of
from gptqkit.formats.layouts.codec import Codec, Outline
from gptqkit.formats.layouts.gptq_config import dense_modules, provenance
from gptqkit.formats.layouts.rules import CONFIG_TENSOR_MISMATCH, LAYOUT_UNSUPPORTED
from gptqkit.formats.layouts.shapes import check_kinds, group_size_for, misshapen
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.tensor import Tensor


def _evens_first(columns: Array) -> Array:
    result = np.empty_like(columns)
    for field, output in enumerate((0, 2, 4, 6, 1, 3, 5, 7)):
        result[:, field::8] = columns[:, output::8]
    return result


def _by_output(fields: Array) -> Array:
    """The kernel shifts a word right by 4i to get outputs 2i and 2i + 1 from its two halves."""
    result = np.empty_like(fields)
    for i in range(4):
        result[:, 2 * i :: 8], result[:, 2 * i + 1 :: 8] = fields[:, i::8], fields[:, i + 4 :: 8]
    return result


class AwqCodec(Codec):
    name = "awq"
    suffixes = {"codes": "qweight", "scales": "scales", "zeros": "qzeros", "g_idx": "g_idx"}
    scale_dtypes = (FLOAT16, BFLOAT16)

    def refusals(self, spec: Spec) -> list[Reason]:
        limits = SpecCheck(spec).bits(4).in_order().whole_groups().multiples(8, 8)
        return limits.zeros_fit_fields().scales(self.scale_dtypes).reasons

    def outline(self, spec: Spec) -> Outline:
        return {
            "codes": (INT32, (spec.inputs, spec.outputs // 8)),
            "zeros": (INT32, (spec.groups, spec.outputs // 8)),
            "scales": (spec.scale_dtype, (spec.groups, spec.outputs)),
        }

    def pack(self, layer: Layer, spec: Spec) -> dict[str, Array]:
        return {
            "codes": pack_along_outputs(_evens_first(layer.codes), 4).view(np.int32),
            "zeros": pack_rows(_evens_first(layer.zero_points()), 4).view(np.int32),
            "scales": layer.scales,
        }

    def unpack_groups(self, parts: Mapping[str, Array], spec: Spec) -> Groups:
        zeros = _by_output(unpack_rows(parts["zeros"], 4, spec.outputs))
        return Groups(parts["scales"], none_if_symmetric(zeros, 4), in_order(spec.inputs, spec.group_size))

    def unpack_codes(self, parts: Mapping[str, Array], spec: Spec) -> Array:
        return _by_output(unpack_along_outputs(parts["codes"], 4))


CODEC = AwqCodec()


def describe(model: Model, module: str, stored: dict[str, Tensor]) -> Linear:
    check_kinds(CODEC, module, stored)
    inputs, (groups, outputs) = stored["codes"].shape[0], stored["scales"].shape
    group_size = group_size_for(inputs, groups, model.quantization.base.group_size)
    if stored["codes"].shape[1] == outputs:
        message, fix = "It has GPTQ's shape, but `quant_method` says AWQ.", 'Set `quant_method` to "gptq".'
        raise unreadable(CONFIG_TENSOR_MISMATCH, message, stored["codes"].file, f"{module}.qweight", fix)
    if group_size is None or inputs % 8 or outputs % 8:
        raise misshapen(CODEC, module, stored, "scales", f"Its shape does not fit {inputs} inputs at 4 bits.")
    spec = Spec(4, inputs, outputs, group_size, stored["scales"].dtype, symmetric=False)
    if faults := CODEC.misfits(module, stored, outline_of(CODEC, spec)):
        raise CheckpointError(*faults)
    return CODEC.linear(module, spec, stored)


class Awq(Layout):
    name = "awq"
    method = QuantMethod.AWQ
    uniform = True
    dense_head = True

    def codec(self, module: str, spec: Spec) -> Codec:
        return CODEC

    def model_refusals(self, model: Model, tp: int) -> list[Fault]:
        sizes = sorted({linear.spec.group_size for linear in model.linears.values()})
        message = f"AWQ has one group size for a model, and this one has {sizes}."
        return [Fault(LAYOUT_UNSUPPORTED, message, fatal=True)] if len(sizes) > 1 else []

    def quantization_config(self, model: Model) -> Json:
        group_size = next(iter(model.linears.values())).spec.group_size
        label = {"quant_method": "awq", "bits": 4, "group_size": group_size, "zero_point": True, "version": "gemm"}
        routers = [name[:-7] for name in model.tensors if name.endswith(".weight") and roles.is_router(name[:-7])]
        # Loaders match these as substrings, and "mlp.gate" is the start of "mlp.gate_proj".
        dense = dense_modules(model) + [name for name in routers if f"{name}_proj" not in model.linears]
        return label | ({"modules_to_not_convert": dense} if dense else {}) | {"meta": provenance(model)}

    def loaded_by(self, model: Model) -> list[str]:
        return [
            "vLLM, SGLang, lmdeploy and transformers, as any AWQ checkpoint. `gptqkit inspect DST` has the details."
        ]


AWQ = Awq()
