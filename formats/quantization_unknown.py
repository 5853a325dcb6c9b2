"""Find the quantization keys that may change a model's function in a way that its tensors do not show."""

import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from gptqkit.formats.containers.json_file import Json, as_object
from gptqkit.formats.quantization_keys import respelt, usual_key
from gptqkit.formats.quantization_known import FEATURES, is_known

DYNAMIC = "dynamic"
CONFIG_GROUPS = "config_groups"
EVERY_GROUP = "*"  # in a path, for a key that all of the config groups have
_EXTRA_CONFIG = "extra_config"
_EXPORT = "export"  # Quark's
_META = "meta"
_SHOWN_CHARACTERS = 80


@dataclass(frozen=True)
class UnknownKey:
    """A key that is neither read nor known to be harmless. `path` leads to it from the top of the settings."""

    path: tuple[str, ...]
    value: Any
    file: str

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def value_text(self) -> str:
        """The value as JSON, spelled alike for equal values."""
        return json.dumps(self.value, sort_keys=True)

    def __str__(self) -> str:
        return f"`{self.name}` ({self.value_text[:_SHOWN_CHARACTERS]})"


def find_unknown_keys(copies: Iterable[tuple[str, Json]]) -> tuple[UnknownKey, ...]:
    """The unknown keys of these copies of the settings, each given with its file. A repeated one counts once."""
    found: dict[tuple[tuple[str, ...], str], UnknownKey] = {}
    for file, stated in copies:
        for key in _in_copy(stated, file):
            found.setdefault((key.path, key.value_text), key)
    return tuple(found.values())


def pack_methods(copies: Iterable[Json]) -> frozenset[str]:
    """Every value that these copies give to Quark's `pack_method`."""
    values = set()
    for stated in copies:
        settings = respelt(stated)
        for holder in (settings, as_object(settings.get(_EXPORT))):
            if holder.get("pack_method") is not None:
                values.add(str(holder["pack_method"]))
    return frozenset(values)


def _in_copy(stated: Json, file: str) -> Iterator[UnknownKey]:
    """The unknown keys of one copy, at every depth."""
    settings = respelt(stated)
    sections = (DYNAMIC, CONFIG_GROUPS, _EXTRA_CONFIG, _EXPORT, _META)
    read_elsewhere = [key for key in sections if isinstance(settings.get(key), dict)]
    if str(settings.get("quant_method")).lower() == "awq":
        read_elsewhere.append("pack_method")
    at_top = [key for key in _in_object(stated, (), file) if usual_key(key.name) not in read_elsewhere]
    yield from at_top

    in_force = {key.name for key in at_top}
    for section in (DYNAMIC, _EXTRA_CONFIG):
        for modules, overrides in as_object(settings.get(section)).items():
            yield from _in_object(as_object(overrides), (section, modules), file, in_force)
    yield from _in_config_groups(as_object(settings.get(CONFIG_GROUPS)), file)
    for key in _in_object(as_object(settings.get(_EXPORT)), (_EXPORT,), file):
        if key.path[-1] not in read_elsewhere:
            yield key
    # `meta` is free text by GPTQModel's own account, and its loader takes only calibration settings from there.
    # A feature that is on record there was still used, though.
    for key in _in_object(as_object(settings.get(_META)), (_META,), file):
        if key.path[-1] in FEATURES:
            yield key


def _in_object(stated: Json, path: tuple[str, ...], file: str, in_force: Collection[str] = ()) -> Iterator[UnknownKey]:
    """The unknown keys of one object. To switch off a key that is `in_force` for the whole model counts too."""
    settings = respelt(stated)
    for key, value in stated.items():
        is_unknown = value is not None and not is_known(usual_key(key), settings)
        if is_unknown or key in in_force:
            yield UnknownKey((*path, key), value, file)


def _in_config_groups(groups: Json, file: str) -> Iterator[UnknownKey]:
    """The unknown keys of compressed-tensors' groups. A group's name is of no account if all groups have the key."""
    found: list[UnknownKey] = []
    for name, stated in groups.items():
        group = as_object(stated)
        found += _in_object(group, (CONFIG_GROUPS, name), file)
        found += _in_object(as_object(group.get("weights")), (CONFIG_GROUPS, name, "weights"), file)

    alike: dict[tuple[tuple[str, ...], str], list[UnknownKey]] = {}
    for key in found:
        _, _, *within_group = key.path
        alike.setdefault(((CONFIG_GROUPS, EVERY_GROUP, *within_group), key.value_text), []).append(key)
    for (shared_path, _), keys in alike.items():
        if len(keys) == len(groups):
            yield replace(keys[0], path=shared_path)
        else:
            yield from keys
