"""compressed-tensors, `pack-quantized`: GPTQ's tensors transposed, with true zero points.

weight_packed [N, K*b/32]; weight_scale [N, G]; weight_shape holds N and K; weight_zero_point [N*b/32, G] when
asymmetric; weight_g_idx [K] with act-order.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from gptqkit.formats.architectures import roles
from gptqkit.formats.containers.json_file import Json, as_object
from gptqkit.formats.dtypes import INT32, INT64, Array
from gptqkit.formats.faults import FORMAT_UNSUPPORTED, CheckpointError, Fault, unreadable
from gptqkit.formats.fields import pack_rows, transposed, unpack_rows, word_count
from gptqkit.formats.kernels.reasons import Reason, SpecCheck
from gptqkit.formats.layer import Groups, Layer, Spec, in_order, none_if_symmetric
from gptqkit.formats.layouts.base import Layout, QuantMethod, outline_of
from gptqkit.formats.layouts.codec import Codec, DecodeError, Outline, checked_g_idx
from gptqkit.formats.layouts.gptq_config import dense_modules, name_patterns
from gptqkit.formats.layouts.rules import LAYOUT_CAVEAT, PACKING_MISMATCH
from gptqkit.formats.layouts.shapes import check_kinds, group_size_for, misshapen
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.quantization_config import QuantizationConfig
from gptqkit.formats.tensor import Tensor


class CompressedTensorsCodec(Codec):
    name = "compressed-tensors"
    suffixes = {
        "codes": "weight_packed",
        "scales": "weight_scale",
        "zeros": "weight_zero_point",
        "g_idx": "weight_g_idx",
        "shape": "weight_shape",
    }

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
            "shape": np.array([spec.outputs, spec.inputs], np.int64),
        }
        if not spec.symmetric:
            parts["zeros"] = transposed(pack_rows(layer.zero_points(), spec.bits)).view(np.int32)
        return parts | ({"g_idx": layer.g_idx} if spec.act_order else {})

    def unpack_groups(self, parts: Mapping[str, Array], spec: Spec) -> Groups:
        if parts["shape"].tolist() != [spec.outputs, spec.inputs]:
            message = f"It holds {parts['shape'].tolist()}, but the tensors are for {[spec.outputs, spec.inputs]}."
            raise DecodeError(PACKING_MISMATCH, "shape", message)
        zeros = None
        if "zeros" in parts:
            zeros = none_if_symmetric(unpack_rows(parts["zeros"].T, spec.bits, spec.outputs), spec.bits)
        g_idx = checked_g_idx(parts["g_idx"], spec) if "g_idx" in parts else in_order(spec.inputs, spec.group_size)
        return Groups(transposed(parts["scales"]), zeros, g_idx)

    def unpack_codes(self, parts: Mapping[str, Array], spec: Spec) -> Array:
        return transposed(parts["codes"]).view(np.uint32)


CODEC = CompressedTensorsCodec()


def check_label(label: QuantizationConfig) -> None:
    """Refuse the features that make the weights alone an incomplete account of the model."""
    settings = label.settings
    groups = [as_object(group) for group in as_object(settings.get("config_groups")).values()]
    formats = {str(group.get("format") or settings.get("format")) for group in groups}
    sparsity = as_object(settings.get("sparsity_config")).get("format")
    extras = {
        "a format other than pack-quantized": formats != {"pack-quantized"},
        "weights that are not integers": any(as_object(g.get("weights")).get("type", "int") != "int" for g in groups),
        "quantized activations": any(g.get("input_activations") or g.get("output_activations") for g in groups),
        "a quantized KV cache": bool(settings.get("kv_cache_scheme")),
        "transforms": bool(settings.get("transform_config")),
        "sparse storage": sparsity not in (None, "dense"),
    }
    if present := [feature for feature, used in extras.items() if used]:
        raise unreadable(FORMAT_UNSUPPORTED, f"The compressed-tensors config has {', '.join(present)}.", label.file)


def describe(model: Model, module: str, stored: dict[str, Tensor], headers_only: bool) -> Linear:
    check_kinds(CODEC, module, stored)
    declared = model.quantization.scheme(module) or model.quantization.base
    (outputs, words), groups = stored["codes"].shape, stored["scales"].shape[1]
    bits = declared.bits or 4
    if "shape" in stored and stored["shape"].shape == (2,) and not headers_only:
        inputs = int(stored["shape"].read()[1])
        bits = next((width for width in (2, 4, 8) if inputs * width == 32 * words), bits)
    if bits not in (2, 4, 8):
        message = f"compressed-tensors has packed {bits} bits in more than one way."
        raise unreadable(FORMAT_UNSUPPORTED, message, stored["codes"].file, f"{module}.weight_packed")
    inputs = 32 * words // bits
    group_size = group_size_for(inputs, groups, declared.group_size)
    if group_size is None:
        raise misshapen(CODEC, module, stored, "scales", f"Its {groups} groups do not divide {inputs} inputs.")
    symmetric = "zeros" not in stored and declared.sym is not False
    spec = Spec(bits, inputs, outputs, group_size, stored["scales"].dtype, symmetric, "g_idx" in stored)
    if faults := CODEC.misfits(module, stored, outline_of(CODEC, spec)):
        raise CheckpointError(*faults)
    return CODEC.linear(module, spec, stored)


class CompressedTensors(Layout):
    name = "compressed-tensors"
    method = QuantMethod.COMPRESSED_TENSORS

    def codec(self, module: str, spec: Spec) -> Codec:
        return CODEC

    def quantization_config(self, model: Model) -> Json:
        members = defaultdict(list)
        for name, linear in model.linears.items():
            spec = linear.spec
            members[spec.bits, spec.group_size, spec.symmetric, spec.act_order].append(name)
        matrices = [
            name[:-7] for name, tensor in model.tensors.items() if name.endswith(".weight") and tensor.shape[1:]
        ]
        ignored = dense_modules(model) + [name for name in matrices if roles.is_router(name) or roles.is_head(name)]
        if not any(map(roles.is_head, [*ignored, *model.linears])):
            ignored.append("lm_head")
        groups: Json = {}
        for (bits, group_size, symmetric, act_order), names in sorted(members.items(), key=lambda item: -len(item[1])):
            # "Linear" takes whatever no other group names. vLLM's head is not a Linear, so it is named.
            named = [name for name in names if groups or roles.is_head(name)]
            targets = [f"re:{pattern}" for pattern in name_patterns(named, [*model.linears, *ignored])]
            groups[f"group_{len(groups)}"] = {
                "targets": targets if groups else ["Linear", *targets],
                "format": "pack-quantized",
                "input_activations": None,
                "output_activations": None,
                "weights": {
                    "type": "int",
                    "num_bits": bits,
                    "strategy": "channel" if group_size == -1 else "group",
                    "group_size": None if group_size == -1 else group_size,
                    "symmetric": symmetric,
                    "dynamic": False,
                    "actorder": "group" if act_order else None,
                },
            }
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": ignored,
        }

    def loaded_by(self, model: Model) -> list[str]:
        return ["vLLM, SGLang, lmdeploy and transformers, within their limits. `gptqkit inspect DST` has the details."]

    def warnings(self, model: Model) -> list[Fault]:
        message = "vLLM from 0.30, lmdeploy and current compressed-tensors do not load `actorder: group`."
        shuffled = any(linear.spec.act_order for linear in model.linears.values())
        return [Fault(LAYOUT_CAVEAT, message, fix="Use `convert --for ENGINE` to serve it there.")] if shuffled else []


COMPRESSED_TENSORS = CompressedTensors()
