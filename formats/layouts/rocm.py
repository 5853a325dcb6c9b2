"""The four layouts that vLLM builds on AMD GPUs, for P = 32/b fields a word and B = 8/b a byte.

triton  codes int32 [K, N/P]; scales [G, N]; true zero points int32 [G, N/P] if asymmetric
moe     codes uint8 [N, K/B]; scales [N, G]; true zero points uint8 [N/B, G] if asymmetric
rdna3   the exllama layout at 4 bits, symmetric
hybrid  rdna3's codes transposed, as int8 [N, K/2]; scales [N, G]
"""

from collections.abc import Mapping

import numpy as np

from gptqkit.formats.architectures import roles
from gptqkit.formats.dtypes import BFLOAT16, FLOAT16, INT8, INT32, UINT8, Array
from gptqkit.formats.faults import Fault
from gptqkit.formats.fields import pack_rows, transposed, unpack_rows
from gptqkit.formats.kernels.reasons import Limit, Reason, SpecCheck
from gptqkit.formats.layer import ONE_GROUP, Layer, Spec, none_if_symmetric
from gptqkit.formats.layouts.along_outputs import pack_along_outputs, unpack_along_outputs
from gptqkit.formats.layouts.codec import Codec, KernelCodec, Outline
from gptqkit.formats.layouts.exllama import ExllamaCodec, shuffle, unshuffle
from gptqkit.formats.layouts.prepacked import Prepacked
from gptqkit.formats.layouts.rules import LAYOUT_UNSUPPORTED
from gptqkit.formats.layouts.strips import Axis
from gptqkit.formats.model import Model
from gptqkit.formats.unpacking import columns_as_rows

_HALF_FLOATS = (FLOAT16, BFLOAT16)


class TritonCodec(KernelCodec):
    """The tensors of the Triton W4A16 kernel, which runs on every card."""

    scale_dtypes = _HALF_FLOATS
    axis = Axis.INPUTS

    def refusals(self, spec: Spec) -> list[Reason]:
        check = SpecCheck(spec).bits(4, 8).group_size(ONE_GROUP, 16, 32, 64, 128, 256).whole_groups()
        text = "the layer is asymmetric, and the kernel has zero points only at 4 bits"
        check.require(spec.symmetric or spec.bits == 4, text, Limit.ASYMMETRIC)
        per_word = 4 if spec.bits == 8 else 8
        return check.multiples(per_word, per_word).zeros_fit_fields().scales(_HALF_FLOATS).reasons

    def sorted_outline(self, spec: Spec) -> Outline:
        words = spec.outputs * spec.bits // 32
        outline: Outline = {
            "codes": (INT32, (spec.inputs, words)),
            "scales": (spec.scale_dtype, (spec.groups, spec.outputs)),
        }
        if not spec.symmetric:
            outline["zeros"] = (INT32, (spec.groups, words))
        return outline

    def pack_sorted(self, layer: Layer, spec: Spec) -> dict[str, Array]:
        parts = {"codes": pack_along_outputs(layer.codes, spec.bits).view(np.int32), "scales": layer.scales}
        if not spec.symmetric:
            parts["zeros"] = pack_rows(layer.zero_points(), spec.bits).view(np.int32)
        return parts

    def unpack_scales(self, parts: Mapping[str, Array], spec: Spec) -> tuple[Array, Array | None]:
        if "zeros" not in parts:
            return parts["scales"], None
        return parts["scales"], none_if_symmetric(unpack_rows(parts["zeros"], spec.bits, spec.outputs), spec.bits)

    def unpack_sorted(self, codes: Array, spec: Spec) -> Array:
        return unpack_along_outputs(codes, spec.bits)


class MoeCodec(KernelCodec):
    """One expert's share of the tensors of the Triton expert kernel."""

    scale_dtypes = _HALF_FLOATS
    axis = Axis.OUTPUTS

    def refusals(self, spec: Spec) -> list[Reason]:
        check = SpecCheck(spec).bits(4, 8).whole_groups().multiples(8, 2).zeros_fit_fields()
        check.require(spec.group_size != ONE_GROUP, "the expert kernel has no group size -1", Limit.GROUP_SIZE)
        return check.scales(_HALF_FLOATS).reasons

    def sorted_outline(self, spec: Spec) -> Outline:
        outline: Outline = {
            "codes": (UINT8, (spec.outputs, spec.inputs * spec.bits // 8)),
            "scales": (spec.scale_dtype, (spec.outputs, spec.groups)),
        }
        if not spec.symmetric:
            outline["zeros"] = (UINT8, (spec.outputs * spec.bits // 8, spec.groups))
        return outline

    def pack_sorted(self, layer: Layer, spec: Spec) -> dict[str, Array]:
        parts = {"codes": transposed(layer.codes).view(np.uint8), "scales": transposed(layer.scales)}
        if not spec.symmetric:
            zeros = pack_rows(layer.zero_points(), spec.bits).view(np.uint8)
            # Each row was padded to whole words, and the kernel's rows end at a byte.
            parts["zeros"] = transposed(zeros[:, : spec.outputs * spec.bits // 8])
        return parts

    def unpack_scales(self, parts: Mapping[str, Array], spec: Spec) -> tuple[Array, Array | None]:
        scales = columns_as_rows(parts["scales"])
        if "zeros" not in parts:
            return scales, None
        return scales, none_if_symmetric(unpack_rows(parts["zeros"].T, spec.bits, spec.outputs), spec.bits)

    def unpack_sorted(self, codes: Array, spec: Spec) -> Array:
        return columns_as_rows(codes.view(np.uint32))


class Rdna3Codec(ExllamaCodec):
    """Exllama's bytes, within the limits of the RDNA3 kernel."""

    scale_dtypes = _HALF_FLOATS

    def refusals(self, spec: Spec) -> list[Reason]:
        check = SpecCheck(spec).bits(4).symmetric().whole_groups().multiples(32, 8).scales(_HALF_FLOATS)
        text = f"the group size must be a multiple of 32, not {spec.group_size}"
        return check.require(spec.group_size % 32 == 0, text, Limit.GROUP_SIZE).reasons


class HybridCodec(KernelCodec):
    """The tensors of the RDNA hybrid kernel."""

    scale_dtypes = _HALF_FLOATS
    axis = Axis.OUTPUTS

    def refusals(self, spec: Spec) -> list[Reason]:
        return SpecCheck(spec).bits(4).symmetric().group_size(32, 64, 128).whole_groups().scales(_HALF_FLOATS).reasons

    def sorted_outline(self, spec: Spec) -> Outline:
        return {
            "codes": (INT8, (spec.outputs, spec.inputs // 2)),
            "scales": (spec.scale_dtype, (spec.outputs, spec.groups)),
        }

    def pack_sorted(self, layer: Layer, spec: Spec) -> dict[str, Array]:
        return {"codes": transposed(shuffle(layer.codes, 4)).view(np.int8), "scales": transposed(layer.scales)}

    def unpack_scales(self, parts: Mapping[str, Array], spec: Spec) -> tuple[Array, Array | None]:
        return columns_as_rows(parts["scales"]), None

    def unpack_sorted(self, codes: Array, spec: Spec) -> Array:
        return columns_as_rows(unshuffle(codes, 4))


TRITON = TritonCodec("rocm-triton", "triton")
MOE = MoeCodec("rocm-moe", "moe")
RDNA3 = Rdna3Codec("rocm-rdna3", "rdna3")
HYBRID = HybridCodec("rocm-hybrid", "hybrid")


class Rocm(Prepacked):
    """The layout for some AMD cards. As in vLLM, experts take the MoE codec and 8-bit layers the Triton one."""

    def __init__(self, name: str, codec: KernelCodec, cards: str) -> None:
        self.name = name
        self.kernel_codecs = (codec, TRITON, MOE)
        self._codec = codec
        self._cards = cards

    def codec(self, module: str, spec: Spec) -> Codec:
        if roles.expert_of(module):
            return MOE
        return TRITON if spec.bits == 8 else self._codec

    def model_refusals(self, model: Model, tp: int) -> list[Fault]:
        if self._codec is TRITON or any(linear.spec.bits != 8 for linear in model.linears.values()):
            return []
        message = f"The {self.name} kernel takes only symmetric 4-bit layers, and this model needs 8 bits."
        fix = "Use `--to rocm`, which those cards also run."
        return [Fault(LAYOUT_UNSUPPORTED, message, fix=fix, fatal=True, cause="all layers have 8 bits")]

    def loaded_by(self, model: Model) -> list[str]:
        return [*super().loaded_by(model), f"This layout is the form that vLLM's kernel takes on {self._cards}."]


LAYOUTS = (
    Rocm("rocm", TRITON, "Instinct cards (gfx908 to gfx950), and its fallback on the rest"),
    Rocm("rocm-rdna3", RDNA3, "gfx1100"),
    Rocm("rocm-hybrid", HYBRID, "gfx11 and gfx12 cards other than gfx1100"),
)
