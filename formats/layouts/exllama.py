"""Exllama: GPTQ's shapes, with each word's codes shuffled so that the kernel can unpack two at a time.

codes int32 [K*b/32, N]; fp16 scales [G, N]; v1 zero points int32 [G, N*b/32], which the kernel never wraps.
"""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from gptqkit.formats import zero_points
from gptqkit.formats.dtypes import FLOAT16, INT32, Array, DType
from gptqkit.formats.faults import Fault
from gptqkit.formats.fields import gather_fields, word_count
from gptqkit.formats.jit import hot_loop
from gptqkit.formats.kernels.reasons import Reason, SpecCheck, joined
from gptqkit.formats.layer import Layer, Spec
from gptqkit.formats.layouts.codec import Codec, KernelCodec, Outline
from gptqkit.formats.layouts.prepacked import Prepacked
from gptqkit.formats.layouts.rules import LAYOUT_CAVEAT
from gptqkit.formats.model import Model

u32 = np.uint32


def shuffle(codes: Array, bits: int) -> Array:
    """Even inputs go to the low half of their word and odd ones to the high half."""
    if bits == 8:
        return codes
    if bits == 3:
        return gather_fields(codes, _three_bit_origins(len(codes)), 1)
    result = np.empty(codes.shape, u32)
    _split_halves(np.ascontiguousarray(codes).reshape(-1), bits == 2, result.reshape(-1))
    return result


def unshuffle(words: Array, bits: int) -> Array:
    words = np.ascontiguousarray(words).view(u32)
    if bits == 8:
        return words
    if bits == 3:
        return gather_fields(words, _three_bit_reads(len(words)), 1)
    result = np.empty(words.shape, u32)
    _read_pairs(words.reshape(-1), bits == 2, result.reshape(-1))
    return result


@hot_loop
def _split_halves(codes: Array, two_bit: bool, result: Array) -> None:
    pairs = u32(0x0C0C0C0C if two_bit else 0)
    for i in range(codes.shape[0]):
        word = codes[i]
        for shift, mask in ((u32(2), pairs), (u32(4), u32(0x00F000F0)), (u32(8), u32(0x0000FF00))):
            moved = u32(u32(word >> shift) ^ word) & mask
            word = u32(word ^ moved ^ u32(moved << shift))
        result[i] = word


@hot_loop
def _read_pairs(words: Array, two_bit: bool, result: Array) -> None:
    """The kernel masks the same bits of both halves at once, to get inputs 2i and 2i + 1."""

    def spaced(half: np.uint32) -> np.uint32:
        half = u32(u32(half | u32(half << 8)) & 0x00FF00FF)
        half = u32(u32(half | u32(half << 4)) & 0x0F0F0F0F)
        return u32(u32(half | u32(half << 2)) & 0x33333333) if two_bit else half

    width = u32(2 if two_bit else 4)
    for i in range(words.shape[0]):
        result[i] = spaced(u32(words[i] & 0xFFFF)) | u32(spaced(u32(words[i] >> 16)) << width)


@lru_cache(maxsize=16)
def _three_bit_origins(words: int) -> Array:
    """32 codes fill three words: ten in each, and codes 30 and 31 a bit each in bits 15 and 31."""
    origin = np.empty(96, np.int64)
    for code in range(32):
        for bit in range(3):
            word, slot = divmod(code, 10)
            target = (
                32 * word + 3 * (slot // 2) + 16 * (slot % 2) + bit if code < 30 else 32 * bit + 16 * (code - 29) - 1
            )
            origin[target] = 3 * code + bit
    return (96 * np.arange(words // 3)[:, None] + origin).ravel()


@lru_cache(maxsize=16)
def _three_bit_reads(words: int) -> Array:
    """The bits in the order that the kernel takes them: five pairs from each word, then the pair of top bits."""
    pairs = [
        word + shift + half + bit
        for word in (0, 32, 64)
        for shift in range(0, 15, 3)
        for half in (0, 16)
        for bit in range(3)
    ]
    last = [word + top for top in (15, 31) for word in (0, 32, 64)]
    return np.ravel(96 * np.arange(words // 3)[:, None] + np.array(pairs + last))


def kernel_finds_groups(group_size: int) -> bool:
    """It looks for a new group only every 32 rows, counted from the start of a 128-row block."""
    return group_size in (32, 64) or group_size % 128 == 0


def vllm_reads_groups(spec: Spec) -> bool:
    """vLLM's copy of the kernel takes the group size to be K // G."""
    return spec.groups == 1 or (not spec.short_last_group and kernel_finds_groups(spec.group_size))


def exllamav2_reads_groups(spec: Spec) -> bool:
    """exllamav2 takes it to be the least power of two that gives so few groups."""
    derived = 1 << (-(-spec.inputs // spec.groups) - 1).bit_length()
    return spec.groups == 1 or (spec.group_size == derived and derived >= 32)


class ExllamaCodec(KernelCodec):
    scale_dtypes: tuple[DType, ...] = (FLOAT16,)

    def refusals(self, spec: Spec) -> list[Reason]:
        limits = SpecCheck(spec).full_groups().multiples(32, 32 if spec.bits == 3 else 32 // spec.bits)
        readable = vllm_reads_groups(spec) or (spec.bits == 4 and exllamav2_reads_groups(spec))
        limits.require(readable, f"the kernel would misread groups of {spec.group_size} in {spec.inputs} inputs")
        return limits.zeros_fit_v1().scales().reasons

    def sorted_outline(self, spec: Spec) -> Outline:
        return {
            "codes": (INT32, (word_count(spec.inputs, spec.bits), spec.outputs)),
            "scales": (spec.scale_dtype, (spec.groups, spec.outputs)),
            "zeros": (INT32, (spec.groups, word_count(spec.outputs, spec.bits))),
        }

    def pack_sorted(self, layer: Layer, spec: Spec) -> dict[str, Array]:
        zeros = zero_points.encode(layer.zeros, spec.bits, (spec.groups, spec.outputs), offset=1)
        return {"codes": shuffle(layer.codes, spec.bits).view(np.int32), "scales": layer.scales, "zeros": zeros}

    def unpack_scales(self, parts: Mapping[str, Array], spec: Spec) -> tuple[Array, Array | None]:
        return parts["scales"], zero_points.decode(parts["zeros"], spec.bits, spec.outputs, "plain")[0]

    def unpack_sorted(self, codes: Array, spec: Spec) -> Array:
        return unshuffle(codes, spec.bits)


CODEC = ExllamaCodec("exllama", "exllama")


class Exllama(Prepacked):
    name = "exllama"

    def codec(self, module: str, spec: Spec) -> Codec:
        return CODEC

    def loaded_by(self, model: Model) -> list[str]:
        return [
            *super().loaded_by(model),
            "Code that calls the exllama kernels itself: docs/layouts.md has the tensors.",
        ]

    def warnings(self, model: Model) -> list[Fault]:
        faults = []
        for spec, linear in {linear.spec: linear for linear in reversed(model.linears.values())}.items():
            v2 = SpecCheck(spec).bits(4).multiples(outputs=32).require(spec.inputs <= 65536, "it has over 65536 inputs")
            v2.require(exllamav2_reads_groups(spec), f"it would misread the group size {spec.group_size}")
            caveats = {
                "exllamav2's": joined(v2.reasons),
                "vLLM's": "" if vllm_reads_groups(spec) else "it would misread the short last group",
                "AutoGPTQ's": f"it would wrap a zero point of {1 << spec.bits} to 0" if spec.zero_past_top else "",
            }
            faults += [
                linear.fault(LAYOUT_CAVEAT, f"Do not give this layer to {version} build of the kernel: {reason}.")
                for version, reason in caveats.items()
                if reason
            ]
        return faults
