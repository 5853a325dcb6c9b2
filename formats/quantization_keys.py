"""Producers spell the quantization settings in many ways. This gives each key one spelling and one type."""

from typing import Any

from gptqkit.formats.containers.json_file import Json, as_bool, as_int
from gptqkit.formats.faults import CONFIG_INVALID, CheckpointError, unreadable

_SYNONYMS = {
    "w_bit": "bits",
    "wbits": "bits",
    "num_bits": "bits",
    "q_group_size": "group_size",
    "groupsize": "group_size",
    "method": "quant_method",
    "act_order": "desc_act",
    "symmetric": "sym",
}
_WHOLE_NUMBERS = ("bits", "group_size")
_SWITCHES = ("sym", "desc_act", "static_groups", "lm_head", "zero_point", "is_marlin_format")
_NAMES = ("quant_method", "checkpoint_format", "format", "version", "packing_format", "pack_dtype")
_SHOWN_CHARACTERS = 60


def normalise(stated: Json, file: str | None) -> Json:
    """Return the settings with one spelling for each key and one type for each value. Nulls are dropped."""
    settings = {key: _typed(key, value, file) for key, value in respelt(stated).items()}
    # AWQ says whether there are zero points, where GPTQ says whether the codes are symmetric.
    if "zero_point" in settings:
        settings.setdefault("sym", not settings["zero_point"])
    return settings


def stated_format(settings: Json) -> str | None:
    """The format that normalised settings name, under any of the keys that producers use for it."""
    if settings.get("is_marlin_format"):
        return "marlin"
    named = settings.get("checkpoint_format") or settings.get("format")
    # `version` is AWQ's word for its format. In compressed-tensors it is the library's release.
    if named is None and settings.get("quant_method") != "compressed-tensors":
        named = settings.get("version")
    return named


def usual_key(key: str) -> str:
    """The spelling that a key has in normalised settings."""
    lowered = key.strip().lower()
    return _SYNONYMS.get(lowered, lowered)


def respelt(stated: Json) -> Json:
    """The settings under their usual keys. A usual key wins over its synonym."""
    lowered = {key.strip().lower(): value for key, value in stated.items() if value is not None}
    by_synonym = {_SYNONYMS[key]: value for key, value in lowered.items() if key in _SYNONYMS}
    by_usual_key = {key: value for key, value in lowered.items() if key not in _SYNONYMS}
    return by_synonym | by_usual_key


def _typed(key: str, value: Any, file: str | None) -> Any:
    """The value in the type that its key calls for."""
    if key in _WHOLE_NUMBERS:
        number = as_int(value)
        if number is None:
            raise _mistyped(key, value, "a whole number", file)
        return number
    if key in _SWITCHES:
        switch = as_bool(value)
        if switch is None:
            raise _mistyped(key, value, "true or false", file)
        return switch
    if key in _NAMES:
        return str(value).strip().lower()
    return value


def _mistyped(key: str, value: Any, wanted: str, file: str | None) -> CheckpointError:
    shown = str(value)[:_SHOWN_CHARACTERS]
    message = f"`{key}` is {shown!r}, not {wanted}."
    return unreadable(CONFIG_INVALID, message, file, cause=f"mistyped {key}", data={"key": key, "value": shown})
