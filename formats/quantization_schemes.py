"""The ways in which a quantization config gives different modules different settings."""

import re
from typing import Any, NamedTuple

from gptqkit.formats.containers.json_file import Json, as_object
from gptqkit.formats.fragments import NameParts
from gptqkit.formats.patterns import Patterns
from gptqkit.formats.quantization_keys import normalise

_SCHEME_KEYS = ("bits", "group_size", "sym", "desc_act")
_SHOWN_CHARACTERS = 80

# A `dynamic` key is a pattern. "-:" before it excludes the modules that match, and "+:" changes nothing.
_EXCLUSION = "-:"
_SIGN = re.compile(r"^[-+]:")

# A compressed-tensors target is a module's name, a pattern after "re:", or a class of modules.
PATTERN_TARGET = "re:"
_EVERY_LINEAR = "Linear"
_ORDERS_WITH_G_IDX = ("group", "dynamic", True)


class Scheme(NamedTuple):
    """One module's declared settings. Each is None where the config is silent."""

    bits: int | None = None
    group_size: int | None = None
    sym: bool | None = None
    desc_act: bool | None = None
    origin: str = ""  # the part of the config that set them, for messages

    def overridden(self, settings: Json, origin: str = "") -> "Scheme":
        """This scheme, with the values that these normalised settings state."""
        stated = {key: settings[key] for key in _SCHEME_KEYS if key in settings}
        return self._replace(origin=origin, **stated)


class DynamicRule(NamedTuple):
    """One entry of GPTQ's `dynamic`."""

    key: str  # as the config has it
    scheme: Scheme | None  # None if the modules that match stay dense


class DynamicRules:
    """GPTQ's `dynamic`: patterns that change some modules' settings, or leave them dense."""

    def __init__(self, settings: Json, base: Scheme, file: str | None) -> None:
        entries = as_object(settings.get("dynamic"))
        self._rules = [_dynamic_rule(key, overrides, base, file) for key, overrides in entries.items()]
        self._patterns = Patterns([_SIGN.sub("", key) for key in entries], file)

    def deciding(self, module: str, exclusions_first: bool) -> DynamicRule | None:
        """The rule that decides for this module, if any matches."""
        matches = [self._rules[position] for position in self._patterns.matching(module)]
        if not matches:
            return None
        if exclusions_first:
            for rule in matches:
                if rule.scheme is None:
                    return rule
        return matches[0]


def _dynamic_rule(key: str, overrides: Any, base: Scheme, file: str | None) -> DynamicRule:
    settings = normalise(as_object(overrides), file)
    if key.startswith(_EXCLUSION) or overrides is False:
        return DynamicRule(key, None)
    return DynamicRule(key, base.overridden(settings, f"dynamic rule {key[:_SHOWN_CHARACTERS]!r}"))


class ConfigGroups:
    """compressed-tensors' `config_groups` and `ignore`: each gives a scheme, or none, to a list of targets."""

    def __init__(self, settings: Json, file: str | None) -> None:
        self._by_target: dict[str, Scheme | None] = dict(schemes_by_target(settings, file))
        for target in names_in(settings.get("ignore")):
            self._by_target[target] = None

        self._pattern_targets = [target for target in self._by_target if target.startswith(PATTERN_TARGET)]
        self._patterns = Patterns([target.removeprefix(PATTERN_TARGET) for target in self._pattern_targets], file)

    def scheme(self, module: str) -> Scheme | None:
        """A module's scheme, or None if it stays dense. A name outranks a pattern, and a pattern a class."""
        by_pattern = [self._by_target[self._pattern_targets[position]] for position in self._patterns.matching(module)]
        if None in by_pattern:  # an ignoring pattern outranks everything
            return None
        if module in self._by_target:
            return self._by_target[module]
        if by_pattern:
            return by_pattern[0]
        return self._by_target.get(_EVERY_LINEAR)


def schemes_by_target(settings: Json, file: str | None) -> dict[str, Scheme]:
    """Each target of compressed-tensors' `config_groups` with its scheme, in the config's order."""
    schemes = {}
    for name, stated in as_object(settings.get("config_groups")).items():
        group = as_object(stated)
        scheme = _group_scheme(name, group, file)
        for target in names_in(group.get("targets")):
            schemes[target] = scheme
    return schemes


def _group_scheme(name: str, group: Json, file: str | None) -> Scheme:
    """A config group's `weights`, in GPTQ's terms."""
    weights = normalise(as_object(group.get("weights")), file)
    if weights.get("strategy") == "channel":
        weights["group_size"] = -1
    weights["desc_act"] = weights.get("actorder") in _ORDERS_WITH_G_IDX
    return Scheme(sym=True).overridden(weights, f"config group {name[:_SHOWN_CHARACTERS]!r}")


class ModuleLists:
    """`modules_to_not_convert` and `modules_in_block_to_quantize`. An entry may be any part of a module's name."""

    def __init__(self, settings: Json) -> None:
        self._dense = NameParts(names_in(settings.get("modules_to_not_convert")))
        self._packed = NameParts(names_in(settings.get("modules_in_block_to_quantize")))

    def says_packed(self, module: str) -> bool | None:
        """Whether the lists say that this module is packed. None if they do not say."""
        if self._dense.entries and self._dense.matches(module):
            return False
        return self._packed.matches(module) if self._packed.entries else None


def names_in(value: Any) -> list[str]:
    """Every string in a value that may be one name, a list of names or a list of such lists."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, list):
        return [name for item in value for name in names_in(item)]
    return []
