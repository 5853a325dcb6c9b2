"""AutoRound's `block_name_to_quantize`, `extra_config`, `packing_format` and `backend` in vLLM."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cached_property

from gptqkit.formats.config import CONFIG
from gptqkit.formats.containers.json_file import Json, as_object
from gptqkit.formats.fragments import endings
from gptqkit.formats.patterns import Patterns
from gptqkit.formats.quantization_auto_round import PATTERN_SIGN
from gptqkit.formats.quantization_keys import normalise
from gptqkit.formats.quantization_known import FLOAT_BITS
from gptqkit.formats.quantization_schemes import Scheme, names_in
from gptqkit.validators.engines.objections import Objection, refused
from gptqkit.validators.engines.rules import ENGINE_CANNOT_LOAD
from gptqkit.validators.engines.vllm.labels.label import Label, agreed
from gptqkit.validators.engines.vllm.names import BuiltLayer, Kind

_PACKINGS = ("auto_round:auto_gptq", "auto_round:auto_awq")
_BACKENDS = ("auto", "gptq", "gptq:marlin", "awq", "awq:marlin", "marlin")


class AutoRoundLabel(Label):
    """An entry of `extra_config` decides for a layer. Without one, the layers in the listed blocks are packed."""

    source = "inc.py"

    def check_settings(self) -> Iterator[Objection]:
        packing = self.written.get("packing_format")
        if packing is not None and packing not in _PACKINGS:
            reason = f"vLLM takes only the `packing_format` {' or '.join(_PACKINGS)}, not {packing!r}"
            yield refused(ENGINE_CANNOT_LOAD, reason, self.source)
        backends = _BACKENDS if self.since("0.20") else (*_BACKENDS, "ipex")
        backend = self.written.get("backend", self.written.get("vllm_backend", "auto"))
        if backend not in backends:
            reason = f"vLLM takes only a `backend` among {', '.join(backends)}, not {backend!r}"
            yield refused(ENGINE_CANNOT_LOAD, reason, self.source)

    def scheme(self, layer: BuiltLayer) -> Scheme | None:
        if layer.kind is Kind.EMBEDDING or self._is_known_dense(layer):
            return None
        if key := self._own_key(layer.name):
            return self._scheme_under(key, in_block=True)
        in_block = layer.name.startswith(self._blocks) if self._blocks else layer.kind is not Kind.HEAD
        if keys := self._keys_of_parts(layer):
            return agreed(self._scheme_under(key, in_block) for key in keys)
        return self._scheme_under(self._key_for(layer.name), in_block)

    def _is_known_dense(self, layer: BuiltLayer) -> bool:
        """Whether an entry or the headers show floats under the layer's name, with or without `model.` before it."""
        names = (layer.name, f"model.{layer.name}")
        entries = [self._entries[name] for name in names if name in self._entries]
        if self.since("0.11.1") and any(entry.get("bits", FLOAT_BITS) >= FLOAT_BITS for entry in entries):
            return True
        return self.since("0.35") and layer.kind is Kind.LINEAR and not self._stored_dense.isdisjoint(names)

    def _own_key(self, name: str) -> str | None:
        """The key that is the layer's name or, from 0.27, the end of it."""
        if name in self._entries:
            return name
        if not self.since("0.27"):
            return None
        keys = [ending for ending in endings(name) if ending in self._entries]
        return min(keys, key=self._positions.__getitem__, default=None)

    def _keys_of_parts(self, layer: BuiltLayer) -> list[str | None]:
        """The key of each part of a fused layer or a block of experts. Nothing, if it finds none."""
        if not self.since("0.10.1"):
            return []
        if layer.kind is Kind.EXPERTS:
            if self.since("0.24"):  # it looks for the class FusedMoE, which then got another name
                return []
            return [*self._keys_that_begin(layer.name)]
        keys = [self._key_for(part) for part in layer.parts]
        return keys if any(keys) else []

    def _keys_that_begin(self, start: str) -> list[str]:
        keys = self._sorted_keys
        first = bisect_left(keys, start)
        return keys[first : bisect_right(keys, start, lo=first, key=lambda key: key[: len(start)])]

    def _key_for(self, name: str) -> str | None:
        """The key that is this name, or else the first pattern that is found in it."""
        if name in self._entries:
            return name
        matches = self._patterns.matching(name) if self.since("0.11.1") else []
        return self._pattern_keys[matches[0]] if matches else None

    def _scheme_under(self, key: str | None, in_block: bool) -> Scheme | None:
        entry = self._entries[key] if key else {}
        if not in_block and "bits" not in entry:
            return None
        scheme = self.quantization.base.overridden(entry)
        if scheme.bits is not None and scheme.bits >= FLOAT_BITS:
            return None
        return scheme

    def _renamed(self, entry: str) -> str:
        return self.names.of_entry(entry) if self.since("0.10.1") else entry

    @cached_property
    def _entries(self) -> dict[str, Json]:
        stated = as_object(self.settings.get("extra_config"))
        return {self._renamed(key): normalise(as_object(entry), CONFIG) for key, entry in stated.items()}

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {key: position for position, key in enumerate(self._entries)}

    @cached_property
    def _sorted_keys(self) -> list[str]:
        return sorted(self._entries)

    @cached_property
    def _pattern_keys(self) -> list[str]:
        return [key for key in self._entries if PATTERN_SIGN.search(key)]

    @cached_property
    def _patterns(self) -> Patterns:
        return Patterns(self._pattern_keys, CONFIG, anywhere=True)

    @cached_property
    def _blocks(self) -> tuple[str, ...]:
        stated = self.settings.get("block_name_to_quantize") or self.settings.get("to_quant_block_names")
        return tuple(self._renamed(block) for entry in names_in(stated) for block in entry.split(","))

    @cached_property
    def _stored_dense(self) -> set[str]:
        if not self.has_headers:
            return set()
        weights = [name for name in self.model.tensors if name.endswith(".weight")]
        return {self._renamed(name.removesuffix(".weight")) for name in weights}
