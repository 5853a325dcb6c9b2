"""What transformers makes of each family's config.json. scripts/generate_loader_table.py writes the table."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from gptqkit.formats.containers.json_file import Json

TABLE = Path(__file__).with_suffix(".json")


@dataclass(frozen=True)
class LoaderFacts:
    """One model_type's line of the table. All is empty for a model_type that has none."""

    # The config class's own settings. A default that it derives from other settings is null.
    defaults: Json = field(default_factory=dict)
    # Other spellings, each with the key that the class keeps the value under.
    aliases: Mapping[str, str] = field(default_factory=dict)
    # The model_type of each nested config that names none.
    parts: Mapping[str, str] = field(default_factory=dict)
    # Without a text_config, the decoder's settings are taken from the top level.
    takes_flat_text: bool = False
    # The settings that the model's code reads. Rotary ones are named as `rope_parameters.factor` is.
    reads: Sequence[str] = ()
    # Settings that the model's code does not read, but from which the config class derives others.
    inputs: Sequence[str] = ()
    # What the model's code takes for a setting that the config class does not supply.
    fallbacks: Json = field(default_factory=dict)
    # `rope_theta` and `partial_rotary_factor`, where they are absent.
    rope_defaults: Json = field(default_factory=dict)
    # The rotation of a config that has neither `rope_parameters` nor `rope_scaling`, if it is not the plain one.
    unstated_rope: Json = field(default_factory=dict)
    # The default of `rope_local_base_freq`, in a family whose sliding layers have that theta of their own.
    local_theta: float | None = None
    # The config class leaves the rotary settings to transformers' common code.
    has_usual_rope: bool = False


@cache
def _table() -> Json:
    table: Json = json.loads(TABLE.read_bytes())
    return table


def facts_of(model_type: str) -> LoaderFacts:
    """The facts about a model_type."""
    return LoaderFacts(**_table().get(model_type, {}))


def part_type(model_type: str, key: str, part: Json) -> str:
    """The model_type of a nested config: the one that it names, if that is known, or else its place's own."""
    named = str(part.get("model_type", ""))
    if named in _table() and named != model_type:
        return named
    return facts_of(model_type).parts.get(key, named)
