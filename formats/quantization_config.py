"""What a checkpoint's config claims about its quantization. The tensors may say otherwise."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from gptqkit.formats.containers.json_file import Json, as_bool, as_int, as_object
from gptqkit.formats.faults import CONFIG_INVALID, unreadable
from gptqkit.formats.patterns import Patterns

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


def normalise(raw: Json, file: str | None) -> Json:
    """One spelling for each key, and one type for each value."""
    lowered = {key.strip().lower(): value for key, value in raw.items() if value is not None}
    settings = {_SYNONYMS[key]: value for key, value in lowered.items() if key in _SYNONYMS}
    settings |= {key: value for key, value in lowered.items() if key not in _SYNONYMS}
    for keys, parse, kind in ((_WHOLE_NUMBERS, as_int, "a whole number"), (_SWITCHES, as_bool, "true or false")):
        for key in settings.keys() & set(keys):
            parsed = parse(settings[key])
            if parsed is None:
                raise unreadable(CONFIG_INVALID, f"`{key}` is {str(settings[key])[:60]!r}, not {kind}.", file)
            settings[key] = parsed
    settings |= {key: str(settings[key]).strip().lower() for key in _NAMES if key in settings}
    if "zero_point" in settings:
        settings.setdefault("sym", not settings["zero_point"])
    return settings


class Scheme(NamedTuple):
    """One module's declared settings. None where the config is silent."""

    bits: int | None = None
    group_size: int | None = None
    sym: bool | None = None
    desc_act: bool | None = None
    origin: str = ""  # the rule that set them, for messages


class Producer(NamedTuple):
    name: str | None = None
    version: str = ""

    def __str__(self) -> str:
        return f"{self.name} {self.version}".strip() if self.name else "unknown"


@dataclass
class QuantizationConfig:
    """`settings` merges every copy. `copies` keeps each as written, by file, the one that counts first."""

    settings: Json = field(default_factory=dict)
    copies: dict[str, Json] = field(default_factory=dict)
    producer: Producer = field(default_factory=Producer)

    @property
    def file(self) -> str | None:
        return next(iter(self.copies), None)

    @property
    def method(self) -> str | None:
        return self.settings.get("quant_method")

    @property
    def format(self) -> str | None:
        return stated_format(self.settings)

    @property
    def static_groups(self) -> bool:
        return bool(self.settings.get("static_groups") or as_object(self.settings.get("meta")).get("static_groups"))

    @property
    def written_by_us(self) -> bool:
        return str(as_object(self.settings.get("meta")).get("packer")).startswith("gptqkit")

    @cached_property
    def base(self) -> Scheme:
        return _scheme(self.settings, Scheme(), "")

    def scheme(self, module: str) -> Scheme | None:
        """The settings for a module, or None where the config says that it stays dense."""
        if self.method == "compressed-tensors":
            return self._compressed_tensors_scheme(module)
        rule = self.dynamic_rule(module, exclusions_first=True)
        if rule is not None:
            return rule[1]
        extra = as_object(self.settings.get("extra_config")).get(module)
        if isinstance(extra, dict):
            scheme = _scheme(normalise(extra, self.file), self.base, "extra_config")
            return None if (scheme.bits or 0) >= 16 else scheme
        return self.base

    def listed(self, module: str) -> bool | None:
        """Whether the config's module lists say that this one is packed. None where it has no list."""
        if any(fragment in module for fragment in _flattened(self.settings.get("modules_to_not_convert"))):
            return False
        whole, fragments = self._module_list
        if not whole:
            return None
        return module in whole or any(fragment in module for fragment in fragments)

    @cached_property
    def _module_list(self) -> tuple[set[str], list[str]]:
        names = set(_flattened(self.settings.get("modules_in_block_to_quantize")))
        return names, [name for name in names if not re.search(r"layers\.\d+\..*_proj$", name) or len(names) < 500]

    def dynamic_rule(self, module: str, exclusions_first: bool) -> tuple[str, Scheme | None] | None:
        """The `dynamic` rule that decides. GPTQModel tries exclusions first; vLLM keeps the file's order."""
        rules, patterns = self._dynamic
        matches = [rules[position] for position in patterns.matching(module)]
        if exclusions_first:
            matches.sort(key=lambda rule: rule[1] is not None)
        return matches[0] if matches else None

    @cached_property
    def _dynamic(self) -> tuple[list[tuple[str, Scheme | None]], Patterns]:
        rules: list[tuple[str, Scheme | None]] = []
        for key, overrides in as_object(self.settings.get("dynamic")).items():
            scheme = _scheme(normalise(as_object(overrides), self.file), self.base, f"dynamic rule {key[:80]!r}")
            rules.append((key, None if key.startswith("-:") or overrides is False else scheme))
        return rules, Patterns([re.sub(r"^[-+]:", "", key) for key, _ in rules], self.file)

    def _compressed_tensors_scheme(self, module: str) -> Scheme | None:
        exact, by_pattern, patterns, default = self._targets
        matches = [by_pattern[position] for position in patterns.matching(module)]
        if None in matches:
            return None
        return exact.get(module, matches[0] if matches else default)

    @cached_property
    def _targets(self) -> tuple[dict[str, Scheme | None], list[Scheme | None], Patterns, Scheme | None]:
        targets: dict[str, Scheme | None] = {}
        for name, group in as_object(self.settings.get("config_groups")).items():
            weights = normalise(as_object(as_object(group).get("weights")), self.file)
            if weights.get("strategy") == "channel":
                weights["group_size"] = -1
            weights["desc_act"] = weights.get("actorder") in ("group", "dynamic", True)
            scheme = _scheme(weights, Scheme(sym=True), f"config group {name[:80]!r}")
            targets |= dict.fromkeys(_flattened(as_object(group).get("targets")), scheme)
        targets |= dict.fromkeys(_flattened(self.settings.get("ignore")))
        regular = {key[3:]: scheme for key, scheme in targets.items() if key.startswith("re:")}
        return targets, list(regular.values()), Patterns(list(regular), self.file), targets.get("Linear")


def stated_format(settings: Json) -> str | None:
    if settings.get("is_marlin_format"):
        return "marlin"
    named = settings.get("checkpoint_format") or settings.get("format")
    if named is None and settings.get("quant_method") != "compressed-tensors":
        named = settings.get("version")
    return named


def _scheme(settings: Json, base: Scheme, origin: str) -> Scheme:
    stated = {key: settings[key] for key in ("bits", "group_size", "sym", "desc_act") if key in settings}
    return base._replace(origin=origin, **stated)


def _flattened(value: Any) -> list[str]:
    if isinstance(value, list):
        return [name for item in value for name in _flattened(item)]
    return [value] if isinstance(value, str) else []
