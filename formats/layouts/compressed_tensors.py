"""compressed-tensors, `pack-quantized`: GPTQ's tensors transposed, with true zero points.

weight_packed [N, K*b/32]; weight_scale [N, G]; weight_shape holds N and K; weight_zero_point [N*b/32, G] when
asymmetric; weight_g_idx [K] with act-order. Some producers leave the zero points unpacked, as signed numbers [N, G].
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.dtypes import INT8, INT32, INT64, Array, is_float, widened
from gptqkit.formats.faults import FORMAT_UNSUPPORTED, CheckpointError, Fault
from gptqkit.formats.fields import pack_rows, transposed, unpack_rows, word_count
from gptqkit.formats.kernels.reasons import Reason, SpecCheck
from gptqkit.formats.layer import Groups, Layer, Spec, none_if_symmetric
from gptqkit.formats.layouts.base import Layout, QuantMethod
from gptqkit.formats.layouts.codec import Codec, DecodeError, Outline, stored_g_idx
from gptqkit.formats.layouts.compressed_tensors_config import compressed_tensors_config, refuse_unsupported_features
from gptqkit.formats.layouts.reading import Contents, Signs, StoredCheckpoint, read_modules
from gptqkit.formats.layouts.rules import LAYOUT_CAVEAT, PACKING_MISMATCH
from gptqkit.formats.layouts.shapes import check_dimensions_and_dtypes, checked_linear, group_size_for
from gptqkit.formats.layouts.stored import StoredModule, claim_modules
from gptqkit.formats.layouts.stored_linear import stored_linear
from gptqkit.formats.layouts.strips import Axis
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.quantization_config import QuantizationConfig
from gptqkit.formats.quantization_schemes import Scheme
from gptqkit.formats.unpacking import columns_as_rows

_READABLE_BITS = (2, 4, 8)
_USUAL_BITS = 4


def _shape_of(spec: Spec) -> Array:
    return np.array([spec.outputs, spec.inputs], np.int64)


class CompressedTensorsCodec(Codec):
    """The tensors of a `pack-quantized` module."""

    name = "compressed-tensors"
    suffixes = {
        "codes": "weight_packed",
        "scales": "weight_scale",
        "zeros": "weight_zero_point",
        "g_idx": "weight_g_idx",
        "shape": "weight_shape",
    }
    axis = Axis.OUTPUTS

    def refusals(self, spec: Spec) -> list[Reason]:
        return SpecCheck(spec).bits(4, 8).whole_groups().multiples(32 // spec.bits).zeros_fit_fields().reasons

    def outline(self, spec: Spec) -> Outline:
        outline: Outline = {
            "codes": (INT32, (spec.outputs, word_count(spec.inputs, spec.bits))),
            "scales": (spec.scale_dtype, (spec.outputs, spec.groups)),
            "shape": (INT64, (2,)),
        }
        if not spec.symmetric:
            outline["zeros"] = (INT32, (word_count(spec.outputs, spec.bits), spec.groups))
        if spec.act_order:
            outline["g_idx"] = (INT32, (spec.inputs,))
        return outline

    def pack(self, layer: Layer, spec: Spec) -> dict[str, Array]:
        parts = {
            "codes": transposed(layer.codes).view(np.int32),
            "scales": transposed(layer.scales),
            "shape": _shape_of(spec),
        }
        if not spec.symmetric:
            parts["zeros"] = transposed(pack_rows(layer.zero_points(), spec.bits)).view(np.int32)
        if spec.act_order:
            parts["g_idx"] = layer.g_idx
        return parts

    def pack_strips(self, linear: Linear) -> Iterator[dict[str, Array]]:
        yield {"shape": _shape_of(linear.spec)}  # first, since each strip would state its own
        yield from super().pack_strips(linear)

    def unpack_groups(self, parts: Mapping[str, Array], spec: Spec) -> Groups:
        stated = parts["shape"].tolist()
        found = [spec.outputs, spec.inputs]
        if stated != found:
            message = f"The tensor holds {stated}, but the tensors are for {found}."
            raise DecodeError(PACKING_MISMATCH, "shape", message, "weight_shape", {"stated": stated, "found": found})
        zeros = None
        if "zeros" in parts:
            zeros = none_if_symmetric(unpack_rows(parts["zeros"].T, spec.bits, spec.outputs), spec.bits)
        return Groups(columns_as_rows(parts["scales"]), zeros, stored_g_idx(parts, spec))

    def unpack_codes(self, parts: Mapping[str, Array], spec: Spec) -> Array:
        return columns_as_rows(parts["codes"]).view(np.uint32)


class UnpackedZerosCodec(CompressedTensorsCodec):
    """Reads a module whose zero points lie as its scales do, one signed number for each."""

    def unpack_groups(self, parts: Mapping[str, Array], spec: Spec) -> Groups:
        others = {part: values for part, values in parts.items() if part != "zeros"}
        zeros = _unsigned_zero_points(parts["zeros"], spec)
        return super().unpack_groups(others, spec)._replace(zeros=none_if_symmetric(zeros, spec.bits))


def _unsigned_zero_points(stored: Array, spec: Spec) -> Array:
    """Signed zero points [N, G] as a layer holds them. Raises DecodeError unless each is a code of this width."""
    numbers = widened(stored)
    is_code = (numbers == np.round(numbers)) & (numbers >= -spec.midpoint) & (numbers < spec.midpoint)
    if not is_code.all():
        position = np.argwhere(~is_code)[0].tolist()
        message = (
            f"The zero point at {position} is {numbers[tuple(position)]}, but each must be a whole number"
            f" from {-spec.midpoint} to {spec.midpoint - 1}."
        )
        raise DecodeError(PACKING_MISMATCH, "zeros", message, "zero point is no code", {"position": position})
    return np.ascontiguousarray(numbers.T + spec.midpoint, np.int16)


CODEC = CompressedTensorsCodec()
_UNPACKED_ZEROS_CODEC = UnpackedZerosCodec()


def _has_unpacked_zeros(module: StoredModule) -> bool:
    """Whether there is a zero point for each scale. Packed words, even when cast to floats, are fewer."""
    zeros = module.parts.get("zeros")
    if zeros is None or zeros.shape != module.parts["scales"].shape:
        return False
    return is_float(zeros.dtype) or zeros.dtype == INT8


def _unpacked_zeros_fault(linear: Linear) -> Fault:
    message = "The zero points are stored one by one, like the scales. Engines expect them packed, and fail."
    fix = "`gptqkit convert SRC DST --to gptq` writes an equal copy with packed ones."
    return linear.fault(PACKING_MISMATCH, message, "zeros", fix=fix, config_only=True, cause="unpacked zero points")


def describe(module: StoredModule, quantization: QuantizationConfig, headers_only: bool) -> Linear:
    """The module, with its sizes taken from its shapes."""
    if not _has_unpacked_zeros(module):
        return checked_linear(CODEC, module, _infer_spec(module, quantization, headers_only))
    others = module._replace(parts={part: tensor for part, tensor in module.parts.items() if part != "zeros"})
    spec = _infer_spec(others, quantization, headers_only)
    checked_linear(CODEC, others, spec._replace(symmetric=True))
    return stored_linear(_UNPACKED_ZEROS_CODEC, module, spec._replace(symmetric=False))


def _infer_spec(module: StoredModule, quantization: QuantizationConfig, headers_only: bool) -> Spec:
    """The module's bits and sizes. Raises CheckpointError if its codes and scales make no layer."""
    check_dimensions_and_dtypes(module)
    declared = quantization.scheme(module.name) or quantization.base
    bits = _bits(module, declared, headers_only)
    if bits not in _READABLE_BITS:
        message = f"compressed-tensors has packed {bits} bits in more than one way."
        raise CheckpointError(module.fault(FORMAT_UNSUPPORTED, "codes", message, "bits", data={"bits": bits}))
    outputs, words = module.parts["codes"].shape
    inputs = 32 * words // bits
    scales = module.parts["scales"]
    groups = scales.shape[1]
    group_size = group_size_for(inputs, groups, declared.group_size)
    if group_size is None:
        raise module.misshapen("scales", f"The {groups} groups do not divide {inputs} inputs.", "scales: inputs")
    symmetric = "zeros" not in module.parts and declared.sym is not False
    return Spec(bits, inputs, outputs, group_size, scales.dtype, symmetric, act_order="g_idx" in module.parts)


def _bits(module: StoredModule, declared: Scheme, headers_only: bool) -> int:
    """The bit width. No shape shows it, so it comes from the values of weight_shape, or else from the config."""
    weight_shape = module.parts.get("shape")
    if weight_shape is not None and weight_shape.shape == (2,) and not headers_only:
        _, inputs = weight_shape.read().tolist()
        words = module.parts["codes"].shape[1]
        for bits in _READABLE_BITS:
            if inputs * bits == 32 * words:
                return bits
    return declared.bits or _USUAL_BITS


class CompressedTensors(Layout):
    """A weight-only compressed-tensors checkpoint, as llm-compressor writes it."""

    name = "compressed-tensors"
    method = QuantMethod.COMPRESSED_TENSORS

    def packed_suffixes(self) -> set[str]:
        return {CODEC.suffixes["codes"]}

    def recognises(self, signs: Signs) -> bool:
        return signs.method == QuantMethod.COMPRESSED_TENSORS.value

    def read(self, stored: StoredCheckpoint) -> Contents:
        quantization = stored.quantization
        headers_only = stored.options.headers_only
        refuse_unsupported_features(quantization)
        claimed = claim_modules(stored.weights.tensors, CODEC.suffixes, telling=("codes", "zeros", "shape"))
        contents = read_modules(self, stored, claimed, lambda module: describe(module, quantization, headers_only))
        faults = list(contents.faults)
        for module in claimed.modules:
            if module.name in contents.linears and _has_unpacked_zeros(module):
                faults.append(_unpacked_zeros_fault(contents.linears[module.name]))
        return replace(contents, faults=faults)

    def codec(self, module: str, spec: Spec) -> Codec:
        return CODEC

    def quantization_config(self, model: Model) -> Json:
        return compressed_tensors_config(model)

    def loaded_by(self, model: Model) -> list[str]:
        return ["vLLM, SGLang, lmdeploy and transformers, within their limits. `gptqkit inspect DST` has the details."]

    def warnings(self, model: Model) -> list[Fault]:
        if not any(linear.spec.act_order for linear in model.linears.values()):
            return []
        message = "vLLM from 0.30, lmdeploy and current compressed-tensors do not load `actorder: group`."
        fix = "`gptqkit inspect SRC` lists the conversions that each engine would serve."
        return [Fault(LAYOUT_CAVEAT, message, fix=fix, cause="actorder")]


COMPRESSED_TENSORS = CompressedTensors()
LAYOUTS = (COMPRESSED_TENSORS,)
