"""Marlin: codes in 16 x 64 tensor-core tiles, with K and N padded to the kernel's sizes K' and N'.

codes int32 [K'/16, N'*b/2]; scales [G', N'], permuted; zero points int32 [G', N'/8], 4-bit only. The bias is not
padded or permuted on disk.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np

from gptqkit.formats.architectures import roles
from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.dtypes import BFLOAT16, FLOAT16, INT32, Array, raw_bits
from gptqkit.formats.faults import CheckpointError
from gptqkit.formats.fields import pack_rows, round_up, unpack_rows, word_count
from gptqkit.formats.jit import hot_loop
from gptqkit.formats.kernels.reasons import Reason, SpecCheck
from gptqkit.formats.layer import Layer, Spec, none_if_symmetric
from gptqkit.formats.layouts.base import Encoding, Layout, QuantMethod, outline_of
from gptqkit.formats.layouts.codec import Codec, DecodeError, KernelCodec, Outline
from gptqkit.formats.layouts.gptq_config import dense_modules, provenance
from gptqkit.formats.layouts.prepacked import Prepacked
from gptqkit.formats.layouts.rules import PADDING_NOT_ZERO
from gptqkit.formats.layouts.shapes import check_kinds, group_size_for, misshapen
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.tensor import Tensor

u32 = np.uint32


def _step(spec: Spec, tile: int) -> int:
    return math.lcm(tile, max(spec.group_size, 1))


def linear_padding(spec: Spec) -> tuple[int, int]:
    """vLLM's choice between the kernel's two thread tiles."""
    options = [(round_up(spec.inputs, _step(spec, k)), round_up(spec.outputs, n)) for k, n in ((128, 64), (64, 128))]
    return min(options, key=lambda sizes: (math.prod(sizes), sum(sizes)))


def _expert_padding(spec: Spec) -> tuple[int, int]:
    """Gate, up and down must agree on the padded width, and the group size is what they share."""
    return round_up(spec.inputs, _step(spec, 64)), round_up(spec.outputs, _step(spec, 64))


def _padded(values: Array, rows: int, columns: int) -> Array:
    if values.shape == (rows, columns):
        return np.ascontiguousarray(values)
    result = np.zeros((rows, columns), values.dtype)
    result[: values.shape[0], : values.shape[1]] = values
    return result


def _unpadded(values: Array, rows: int, columns: int, part: str) -> Array:
    if values.shape == (rows, columns):
        return values
    if raw_bits(values)[rows:].any() or raw_bits(values)[:, columns:].any():
        raise DecodeError(PADDING_NOT_ZERO, part, "The tile padding holds a value that is not zero.")
    return np.ascontiguousarray(values[:rows, :columns])


def permute_single(values: Array) -> Array:
    """The order of a one-group scale row, and of the bias at run time."""
    return values.reshape(-1, 4, 4, 2).swapaxes(1, 2).reshape(values.shape)


def permute_grouped(values: Array) -> Array:
    return values.reshape(-1, 8, 8).swapaxes(1, 2).reshape(values.shape)


# The kernel's view: which output each stored position is applied to, within a run of 64.
_GROUPED_OUTPUT = [lane + 8 * fragment for lane in range(8) for fragment in range(8)]
_SINGLE_OUTPUT = [
    32 * h + 2 * lane + 8 * f + e for h in range(2) for lane in range(4) for f in range(4) for e in (0, 1)
]
_ZERO_OUTPUT = [lane + 16 * (field % 4) + 8 * (field // 4) for lane in range(8) for field in range(8)]


def _by_output(stored: Array, outputs: list[int]) -> Array:
    result: Array = raw_bits(stored).reshape(-1, 64).take(np.argsort(outputs), axis=1)
    return result.reshape(stored.shape).view(stored.dtype)


class MarlinCodec(KernelCodec):
    scale_dtypes: tuple[np.dtype, ...] = (FLOAT16, BFLOAT16)

    def __init__(self, name: str, padding: Callable[[Spec], tuple[int, int]]) -> None:
        super().__init__(name, "marlin")
        self._padding = padding

    def padded(self, spec: Spec) -> Spec:
        inputs, outputs = self._padding(spec)
        return spec._replace(inputs=inputs, outputs=outputs)

    def refusals(self, spec: Spec) -> list[Reason]:
        limits = SpecCheck(spec).bits(4, 8).group_size(-1, 32, 64, 128).whole_groups().multiples(8)
        limits.require(spec.symmetric or spec.bits == 4, "it is asymmetric, and Marlin has zero points only at 4 bits")
        return limits.zeros_fit_fields().scales(self.scale_dtypes).reasons

    def sorted_outline(self, spec: Spec) -> Outline:
        full = self.padded(spec)
        outline: Outline = {
            "codes": (INT32, (full.inputs // 16, full.outputs * spec.bits // 2)),
            "scales": (spec.scale_dtype, (full.groups, full.outputs)),
        }
        return outline | ({} if spec.symmetric else {"zeros": (INT32, (full.groups, full.outputs // 8))})

    def pack_sorted(self, layer: Layer, spec: Spec) -> dict[str, Array]:
        full = self.padded(spec)
        tiles = np.empty((full.inputs // 16, full.outputs * spec.bits // 2), u32)
        codes = _padded(layer.codes, word_count(full.inputs, spec.bits), full.outputs)
        (_tile_4bit if spec.bits == 4 else _tile_8bit)(codes, tiles)
        scales = raw_bits(_padded(layer.scales, full.groups, full.outputs))
        permute = permute_single if full.groups == 1 else permute_grouped
        parts = {"codes": tiles.view(np.int32), "scales": permute(scales).view(spec.scale_dtype)}
        if not spec.symmetric:
            zeros = permute_grouped(_padded(layer.zero_points(), full.groups, full.outputs))
            evens_first = zeros.reshape(-1, 4, 2).swapaxes(1, 2).reshape(zeros.shape)
            parts["zeros"] = pack_rows(evens_first, 4).view(np.int32)
        return parts

    def unpack_scales(self, parts: Mapping[str, Array], spec: Spec) -> tuple[Array, Array | None]:
        # The kernel picks the form by the rows it is handed, not by the config.
        scales = _by_output(parts["scales"], _SINGLE_OUTPUT if len(parts["scales"]) == 1 else _GROUPED_OUTPUT)
        zeros = None
        if "zeros" in parts:
            zeros = _by_output(unpack_rows(parts["zeros"], 4, scales.shape[1]), _ZERO_OUTPUT)
            zeros = none_if_symmetric(_unpadded(zeros, spec.groups, spec.outputs, "zeros"), 4)
        return _unpadded(scales, spec.groups, spec.outputs, "scales"), zeros

    def unpack_sorted(self, codes: Array, spec: Spec) -> Array:
        result = np.empty((len(codes) * spec.bits // 2, codes.shape[1] * 2 // spec.bits), u32)
        (_read_4bit if spec.bits == 4 else _read_8bit)(codes.view(u32), result)
        return _unpadded(result, word_count(spec.inputs, spec.bits), spec.outputs, "codes")


@hot_loop
def _tile_4bit(codes: Array, tiles: Array) -> None:
    """Input 16a + 8h + 2t + e of output 64c + 16w + 8m + u goes to word 128c + 16u + 4t + w, field 4e + 2m + h."""

    def swap(a: np.uint32, b: np.uint32, shift: int, mask: int) -> tuple[np.uint32, np.uint32]:
        moved = u32(u32(a >> shift) ^ b) & u32(mask)
        return u32(a ^ u32(moved << shift)), u32(b ^ moved)

    # Words move in and out of four lines, so that the arithmetic between runs on whole vectors.
    lines = np.empty((4, codes.shape[1] // 2), u32)
    t0, t1, t2, t3 = lines[0], lines[1], lines[2], lines[3]
    for a in range(tiles.shape[0]):
        top, bottom, out = codes[2 * a], codes[2 * a + 1], tiles[a]
        for run in range(codes.shape[1] // 16):
            for u in range(8):
                j, m0, m1 = u32(8 * run + u), u32(16 * run + u), u32(16 * run + 8 + u)
                t0[j], t1[j], t2[j], t3[j] = top[m0], bottom[m0], top[m1], bottom[m1]
        for i in range(t0.shape[0]):
            # Byte t of each of these four is byte 2e + m of word t.
            (e0m0, e1m0), (e0m1, e1m1) = swap(t0[i], t1[i], 4, 0x0F0F0F0F), swap(t2[i], t3[i], 4, 0x0F0F0F0F)
            (e0_even, e0_odd), (e1_even, e1_odd) = swap(e0m0, e0m1, 8, 0x00FF00FF), swap(e1m0, e1m1, 8, 0x00FF00FF)
            t0[i], t2[i] = swap(e0_even, e1_even, 16, 0xFFFF)
            t1[i], t3[i] = swap(e0_odd, e1_odd, 16, 0xFFFF)
        for c in range(codes.shape[1] // 64):
            for u in range(8):
                for w in range(4):
                    j, word = u32(32 * c + 8 * w + u), u32(128 * c + 16 * u + w)
                    out[word], out[u32(word + 4)], out[u32(word + 8)], out[u32(word + 12)] = t0[j], t1[j], t2[j], t3[j]


@hot_loop
def _tile_8bit(codes: Array, tiles: Array) -> None:
    """The same input and output go to word 256c + 32u + 8t + 2w + m, field 2e + h."""
    for a in range(tiles.shape[0]):
        out = tiles[a]
        for half in range(2):
            top, bottom = codes[4 * a + half], codes[4 * a + half + 2]
            for n in range(codes.shape[1]):
                e0 = (top[n] & 0x00FF00FF) | ((bottom[n] & 0x00FF00FF) << 8)
                e1 = ((top[n] >> 8) & 0x00FF00FF) | (bottom[n] & 0xFF00FF00)
                word = 256 * (n >> 6) + 32 * (n & 7) + 16 * half + ((n >> 3) & 7)
                out[word] = (e0 & 0xFFFF) | (e1 << 16)
                out[word + 8] = (e0 >> 16) | (e1 & 0xFFFF0000)


@hot_loop
def _read_4bit(tiles: Array, codes: Array) -> None:
    """A GPU lane loads four words, one per 16 x 16 fragment, and lanes 4u to 4u + 3 hold outputs u and u + 8.

    Each word is two half2 registers: shifts of 0 and 4 give the first output's upper and lower eight inputs, and
    8 and 12 the second's. Bits 0 and 16 after the shift are the lane's two neighbouring inputs.
    """

    def pair(word: np.uint32, shift: int) -> np.uint32:
        return u32(u32(u32(word >> shift) & 0x0F) | u32(u32(word >> (shift + 12)) & 0xF0))

    def eight_inputs(a: np.uint32, b: np.uint32, c: np.uint32, d: np.uint32, shift: int) -> np.uint32:
        return u32(pair(a, shift) | u32(pair(b, shift) << 8) | u32(pair(c, shift) << 16) | u32(pair(d, shift) << 24))

    held = np.empty((4, tiles.shape[1] // 4), u32)  # one line for each of four neighbouring lanes
    p, q, r, s = held[0], held[1], held[2], held[3]
    for row in range(tiles.shape[0]):
        tile, upper, lower = tiles[row], codes[2 * row], codes[2 * row + 1]
        for block in range(tiles.shape[1] // 128):
            for u in range(8):
                for fragment in range(4):
                    j, at = u32(32 * block + 8 * fragment + u), u32(128 * block + 16 * u + fragment)
                    p[j], q[j], r[j], s[j] = tile[at], tile[u32(at + 4)], tile[u32(at + 8)], tile[u32(at + 12)]
        for i in range(p.shape[0]):
            a, b, c, d = p[i], q[i], r[i], s[i]
            p[i], q[i] = eight_inputs(a, b, c, d, 0), eight_inputs(a, b, c, d, 4)
            r[i], s[i] = eight_inputs(a, b, c, d, 8), eight_inputs(a, b, c, d, 12)
        for fragment in range(p.shape[0] // 8):
            for u in range(8):
                j, first, second = u32(8 * fragment + u), u32(16 * fragment + u), u32(16 * fragment + u + 8)
                upper[first], lower[first], upper[second], lower[second] = p[j], q[j], r[j], s[j]


@hot_loop
def _read_8bit(tiles: Array, codes: Array) -> None:
    """A lane loads eight words. Bytes 0 and 2 of each are its two upper inputs, and bytes 1 and 3 the lower."""
    for a in range(tiles.shape[0]):
        for c in range(tiles.shape[1] // 256):
            for lane in range(0, 32, 2):
                words, row = tiles[a, 256 * c + 8 * lane :], 4 * a + (lane >> 1 & 1)
                for index in range(8):
                    own, other, n = words[index], words[index + 8], 64 * c + 8 * index + (lane >> 2)
                    for side in range(2):
                        x, y = own >> (8 * side), other >> (8 * side)
                        value = (x & 0xFF) | ((x >> 8) & 0xFF00) | ((y & 0xFF) << 16) | ((y & 0xFF0000) << 8)
                        codes[row + 2 * side, n] = value


LINEAR = MarlinCodec("marlin", linear_padding)
EXPERT_FEEDER = MarlinCodec("marlin-moe-w13", _expert_padding)
EXPERT_DOWN = MarlinCodec("marlin-moe-w2", lambda spec: (_expert_padding(spec)[0], round_up(spec.outputs, 64)))
CODECS = (LINEAR, EXPERT_FEEDER, EXPERT_DOWN)

ORIGINAL = MarlinCodec("marlin-original", lambda spec: (spec.inputs, spec.outputs))
ORIGINAL.suffixes = {"codes": "B", "scales": "s"}


def describe_original(model: Model, module: str, stored: dict[str, Tensor]) -> Linear:
    check_kinds(ORIGINAL, module, stored)
    inputs, (groups, outputs) = 16 * stored["codes"].shape[0], stored["scales"].shape
    group_size = group_size_for(inputs, groups, model.quantization.base.group_size)
    if group_size is None or outputs % 64:
        raise misshapen(ORIGINAL, module, stored, "scales", f"Its shape does not fit Marlin tiles of {inputs} inputs.")
    spec = Spec(4, inputs, outputs, group_size, stored["scales"].dtype)
    if faults := ORIGINAL.misfits(module, stored, outline_of(ORIGINAL, spec)):
        raise CheckpointError(*faults)
    # A scratch buffer of locks, which some writers saved along with the weights.
    model.tensors.pop(f"{module}.workspace", None)
    return ORIGINAL.linear(module, spec, stored)


class OriginalMarlin(Layout):
    """The first Marlin checkpoint format, `B` and `s`: the same bytes under names that older engines load."""

    name = "marlin"
    method = QuantMethod.MARLIN

    def codec(self, module: str, spec: Spec) -> Codec:
        return ORIGINAL

    @staticmethod
    def holds(model: Model) -> bool:
        specs = {linear.spec for linear in model.linears.values()}
        return (
            {spec.group_size for spec in specs} in ({-1}, {128})
            and not any(SpecCheck(s).bits(4).symmetric().in_order().multiples(128, 64).scales().reasons for s in specs)
            and not any(roles.expert_of(name) or roles.is_head(name) for name in model.linears)
            and not dense_modules(model)
        )

    def quantization_config(self, model: Model) -> Json:
        return {
            "quant_method": "gptq",
            "checkpoint_format": "marlin",
            "is_marlin_format": True,
            "bits": 4,
            "group_size": next(iter(model.linears.values())).spec.group_size,
            "sym": True,
            "desc_act": False,
            "meta": provenance(model),
        }

    def loaded_by(self, model: Model) -> list[str]:
        readers = ["vLLM up to 0.10.1 as it is: `vllm serve DST --dtype float16`."]
        if all(linear.spec.outputs % 256 == 0 for linear in model.linears.values()):
            readers.append("TGI 2.1 to 3.3 with `--quantize marlin`, and AutoGPTQ 0.7 with `use_marlin=True`.")
        return [*MARLIN.loaded_by(model), *readers]


class Marlin(Prepacked):
    name = "marlin"

    def codec(self, module: str, spec: Spec) -> Codec:
        if not roles.expert_of(module):
            return LINEAR
        return EXPERT_DOWN if roles.split_of(module) == "row" else EXPERT_FEEDER

    def encode(self, model: Model, tp: int) -> Encoding:
        return OriginalMarlin().encode(model, tp) if OriginalMarlin.holds(model) else super().encode(model, tp)


MARLIN = Marlin()


ORIGINAL_MARLIN = OriginalMarlin()
