"""Write a source's unknown quantization keys into an output's config, so that they say of it what they said before."""

import copy

from gptqkit.formats.containers.json_file import Json, as_object
from gptqkit.formats.model import Model
from gptqkit.formats.quantization_config import QuantizationConfig
from gptqkit.formats.quantization_unknown import CONFIG_GROUPS, DYNAMIC, EVERY_GROUP, UnknownKey


def can_carry(key: UnknownKey, quantization: QuantizationConfig) -> bool:
    """Whether the key has a place in a config whose rules and groups are written afresh."""
    if key.path[0] == DYNAMIC:
        return is_in_deciding_rules(key, quantization)
    if key.path[0] == CONFIG_GROUPS:
        return EVERY_GROUP in key.path
    return True


def is_in_deciding_rules(key: UnknownKey, quantization: QuantizationConfig) -> bool:
    """Whether the key stands in a `dynamic` rule of the copy that counts, so that its modules can be told."""
    match key.path:
        case (section, pattern, name) if section == DYNAMIC:
            rule = as_object(as_object(quantization.settings.get(DYNAMIC)).get(pattern))
            return name in rule and rule[name] == key.value
    return False


def keys_by_module(model: Model) -> dict[str, Json]:
    """The unknown keys that `dynamic` rules give to packed modules. A module with none is left out."""
    quantization = model.quantization
    by_pattern: dict[str, Json] = {}
    for key in quantization.unknown_keys:
        if is_in_deciding_rules(key, quantization):
            _, pattern, name = key.path
            by_pattern.setdefault(pattern, {})[name] = key.value
    if not by_pattern:
        return {}
    by_module = {}
    for module in model.linears:
        rule = quantization.dynamic_rule(module, exclusions_first=True)
        if rule is not None and rule.key in by_pattern:
            by_module[module] = by_pattern[rule.key]
    return by_module


def with_carried_keys(written: Json, model: Model) -> Json:
    """An output's `quantization_config` with the model's unknown keys. Those of `dynamic` are in its rules already."""
    carried = [key for key in model.quantization.unknown_keys if key.path[0] != DYNAMIC]
    if not carried:
        return written
    settings = copy.deepcopy(written)
    for key in carried:
        _put(settings, key.path, key.value)
    return settings


def _put(holder: Json, path: tuple[str, ...], value: object) -> None:
    """Set a value, and make the objects that lead to it."""
    step, *rest = path
    if not rest:
        holder[step] = value
    elif step == EVERY_GROUP and holder:
        for group in holder.values():
            _put(group, tuple(rest), value)
    else:
        _put(holder.setdefault(step, {}), tuple(rest), value)
