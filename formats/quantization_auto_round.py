"""How AutoRound's config singles modules out: `extra_config`, and its lists of blocks."""

import re
from collections.abc import Collection

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.nesting import unnested
from gptqkit.formats.containers.json_file import Json, as_object
from gptqkit.formats.fragments import endings
from gptqkit.formats.patterns import Patterns
from gptqkit.formats.quantization_keys import normalise
from gptqkit.formats.quantization_known import FLOAT_BITS
from gptqkit.formats.quantization_schemes import Scheme, names_in

EARLY_METHOD = "intel/auto-round"  # its `quant_method` before 0.5
METHODS = ("auto-round", "auto_round", EARLY_METHOD)

# A key with one of these is a pattern, which may match anywhere in a module's name.
PATTERN_SIGN = re.compile(r"[*+?^$()\[\]{}|\\]")
# What AutoRound makes of a plain part of a name.
_PLAIN_PART = re.compile(r"\.\*((?:\w|\\\.)+)\.\*")


class ExtraConfig:
    """`extra_config`: settings for the modules that its keys name. vLLM's way of matching them is followed."""

    def __init__(self, settings: Json, base: Scheme, file: str | None) -> None:
        entries = as_object(settings.get("extra_config"))
        self._entries = {key: overrides for key, overrides in entries.items() if isinstance(overrides, dict)}
        # A multimodal model's keys may be the names that transformers gives in memory, which loaders translate.
        self._by_unnested_name = {unnested(key): key for key in self._entries}
        self._base = base
        self._file = file
        self._pattern_keys = [key for key in self._entries if PATTERN_SIGN.search(key)]
        self._patterns = Patterns(self._pattern_keys, file, anywhere=True)
        self._schemes: dict[str, Scheme | None] = {}  # by key, as they are asked for

    def key_for(self, module: str) -> str | None:
        """The key that decides for a module: its name, or else the end of its name, or else the first pattern."""
        if not self._entries:
            return None
        for ending in endings(module):
            if ending and ending in self._entries:
                return ending
        if key := self._by_unnested_name.get(unnested(module)):
            return key
        matches = self._patterns.matching(module)
        return self._pattern_keys[matches[0]] if matches else None

    def scheme(self, module: str) -> Scheme | None:
        """A module's scheme, or None if it is left in floats."""
        key = self.key_for(module)
        return self._base if key is None else self._scheme_under(key)

    def packs_head(self) -> bool:
        """Whether an entry says that the head is packed. Without one, it is dense."""
        heads = [key for key in self._entries if roles.is_head(_plain_name(key))]
        return any(self._scheme_under(key) for key in heads)

    def _scheme_under(self, key: str) -> Scheme | None:
        if key not in self._schemes:
            scheme = self._base.overridden(normalise(self._entries[key], self._file), "extra_config")
            is_float = scheme.bits is not None and scheme.bits >= FLOAT_BITS
            self._schemes[key] = None if is_float else scheme
        return self._schemes[key]


def _plain_name(key: str) -> str:
    """The part of a name that AutoRound made this key of, or else the key."""
    plain = _PLAIN_PART.fullmatch(key)
    return plain[1].replace("\\", "") if plain else key


def quantized_blocks(settings: Json, tensor_names: Collection[str]) -> tuple[str, ...]:
    """The beginnings of the names of the modules that AutoRound packed, or nothing if that is not known.

    A multimodal model's list may use the names that transformers gives in memory, which loaders translate. So a list
    counts only if each of its entries begins a stored name.
    """
    if settings.get("quant_method") not in METHODS:
        return ()
    stated = settings.get("block_name_to_quantize") or settings.get("to_quant_block_names")
    blocks = tuple(block.strip() for entry in names_in(stated) for block in entry.split(","))
    for block in blocks:
        if not any(name.startswith(block) for name in tensor_names):
            return ()
    return blocks
