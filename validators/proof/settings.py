"""Compare the settings that two models would run with.

Configs that plainly agree are settled as they are written. Only the others are given to transformers.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from gptqkit.formats.architectures.loaded_settings import LoadedSettings, loaded_settings
from gptqkit.formats.architectures.loader_table import LoaderFacts, facts_of
from gptqkit.formats.architectures.settings import is_part, plain_form
from gptqkit.formats.config import CONFIG, ModelConfig
from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.faults import Fault
from gptqkit.validators.proof.rules import SETTING_DIFFERS, SETTING_ONE_SIDED

_SHOWN_CHARACTERS = 80
# These choose the code that runs, so their absence on one side is a difference too.
_CODE_KEYS = ("model_type", "auto_map")
_UNKNOWN_DEFAULT = "The setting's default is not known."
_PASSED_OVER = "transformers computes the same logits within the context, but another engine may act on it."


class ComparedSettings(NamedTuple):
    """How many settings were compared, and those that differ or may."""

    total: int
    faults: list[Fault]


def compare_settings(left: ModelConfig, right: ModelConfig, padded: Collection[str]) -> ComparedSettings:
    """Compare every setting but the widths of `padded` MLPs, which the tensors account for."""
    for key in padded:
        left, right = _at_one_width(left, right, key)
    first = left.as_written()
    second = right.as_written()
    total = len(_flat(first).keys() | _flat(second).keys())
    if first == second:
        return ComparedSettings(total, [])

    as_written = _written_differences(left, right)
    if left.model_type != right.model_type:
        return ComparedSettings(total, as_written)
    is_remote = left.has_remote_code or right.has_remote_code
    if not as_written and (is_remote or _same_rotations(left, right)):
        return ComparedSettings(total, [])
    if not is_remote and plain_form(first, left.model_type) == plain_form(second, right.model_type):
        return ComparedSettings(total, [])
    if left.exceeds_limits() or right.exceeds_limits():
        return ComparedSettings(total, as_written)

    first_loaded = loaded_settings(first)
    second_loaded = loaded_settings(second)
    if first_loaded is None or second_loaded is None:
        return ComparedSettings(total, as_written)
    as_loaded = _loaded_differences(first_loaded, second_loaded)
    if is_remote:
        # Either code may run it. So transformers can show a difference, but cannot excuse one.
        errors = {fault.cause: fault for fault in as_loaded if fault.is_error}
        return ComparedSettings(total, [errors.get(fault.cause, fault) for fault in as_written])
    return ComparedSettings(total, as_loaded)


def _same_rotations(left: ModelConfig, right: ModelConfig) -> bool:
    """Whether configs that differ only in old rope keys are sure to rotate alike."""
    if left.rope != right.rope or left.text.rope != right.text.rope:
        return False
    facts = facts_of(left.text.model_type)
    if facts.has_usual_rope or facts.local_theta:
        return True
    # `rope_scaling` takes the place of `rope_parameters`, and this family's own code decides what follows from that.
    return _scalings(left) == _scalings(right)


def _scalings(config: ModelConfig) -> Json:
    return {key: value for key, value in _flat(config.as_written()).items() if key.endswith("rope_scaling")}


def _at_one_width(left: ModelConfig, right: ModelConfig, key: str) -> tuple[ModelConfig, ModelConfig]:
    """Both configs with the greater of their widths. A repeat of the key that padding passed over still differs."""
    width = max(left.stated_size(key) or 0, right.stated_size(key) or 0)
    return left.with_size(key, width), right.with_size(key, width)


def _flat(written: Json, prefix: str = "") -> Json:
    """The settings under flat keys, such as `text_config.rope_theta`."""
    flat: Json = {}
    for key, value in written.items():
        if is_part(key, value, LoaderFacts()):
            flat |= _flat(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def _written_differences(left: ModelConfig, right: ModelConfig) -> list[Fault]:
    """The differences for a loader of which nothing is known. Old rope keys that repeat the new ones are none."""
    first = _with_old_rope_keys(left)
    second = _with_old_rope_keys(right)
    faults = []
    for key in sorted(first.keys() | second.keys()):
        if key in first and key in second:
            if first[key] != second[key]:
                faults.append(_difference(key, first, second))
        elif key in _CODE_KEYS or _departs_from_default(left, key, (first | second)[key]):
            faults.append(_difference(key, first, second))
        else:
            faults.append(_doubt(key, first, second, _UNKNOWN_DEFAULT))
    return faults


def _departs_from_default(config: ModelConfig, key: str, stated: object) -> bool:
    """Whether a value that one side alone states is known not to be the family's default."""
    default = config.default(key)
    if config.has_remote_code or default is None or stated is None:
        return False
    return key in facts_of(config.model_type).reads and stated != default


def _with_old_rope_keys(config: ModelConfig) -> Json:
    """The flat settings, with `rope_parameters` repeated under the old keys."""
    settings = _flat(config.with_legacy_rope().as_written())
    if config.has_remote_code:  # it may well read the old keys, so those that are stated stand
        stated = _flat(config.as_written())
        settings |= {key: value for key, value in stated.items() if value is not None}
    return settings


def _loaded_differences(left: LoadedSettings, right: LoadedSettings) -> list[Fault]:
    """The differences between what transformers would run with."""
    first = left.values
    second = right.values
    faults = []
    for key in sorted(first.keys() | second.keys()):
        if first.get(key) == second.get(key):
            continue
        is_one_sided = key not in first or key not in second
        is_decisive = any(key in side.values and key in side.decisive for side in (left, right))
        if key == "architectures" and not is_one_sided:
            faults.append(_difference(key, first, second))
        elif not is_decisive:
            faults.append(_doubt(key, first, second, _PASSED_OVER))
        elif is_one_sided and key in left.undeclared | right.undeclared:
            faults.append(_doubt(key, first, second, _UNKNOWN_DEFAULT))
        else:
            faults.append(_difference(key, first, second))
    return faults


def _difference(key: str, first: Json, second: Json) -> Fault:
    message = _contrast(key, first, second)
    return Fault(SETTING_DIFFERS, message, CONFIG, fatal=True, cause=key, data=_data(key, first, second))


def _doubt(key: str, first: Json, second: Json, reason: str) -> Fault:
    message = f"{_contrast(key, first, second)} {reason}"
    return Fault(SETTING_ONE_SIDED, message, CONFIG, cause=key, data=_data(key, first, second))


def _data(key: str, first: Json, second: Json) -> dict[str, Any]:
    return {"key": key, "first": first.get(key), "second": second.get(key)}


def _contrast(key: str, first: Json, second: Json) -> str:
    return f"`{key}` is {_shown(key, first)} in the first checkpoint and {_shown(key, second)} in the second."


def _shown(key: str, settings: Json) -> str:
    if key not in settings:
        return "not set"
    if settings[key] is None:
        return "null"
    return str(settings[key])[:_SHOWN_CHARACTERS]
