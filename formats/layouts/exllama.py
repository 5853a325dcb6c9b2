"""Exllama: GPTQ's shapes, with each word's codes shuffled so that the kernel can unpack two at a time.

codes int32 [K*b/32, N]; fp16 scales [G, N]; v1 zero points int32 [G, N*b/32], which the kernel never wraps.
"""

from collections.abc import Mapping
from functools import lru_cache
from itertools import product

import numpy as np

from gptqkit.formats import zero_points
from gptqkit.formats.dtypes import FLOAT16, INT32, Array, DType
from gptqkit.formats.faults import Fault
from gptqkit.formats.fields import divide_up, fields_in_whole_words, gather_fields, word_count
from gptqkit.formats.jit import hot_loop
from gptqkit.formats.kernels.reasons import Limit, Reason, SpecCheck, joined
from gptqkit.formats.layer import Layer, Spec
from gptqkit.formats.layouts.codec import KernelCodec, Outline
from gptqkit.formats.layouts.prepacked import Prepacked
from gptqkit.formats.layouts.rules import LAYOUT_CAVEAT
from gptqkit.formats.layouts.shapes import least_power_of_two
from gptqkit.formats.layouts.strips import Axis
from gptqkit.formats.model import Model
from gptqkit.formats.unpacking import select_fields

u32 = np.uint32
_RUN_BITS = 96  # 32 codes of 3 bits fill three words
_EXLLAMAV2_MAX_INPUTS = 65536  # its permutation has 16 bits


def shuffle(codes: Array, bits: int) -> Array:
    """Move even inputs to the low half of their word, and odd ones to the high half."""
    if bits == 8:
        return codes
    if bits == 3:
        return gather_fields(codes, _three_bit_origins(len(codes)), 1)
    result = np.empty(codes.shape, u32)
    _split_halves(np.ascontiguousarray(codes).reshape(-1), bits == 2, result.reshape(-1))
    return result


def unshuffle(words: Array, bits: int) -> Array:
    """Read shuffled words back into input order, as the kernel does."""
    words = np.ascontiguousarray(words).view(u32)
    if bits == 8:
        return words
    if bits == 3:
        return select_fields(words, _three_bit_reads(len(words)), 1)
    result = np.empty(words.shape, u32)
    _read_pairs(words.reshape(-1), bits == 2, result.reshape(-1))
    return result


@hot_loop
def _split_halves(codes: Array, two_bit: bool, result: Array) -> None:
    """Shuffle by swapping ever larger blocks of bits. At 4 bits the first swap has an empty mask."""
    pairs = u32(0x0C0C0C0C if two_bit else 0)
    for i in range(codes.shape[0]):
        word = codes[i]
        for shift, mask in ((u32(2), pairs), (u32(4), u32(0x00F000F0)), (u32(8), u32(0x0000FF00))):
            moved = u32(u32(word >> shift) ^ word) & mask
            word = u32(word ^ moved ^ u32(moved << shift))
        result[i] = word


@hot_loop
def _read_pairs(words: Array, two_bit: bool, result: Array) -> None:
    """Interleave the halves of each word: the kernel masks the same bits of both to get inputs 2i and 2i + 1."""

    def spaced(half: np.uint32) -> np.uint32:
        half = u32(u32(half | u32(half << 8)) & 0x00FF00FF)
        half = u32(u32(half | u32(half << 4)) & 0x0F0F0F0F)
        return u32(u32(half | u32(half << 2)) & 0x33333333) if two_bit else half

    width = u32(2 if two_bit else 4)
    for i in range(words.shape[0]):
        result[i] = spaced(u32(words[i] & 0xFFFF)) | u32(spaced(u32(words[i] >> 16)) << width)


@lru_cache(maxsize=16)
def _three_bit_origins(words: int) -> Array:
    """Which bit of a column goes to each position, at 3 bits.

    32 codes fill three words: ten in each, and codes 30 and 31 a bit each in bits 15 and 31.
    """
    origin = np.empty(_RUN_BITS, np.int64)
    for code in range(32):
        word, slot = divmod(code, 10)
        pair, half = divmod(slot, 2)
        for bit in range(3):
            if code < 30:
                origin[32 * word + 16 * half + 3 * pair + bit] = 3 * code + bit
            else:
                origin[32 * bit + 16 * half + 15] = 3 * code + bit
    return _for_every_run(origin, words)


@lru_cache(maxsize=16)
def _three_bit_reads(words: int) -> Array:
    """The bits in the order that the kernel takes them: five pairs from each word, then the pair of top bits."""
    word_starts = (0, 32, 64)
    positions: list[int] = []
    for word_start, shift, half_start in product(word_starts, range(0, 15, 3), (0, 16)):
        start = word_start + half_start + shift
        positions += range(start, start + 3)
    for top_bit in (15, 31):
        positions += [word_start + top_bit for word_start in word_starts]
    return _for_every_run(np.array(positions), words)


def _for_every_run(positions: Array, words: int) -> Array:
    """Repeat the bit positions of one run of three words down a whole column."""
    starts = _RUN_BITS * np.arange(words // 3)
    return np.ravel(starts[:, None] + positions)


def kernel_finds_groups(group_size: int) -> bool:
    """Whether the kernel meets each group's start. It looks every 32 rows, from the start of a 128-row block."""
    return group_size in (32, 64) or group_size % 128 == 0


def vllm_reads_groups(spec: Spec) -> bool:
    """Whether vLLM's copy of the kernel, which takes the group size to be K // G, gets it right."""
    return spec.groups == 1 or (not spec.short_last_group and kernel_finds_groups(spec.group_size))


def exllamav2_reads_groups(spec: Spec) -> bool:
    """Whether exllamav2, which takes the least power of two that gives so few groups, gets the size right."""
    derived = least_power_of_two(divide_up(spec.inputs, spec.groups))
    return spec.groups == 1 or (spec.group_size == derived and derived >= 32)


class ExllamaCodec(KernelCodec):
    """The tensors that the exllama kernels take, after their own shuffle."""

    scale_dtypes: tuple[DType, ...] = (FLOAT16,)
    axis = Axis.INPUTS

    def refusals(self, spec: Spec) -> list[Reason]:
        check = SpecCheck(spec).full_groups().multiples(32, fields_in_whole_words(spec.bits))
        readable = vllm_reads_groups(spec) or (spec.bits == 4 and exllamav2_reads_groups(spec))
        limit = Limit.SHORT_LAST_GROUP if kernel_finds_groups(spec.group_size) else Limit.GROUP_SIZE
        check.require(readable, f"the kernel would misread groups of {spec.group_size} in {spec.inputs} inputs", limit)
        return check.zeros_fit_v1().scales().reasons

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
        return parts["scales"], zero_points.decode(parts["zeros"], spec.bits, spec.outputs, "plain").zeros

    def unpack_sorted(self, codes: Array, spec: Spec) -> Array:
        return unshuffle(codes, spec.bits)


CODEC = ExllamaCodec("exllama", "exllama")


class Exllama(Prepacked):
    """The layout of the exllama kernel and of its copies in vLLM and AutoGPTQ."""

    name = "exllama"
    kernel_codecs = (CODEC,)

    def loaded_by(self, model: Model) -> list[str]:
        return [
            *super().loaded_by(model),
            "Code that calls the exllama kernels itself: docs/layouts.md has the tensors.",
        ]

    def warnings(self, model: Model) -> list[Fault]:
        # One module stands for each spec. Going backwards leaves the first that has it.
        examples = {linear.spec: linear for linear in reversed(model.linears.values())}
        faults = []
        for spec, linear in examples.items():
            for build, reasons in _misreadings(spec).items():
                if reasons:
                    message = f"Do not give this layer to {build}'s build of the kernel: {joined(reasons)}."
                    cause = f"{build}: {', '.join(reason.limit.name for reason in reasons)}"
                    faults.append(linear.fault(LAYOUT_CAVEAT, message, cause=cause, data={"build": build}))
        return faults


def _misreadings(spec: Spec) -> dict[str, list[Reason]]:
    """Why each project's build of the kernel would not read a layer that the layout holds."""
    exllamav2 = SpecCheck(spec).bits(4).multiples(outputs=32)
    text = f"the layer has over {_EXLLAMAV2_MAX_INPUTS} inputs"
    exllamav2.require(spec.inputs <= _EXLLAMAV2_MAX_INPUTS, text, Limit.INPUTS)
    text = f"that build would misread the group size {spec.group_size}"
    exllamav2.require(exllamav2_reads_groups(spec), text, Limit.GROUP_SIZE)

    text = "that build would misread the short last group"
    vllm = SpecCheck(spec).require(vllm_reads_groups(spec), text, Limit.SHORT_LAST_GROUP)

    text = f"that build would wrap a zero point of {1 << spec.bits} to 0"
    autogptq = SpecCheck(spec).require(not spec.zero_past_top, text, Limit.ZERO_PAST_TOP)
    return {"exllamav2": exllamav2.reasons, "vLLM": vllm.reasons, "AutoGPTQ": autogptq.reasons}


EXLLAMA = Exllama()
LAYOUTS = (EXLLAMA,)
