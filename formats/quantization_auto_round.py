"""How AutoRound's config singles modules out: `extra_config`, and its lists of blocks."""

import re
from collections.abc import Collection

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.nesting import unnested
from gptqkit.formats.containers.json_file import Json, as_object
from gptqkit.formats.patterns import Patterns
from gptqkit.formats.quantization_keys import normalise
from gptqkit.formats.quantization_known import FLOAT_BITS
from gptqkit.formats.quantization_schemes import Scheme, names_in

EARLY_METHOD = "intel/auto-round"  # its `quant_method` before 0.5
METHODS = ("auto-round", "auto_round", EARLY_METHOD)

# A key with one of these is a pattern, which may match anywhere in a module's name.
PATTERN_SIGN = re.compile(r"[*+?^$()\[\]{}|\\]")
# What AutoRound makes of a plain part of a name. There may be hundreds, which are too many to run on every expert.
_PLAIN_PART = re.compile(r"\.\*((?:\w|\\\.)+)\.\*")


class ExtraConfig:
    """`extra_config`: settings for the modules that its keys name. vLLM's way of matching them is followed."""

    def __init__(self, settings: Json, base: Scheme, file: str | None) -> None:
        entries = as_object(settings.get("extra_config"))
        self._entries = {key: overrides for key, overrides in entries.items() if isinstance(overrides, dict)}
        self._positions = {key: position for position, key in enumerate(self._entries)}
        # A multimodal model's keys may be the names that transformers gives in memory, which loaders translate.
        self._by_unnested_name = {unnested(key): key for key in self._entries}
        self._base = base
        self._file = file

        self._parts: dict[str, str] = {}
        self._pattern_keys: list[str] = []
        for key in filter(PATTERN_SIGN.search, self._entries):
            if plain := _PLAIN_PART.fullmatch(key):
                self._parts[key] = plain[1].replace("\\", "")
            else:
                self._pattern_keys.append(key)
        self._any_part = re.compile("|".join(map(re.escape, self._parts.values())))
        self._patterns = Patterns([f".*?(?:{key})" for key in self._pattern_keys], file)

    def key_for(self, module: str) -> str | None:
        """The key that decides for a module: its name, or else the end of its name, or else the first pattern."""
        if not self._entries:
            return None
        ending = module
        while ending:
            if ending in self._entries:
                return ending
            _, _, ending = ending.partition(".")
        if key := self._by_unnested_name.get(unnested(module)):
            return key
        matches = [self._pattern_keys[position] for position in self._patterns.matching(module)]
        if self._any_part.search(module):
            matches += [key for key, part in self._parts.items() if part in module]
        return min(matches, key=self._positions.__getitem__, default=None)

    def scheme(self, module: str) -> Scheme | None:
        """A module's scheme, or None if it is left in floats."""
        key = self.key_for(module)
        return self._base if key is None else self._scheme_under(key)

    def packs_head(self) -> bool:
        """Whether an entry says that the head is packed. Without one, it is dense."""
        heads = [key for key in self._entries if roles.is_head(self._parts.get(key, key))]
        return any(self._scheme_under(key) for key in heads)

    def _scheme_under(self, key: str) -> Scheme | None:
        scheme = self._base.overridden(normalise(self._entries[key], self._file), "extra_config")
        if scheme.bits is not None and scheme.bits >= FLOAT_BITS:
            return None
        return scheme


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
