"""The JSON types that transformers takes for each setting. scripts/generate_loader_table.py writes the table."""

import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from gptqkit.formats.architectures import settings
from gptqkit.formats.architectures.loader_table import part_type
from gptqkit.formats.architectures.rope import ROPE_KEYS
from gptqkit.formats.containers.json_file import Json

TYPES_TABLE = Path(__file__).with_suffix(".json")
# The table has a word for each setting, with a letter for each type that it may have.
TYPE_LETTERS = {int: "i", float: "f", bool: "b", str: "s", list: "l", dict: "d", type(None): "n"}
# The settings that any family computes with as this one does, if it has them.
_TYPICAL_FAMILY = "llama"
_READ_BY_SHARED_CODE = ("tie_word_embeddings", "max_position_embeddings")
_EXACT_INTEGERS = 2**53  # a float holds every integer below this


class MistypedSetting(NamedTuple):
    """A setting whose JSON type is not one that its config class declares."""

    key: str  # with dots, if it is nested
    stated: Any
    meant: Any  # the same value in a declared type, or None if there is no such value
    is_declared: bool  # by this family's own class, and not merely by a typical one
    is_computed_with: bool

    @property
    def is_quoted(self) -> bool:
        """Whether it is a number or a switch that was saved as a string."""
        return isinstance(self.stated, str) and self.meant is not None

    @property
    def is_null_switch(self) -> bool:
        """Whether it is a null where only on or off has a meaning. It is then off."""
        return self.stated is None and self.meant is False


@cache
def _table() -> dict[str, dict[str, str]]:
    table: dict[str, dict[str, str]] = json.loads(TYPES_TABLE.read_bytes())
    return table


def mistyped_settings(config: Json, model_type: str, prefix: str = "") -> Iterator[MistypedSetting]:
    """The settings of this config, and of those nested in it, that have a wrong type."""
    facts = settings.text_facts(config, model_type)
    declared = _table().get(model_type, {})
    for key, value in config.items():
        name = facts.aliases.get(key, key)
        if settings.is_part(key, value, facts):
            yield from mistyped_settings(value, part_type(model_type, key, value), f"{prefix}{key}.")
        elif name in declared and TYPE_LETTERS[type(value)] not in declared[name]:
            is_read = name in (*facts.reads, *facts.inputs, *_READ_BY_SHARED_CODE)
            meant = _in_type(value, declared[name])
            yield MistypedSetting(prefix + key, value, meant, is_declared=True, is_computed_with=is_read)
        elif key in ROPE_KEYS or (not declared and _is_typical_number(key)):
            yield from _quoted_numbers(prefix + key, value)


def _is_typical_number(key: str) -> bool:
    if settings.is_bookkeeping(key) or key in settings.TOKEN_IDS:
        return False
    return "s" not in _table()[_TYPICAL_FAMILY].get(key, "s")


def _quoted_numbers(key: str, value: Any) -> Iterator[MistypedSetting]:
    """The quoted numbers and switches in a setting that no config class checks."""
    if isinstance(value, dict):
        for inner, item in value.items():
            yield from _quoted_numbers(f"{key}.{inner}", item)
    elif isinstance(value, str) and not isinstance(meant := settings.unquoted(value), str):
        yield MistypedSetting(key, value, meant, is_declared=False, is_computed_with=True)


def _in_type(value: Any, letters: str) -> Any:
    """The value in one of these types. None if none of them can hold it exactly."""
    if value is None and TYPE_LETTERS[bool] in letters:
        return False  # as every loader that takes a null switch reads it
    plain = settings.unquoted(value)
    if not isinstance(plain, int | float):
        return None
    if TYPE_LETTERS[type(plain)] in letters:
        return plain
    for wanted in (int, float, bool):
        if TYPE_LETTERS[wanted] in letters and abs(plain) < _EXACT_INTEGERS and wanted(plain) == plain:
            return wanted(plain)
    return None
