"""Whether an engine's transformers takes the JSON types of the config's values."""

import json
from collections.abc import Iterator

from packaging.specifiers import SpecifierSet

from gptqkit.formats.architectures.setting_types import MistypedSetting
from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.model import Model
from gptqkit.validators.engines.objections import Objection, refused, wrong
from gptqkit.validators.engines.rules import ENGINE_CANNOT_LOAD
from gptqkit.validators.engines.version_ranges import in_releases

_WITH_STRICT_CONFIGS = SpecifierSet(">=5.4")
_SHOWN_CHARACTERS = 40


def check_config_types(
    model: Model, transformers_versions: SpecifierSet | None, *, own_config: bool = False
) -> Iterator[Objection]:
    """Refuse values of a wrong type. With `own_config`, the engine has a config class of its own, which checks none."""
    strict_versions = None if own_config else transformers_versions
    for setting in model.config.mistyped_settings:
        yield from _check_setting(setting, strict_versions)


def cured_settings(model: Model, transformers_versions: SpecifierSet | None, *, own_config: bool = False) -> Json:
    """The settings that stop the engine and that a right type can hold, each in that type. Nested keys have dots."""
    strict_versions = None if own_config else transformers_versions
    cured = {}
    for setting in model.config.mistyped_settings:
        stops_serving = any(objection.stops_serving for objection in _check_setting(setting, strict_versions))
        if stops_serving and setting.meant is not None:
            cured[setting.key] = setting.meant
    return cured


def _check_setting(setting: MistypedSetting, transformers_versions: SpecifierSet | None) -> list[Objection]:
    stated = f"`{setting.key}` is {json.dumps(setting.stated)[:_SHOWN_CHARACTERS]}"
    strict = []
    if setting.is_declared:
        reason = f"{stated}, a JSON type that transformers 5.4 and later refuse there"
        refusal = refused(ENGINE_CANNOT_LOAD, reason, "configuration_utils.py")
        strict = list(in_releases(refusal, _WITH_STRICT_CONFIGS, transformers_versions))
    if any(objection.stops_serving for objection in strict) or not (setting.is_quoted and setting.is_computed_with):
        return strict
    if setting.meant is True:
        return strict  # any word is true
    if setting.meant is False:
        return [wrong(ENGINE_CANNOT_LOAD, f"{stated}, a string that the engine takes for true", "model code")]
    return [refused(ENGINE_CANNOT_LOAD, f"{stated}, a string where the engine needs a number", "model code")]
