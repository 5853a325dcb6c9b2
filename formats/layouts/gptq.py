"""Plain GPTQ, v1 and v2.

qweight [K*b/32, N] packed along K; qzeros [G, N*b/32] packed along N; scales [G, N]; g_idx [K].
Words are int32, or int16 or int8 when read.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from gptqkit.formats import zero_points
from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.dtypes import INT32, Array, raw_bits
from gptqkit.formats.faults import CheckpointError, Fault, unreadable
from gptqkit.formats.fields import fields_in_whole_words, word_count
from gptqkit.formats.kernels.reasons import Reason, SpecCheck
from gptqkit.formats.layer import Groups, Layer, Spec
from gptqkit.formats.layouts.base import Layout, QuantMethod
from gptqkit.formats.layouts.codec import Codec, Outline, stored_g_idx
from gptqkit.formats.layouts.dialects import leaves_zero_format_open
from gptqkit.formats.layouts.gptq_config import gptq_config
from gptqkit.formats.layouts.gptq_shapes import infer_spec
from gptqkit.formats.layouts.gptq_zeros import ZeroReadings, is_symmetric_in, shown_format
from gptqkit.formats.layouts.reading import Contents, Signs, StoredCheckpoint, read_modules
from gptqkit.formats.layouts.rules import ZERO_CONVENTION
from gptqkit.formats.layouts.stored import StoredModule, claim_modules
from gptqkit.formats.layouts.stored_linear import stored_linear
from gptqkit.formats.layouts.strips import Axis
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.quantization_config import QuantizationConfig
from gptqkit.formats.zero_points import Reading

SUFFIXES = {"codes": "qweight", "scales": "scales", "zeros": "qzeros", "g_idx": "g_idx"}
TELLING_PARTS = ("codes", "zeros", "g_idx")


class GptqCodec(Codec):
    """GPTQ's tensors, with one reading of their zero points."""

    suffixes = SUFFIXES
    axis = Axis.INPUTS
    keeps_codes = True

    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self.name = "gptq-v2" if reading == "v2" else "gptq"

    def refusals(self, spec: Spec) -> list[Reason]:
        multiple = fields_in_whole_words(spec.bits)
        # An all-ones v1 field is read three ways, so we write none: neither for 2^bits nor for 0.
        check = SpecCheck(spec).multiples(multiple, multiple).zeros_fit_fields()
        if self.reading != "v2":
            check.zeros_fit_v1()
        return check.reasons

    def outline(self, spec: Spec) -> Outline:
        return {
            "codes": (INT32, (word_count(spec.inputs, spec.bits), spec.outputs)),
            "zeros": (INT32, (spec.groups, word_count(spec.outputs, spec.bits))),
            "scales": (spec.scale_dtype, (spec.groups, spec.outputs)),
            "g_idx": (INT32, (spec.inputs,)),
        }

    def pack(self, layer: Layer, spec: Spec) -> dict[str, Array]:
        offset = 0 if self.reading == "v2" else 1
        zeros = zero_points.encode(layer.zeros, spec.bits, (spec.groups, spec.outputs), offset)
        return {"codes": layer.codes.view(np.int32), "zeros": zeros, "scales": layer.scales, "g_idx": layer.g_idx}

    def unpack_groups(self, parts: Mapping[str, Array], spec: Spec) -> Groups:
        decoded = zero_points.decode(parts["zeros"], spec.bits, spec.outputs, self.reading)
        g_idx = stored_g_idx(parts, spec)
        return Groups(parts["scales"], decoded.zeros, g_idx, decoded.all_ones_fields, decoded.smeared)

    def unpack_codes(self, parts: Mapping[str, Array], spec: Spec) -> Array:
        words = raw_bits(parts["codes"])
        if words.dtype == np.uint32:
            return words
        # Each column is the same bit stream in narrower words, so successive rows make up one 32-bit word.
        codes = np.zeros((word_count(spec.inputs, spec.bits), spec.outputs), np.uint32)
        pieces = codes.view(words.dtype).reshape(*codes.shape, -1)
        per_word = pieces.shape[2]
        for position in range(per_word):
            rows = words[position::per_word]
            pieces[: len(rows), :, position] = rows
        return codes


# One codec for each reading, since outlines and refusals are remembered by codec.
codec_for = cache(GptqCodec)


def declared_spec(module: StoredModule, quantization: QuantizationConfig) -> Spec:
    """The module's sizes from its shapes, with the config's claims about its values."""
    spec = infer_spec(module, quantization.scheme(module.name) or quantization.base)
    if quantization.static_groups:
        return spec._replace(act_order=False)
    return spec


def describe(module: StoredModule, readings: ZeroReadings, quantization: QuantizationConfig) -> Linear:
    """The module, with its zero points read as the producer meant them."""
    spec = declared_spec(module, quantization)
    return stored_linear(codec_for(readings.by_bits[spec.bits]), module, spec)


def _symmetric_format(modules: list[StoredModule], quantization: QuantizationConfig) -> str:
    """The zero format in which some module is symmetric. Raises CheckpointError if none shows it."""
    for module in modules:
        try:
            module.require_codes_and_scales()
            spec = declared_spec(module, quantization)
        except CheckpointError:
            continue  # reading the module reports it
        for zero_format in _BY_ZERO_FORMAT:
            if is_symmetric_in(zero_format, module, spec):
                return zero_format
    message = f"{quantization.producer} may store zero points as v1 or as v2 under this `packing_format`."
    fix = (
        "Add `--zero-format v1` or `--zero-format v2`. To see which predicts better, run"
        " `gptqkit probe SRC --zero-format v1` and `gptqkit probe SRC --zero-format v2`."
    )
    raise unreadable(ZERO_CONVENTION, message, quantization.file, fix=fix, cause="either format")


class _FoundFormat(NamedTuple):
    """The format that the zero points are really in, with the fault if the config says the other."""

    zero_format: str
    faults: list[Fault]


class Gptq(Layout):
    """What v1 and v2 share, which is all but the stored zero points."""

    method = QuantMethod.GPTQ
    zero_format: str
    checkpoint_format: str  # its name in a config
    _stated_formats: tuple[str | None, ...]  # every `checkpoint_format` that means it
    _reading: Reading
    _loaders: str

    def packed_suffixes(self) -> set[str]:
        return {SUFFIXES["codes"]}

    def recognises(self, signs: Signs) -> bool:
        # Early GPTQ configs name no method, and the earliest checkpoints have no config.
        return signs.method in (None, self.method.value) and signs.format in self._stated_formats and not signs.is_bare

    def read(self, stored: StoredCheckpoint) -> Contents:
        quantization = stored.quantization
        claimed = claim_modules(stored.weights.tensors, SUFFIXES, TELLING_PARTS)
        found = self._find_format(stored, claimed.modules)
        readings = ZeroReadings(quantization, found.zero_format, stored.options.zero_rule)
        layout = _BY_ZERO_FORMAT[found.zero_format]
        contents = read_modules(layout, stored, claimed, lambda module: describe(module, readings, quantization))
        first = next(iter(contents.linears.values()), None)
        zero_rule = readings.rule(first.spec.bits) if first else None
        return replace(contents, faults=[*found.faults, *contents.faults], zero_rule=zero_rule)

    def _find_format(self, stored: StoredCheckpoint, modules: list[StoredModule]) -> _FoundFormat:
        """Let the user's flag, or else the first readable module, overrule the config."""
        as_stated = _FoundFormat(self.zero_format, [])
        chosen = stored.options.zero_format
        if leaves_zero_format_open(stored.quantization) and not stored.options.headers_only:
            return _FoundFormat(chosen or _symmetric_format(modules, stored.quantization), [])
        if chosen is not None and chosen != self.zero_format:
            return self._overruled(chosen, "--zero-format says so", stored.quantization.file)
        if chosen is not None or stored.options.headers_only:
            return as_stated
        for module in modules:
            try:
                module.require_codes_and_scales()
                spec = declared_spec(module, stored.quantization)
                shown = shown_format(module, spec, self.zero_format)
            except CheckpointError:
                continue  # reading the module reports it
            if shown == self.zero_format:
                return as_stated
            value = spec.midpoint if shown == "v2" else spec.midpoint - 1
            place = module.place("zeros")
            return self._overruled(shown, f"every stored zero point is {value}", place.file, place.tensor)
        return as_stated

    def _overruled(self, zero_format: str, evidence: str, file: str | None, tensor: str | None = None) -> _FoundFormat:
        true_format = _BY_ZERO_FORMAT[zero_format].checkpoint_format
        message = (
            f"`checkpoint_format` says {self.zero_format}, but the tensors are {true_format!r}: {evidence}."
            " Engines that trust the label put every weight one step off."
        )
        data = {"stated": self.zero_format, "found": zero_format}
        fault = Fault(ZERO_CONVENTION, message, file, tensor, config_only=True, cause="checkpoint_format", data=data)
        return _FoundFormat(zero_format, [fault])

    def codec(self, module: str, spec: Spec) -> Codec:
        return codec_for(self._reading)

    def quantization_config(self, model: Model) -> Json:
        return gptq_config(model, self.checkpoint_format)

    def loaded_by(self, model: Model) -> list[str]:
        return [f"{self._loaders}. `gptqkit inspect DST` lists each engine's verdict."]


class GptqV1(Gptq):
    """Stores each zero point less one."""

    name = "gptq"
    zero_format = "v1"
    checkpoint_format = "gptq"
    _stated_formats = (None, "gptq", "exllama")
    _reading = "plain"
    _loaders = "Any GPTQ loader that takes its settings"


class GptqV2(Gptq):
    """Stores each zero point as it is."""

    name = "gptq-v2"
    zero_format = "v2"
    checkpoint_format = "gptq_v2"
    _stated_formats = ("gptq_v2",)
    _reading = "v2"
    _loaders = "GPTQModel and transformers"


GPTQ: Gptq = GptqV1()
GPTQ_V2: Gptq = GptqV2()
LAYOUTS = (GPTQ, GPTQ_V2)
_BY_ZERO_FORMAT = {layout.zero_format: layout for layout in LAYOUTS}
