"""Plain GPTQ, v1 and v2.

qweight [K*b/32, N] packed along K; qzeros [G, N*b/32] packed along N; scales [G, N]; g_idx [K].
Words are int32, or int16 or int8 when read.
"""

from collections.abc import Mapping
from functools import cache

import numpy as np

from gptqkit.formats import zero_points
from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.dtypes import INT32, Array, raw_bits
from gptqkit.formats.faults import FORMAT_UNSUPPORTED, CheckpointError, Fault, unreadable
from gptqkit.formats.fields import word_count
from gptqkit.formats.kernels.reasons import Reason, SpecCheck
from gptqkit.formats.layer import BIT_WIDTHS, Groups, Layer, Spec, in_order
from gptqkit.formats.layouts.base import Layout, QuantMethod
from gptqkit.formats.layouts.codec import Codec, Outline, checked_g_idx
from gptqkit.formats.layouts.gptq_config import gptq_config
from gptqkit.formats.layouts.rules import CONFIG_TENSOR_MISMATCH, MISSING_TENSOR, ZERO_CONVENTION
from gptqkit.formats.layouts.shapes import check_kinds, group_size_candidates, group_size_for, misshapen
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.quantization_config import Scheme
from gptqkit.formats.tensor import Tensor
from gptqkit.formats.zero_points import Reading

SUFFIXES = {"codes": "qweight", "scales": "scales", "zeros": "qzeros", "g_idx": "g_idx"}


class GptqCodec(Codec):
    suffixes = SUFFIXES

    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self.name = "gptq-v2" if reading == "v2" else "gptq"

    def refusals(self, spec: Spec) -> list[Reason]:
        whole_words = 32 if spec.bits == 3 else 32 // spec.bits
        # An all-ones v1 field is read three ways, so we write none.
        limits = SpecCheck(spec).multiples(whole_words, whole_words).zeros_fit_fields()
        return (limits if self.reading == "v2" else limits.zeros_fit_v1()).reasons

    def outline(self, spec: Spec) -> Outline:
        return {
            "codes": (INT32, (word_count(spec.inputs, spec.bits), spec.outputs)),
            "zeros": (INT32, (spec.groups, word_count(spec.outputs, spec.bits))),
            "scales": (spec.scale_dtype, (spec.groups, spec.outputs)),
            "g_idx": (INT32, (spec.inputs,)),
        }

    def pack(self, layer: Layer, spec: Spec) -> dict[str, Array]:
        zeros = zero_points.encode(layer.zeros, spec.bits, (spec.groups, spec.outputs), int(self.reading != "v2"))
        return {"codes": layer.codes.view(np.int32), "zeros": zeros, "scales": layer.scales, "g_idx": layer.g_idx}

    def unpack_groups(self, parts: Mapping[str, Array], spec: Spec) -> Groups:
        zeros, all_ones, smeared = zero_points.decode(parts["zeros"], spec.bits, spec.outputs, self.reading)
        g_idx = checked_g_idx(parts["g_idx"], spec) if "g_idx" in parts else in_order(spec.inputs, spec.group_size)
        return Groups(parts["scales"], zeros, g_idx, all_ones, smeared)

    def unpack_codes(self, parts: Mapping[str, Array], spec: Spec) -> Array:
        words = raw_bits(parts["codes"])
        if words.itemsize == 4:
            return words
        codes = np.zeros((word_count(spec.inputs, spec.bits), spec.outputs), np.uint32)
        pieces = codes.view(words.dtype).reshape(*codes.shape, -1)
        for position in range(pieces.shape[2]):
            rows = words[position :: pieces.shape[2]]
            pieces[: len(rows), :, position] = rows
        return codes


codec_for = cache(GptqCodec)


def infer_spec(module: str, stored: Mapping[str, Tensor], declared: Scheme) -> Spec:
    """Bits and sizes from the shapes alone. The config only breaks ties."""
    codec = codec_for("plain")
    if "zeros" not in stored:
        raise unreadable(
            MISSING_TENSOR, "The packed module lacks this tensor.", stored["codes"].file, f"{module}.qzeros"
        )
    check_kinds(codec, module, stored)
    codes, scales, zeros = stored["codes"], stored["scales"], stored["zeros"]
    (rows, outputs), groups, word = codes.shape, scales.shape[0], 8 * codes.dtype.itemsize

    def refuse(part: str, message: str) -> CheckpointError:
        return misshapen(codec, module, stored, part, f"Its shape is {list(stored[part].shape)}, but {message}.")

    if word == 64 or zeros.dtype.itemsize != codes.dtype.itemsize:
        message = f"qweight is {codes.dtype} and qzeros {zeros.dtype}; both must be int32, int16 or int8."
        raise misshapen(codec, module, stored, "codes" if word != 32 else "zeros", message)
    if scales.shape[1] != outputs:
        if outputs == zeros.shape[1] and scales.shape[1] == 8 * outputs:
            message = "The tensors have AWQ's shapes, but the config says GPTQ."
            raise unreadable(
                CONFIG_TENSOR_MISMATCH, message, codes.file, f"{module}.qweight", 'Set `quant_method` to "awq".'
            )
        scales_fit_zeros = any(-(-scales.shape[1] * bits // word) == zeros.shape[1] for bits in BIT_WIDTHS)
        if scales_fit_zeros and zeros.shape[0] == groups:
            raise refuse("codes", f"scales and qzeros have {scales.shape[1]} outputs")
        raise refuse("scales", f"qweight has {outputs} outputs")
    if zeros.shape[0] != groups:
        fits_config = (
            group_size_for(rows * word // (declared.bits or 4), groups, declared.group_size) == declared.group_size
        )
        if fits_config:
            raise refuse("zeros", f"scales has {groups} group(s)")
        raise refuse("scales", f"qzeros has {zeros.shape[0]} group(s)")
    widths = [bits for bits in (declared.bits or 4, *range(8, 0, -1)) if -(-outputs * bits // word) == zeros.shape[1]]
    if not widths:
        raise refuse("zeros", f"no bit width packs {outputs} zero points into that many words")
    inputs = stored["g_idx"].shape[0] if "g_idx" in stored else rows * word // widths[0]
    bits = next((bits for bits in widths if -(-inputs * bits // word) == rows), None)
    if bits is None:
        if declared.bits and declared.bits not in widths and inputs * declared.bits == rows * word:
            raise refuse("zeros", f"qweight and g_idx imply {declared.bits} bits")
        if (
            group_size_for(inputs, groups, declared.group_size)
            == declared.group_size
            != group_size_for(rows * word // widths[0], groups, declared.group_size)
        ):
            raise refuse("codes", f"g_idx has {inputs} inputs and qzeros implies {widths[0]} bits")
        raise refuse("g_idx", f"qweight holds {rows * word // widths[0]} inputs at {widths[0]} bits")
    if bits not in BIT_WIDTHS:
        message = f"The shapes imply {bits} bits. Only 2, 3, 4 and 8 have one known packing."
        raise unreadable(FORMAT_UNSUPPORTED, message, codes.file, f"{module}.qweight")
    group_size = group_size_for(inputs, groups, declared.group_size)
    if group_size is None:
        raise refuse("scales", f"no usual group size makes {groups} groups of {inputs} inputs")
    if "g_idx" not in stored and group_size != declared.group_size and groups > 1:
        sizes = group_size_candidates(inputs, groups)
        if len(sizes) > 1:
            message = f"With no g_idx, its {groups} groups could have size {sizes[0]} or {sizes[1]}."
            fix = "Set the true `group_size` in the config."
            raise unreadable(CONFIG_TENSOR_MISMATCH, message, scales.file, f"{module}.scales", fix)
    shuffled = bool(declared.desc_act) and groups > 1
    return Spec(bits, inputs, outputs, group_size, scales.dtype, declared.sym is not False, shuffled, word_bits=word)


class GptqReader:
    """Describes modules, reading their zero points as the producer meant them."""

    def __init__(self, model: Model, zero_rule: zero_points.ZeroRule | None, zero_format: str | None) -> None:
        self._model = model
        self._rule = zero_rule
        self._format_is_settled = zero_format is not None
        self._v2 = model.layout.zero_format == "v2" if zero_format is None else zero_format == "v2"
        self._note_format("--zero-format says so")

    def describe(self, module: str, stored: dict[str, Tensor], headers_only: bool) -> Linear:
        label = self._model.quantization
        spec = infer_spec(module, stored, label.scheme(module) or label.base)
        if label.static_groups:
            spec = spec._replace(act_order=False)
        if not self._format_is_settled and not headers_only:
            self._settle_format(module, stored["zeros"], spec)
        return codec_for(self._reading(spec.bits)).linear(module, spec, stored)

    def _reading(self, bits: int) -> Reading:
        if self._v2:
            return "v2"
        label = self._model.quantization
        name, version = label.producer
        before_7 = name == "gptqmodel" and version[:2] in {f"{major}." for major in range(7)}
        if before_7 and bits == 3 and not label.written_by_us and self._rule in (None, "carry"):
            self._model.zero_rule = "carry"
            return "offset4"
        by_producer: dict[str | None, zero_points.ZeroRule] = {
            "gptqmodel": "wrap" if bits == 3 else "carry",
            "auto-gptq": "wrap",
            "auto-round": "plain",
        }
        rule = self._rule or by_producer.get(name)
        self._model.zero_rule = self._model.zero_rule or rule
        return rule or "plain"

    def _settle_format(self, module: str, zeros: Tensor, spec: Spec) -> None:
        """A symmetric layer's one stored value tells v1 from v2, whatever the label says."""
        self._format_is_settled = True
        if spec.groups * spec.outputs >= 32:
            other: Reading = "plain" if self._v2 else "v2"
            if zero_points.decode(zeros.read(), spec.bits, spec.outputs, other)[0] is None:
                self._v2 = not self._v2
                self._model.zero_rule = None
                stored = spec.midpoint - (not self._v2)
                self._note_format(f"every stored zero point is {stored}", zeros.file, f"{module}.qzeros")

    def _note_format(self, evidence: str, file: str | None = None, tensor: str | None = None) -> None:
        layout = GPTQ_V2 if self._v2 else GPTQ
        if layout != self._model.layout:
            true, claimed = ("gptq_v2", "v1") if self._v2 else ("gptq", "v2")
            message = (
                f"`checkpoint_format` says {claimed}, but the tensors are {true!r}: {evidence}."
                " Engines that trust the label put every weight one step off."
            )
            fault = Fault(ZERO_CONVENTION, message, file or self._model.quantization.file, tensor, config_only=True)
            self._model.faults.append(fault)
            self._model.layout = layout


class Gptq(Layout):
    method = QuantMethod.GPTQ

    def __init__(self, v2: bool) -> None:
        self._codec = codec_for("v2" if v2 else "plain")
        self.name = self._codec.name
        self.zero_format = "v2" if v2 else "v1"

    def codec(self, module: str, spec: Spec) -> Codec:
        return self._codec

    def quantization_config(self, model: Model) -> Json:
        return gptq_config(model, self.name.replace("-", "_"))

    def loaded_by(self, model: Model) -> list[str]:
        engines = "GPTQModel and transformers" if self.name == "gptq-v2" else "Any GPTQ loader that takes its settings"
        return [f"{engines}. `gptqkit inspect DST` lists each engine's verdict."]


GPTQ = Gptq(v2=False)
GPTQ_V2 = Gptq(v2=True)
