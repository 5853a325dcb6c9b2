"""What a checkpoint's config claims about its quantization. The tensors may say otherwise."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from gptqkit.formats.containers.json_file import Json, as_object
from gptqkit.formats.quantization_auto_round import METHODS as AUTO_ROUND_METHODS
from gptqkit.formats.quantization_auto_round import ExtraConfig
from gptqkit.formats.quantization_keys import stated_format
from gptqkit.formats.quantization_schemes import ConfigGroups, DynamicRule, DynamicRules, ModuleLists, Scheme
from gptqkit.formats.quantization_unknown import UnknownKey


class Producer(NamedTuple):
    """The tool that quantized a checkpoint."""

    name: str | None = None
    version: str = ""

    def __str__(self) -> str:
        if not self.name:
            return "unknown"
        return f"{self.name} {self.version}".strip()


@dataclass
class QuantizationConfig:
    """A checkpoint's quantization settings, gathered from every file that states them."""

    settings: Json = field(default_factory=dict)  # every copy, normalised and merged
    copies: dict[str, Json] = field(default_factory=dict)  # each as written, by file; the first outranks the rest
    producer: Producer = field(default_factory=Producer)
    # These two come from every copy, those that another in config.json outranks included.
    unknown_keys: tuple[UnknownKey, ...] = ()
    pack_methods: frozenset[str] = frozenset()  # the values of Quark's `pack_method`
    blocks: tuple[str, ...] = ()  # how the names of AutoRound's packed modules begin, where that is known

    # The whole model

    @property
    def file(self) -> str | None:
        """The file that holds the copy which counts most."""
        return next(iter(self.copies), None)

    @property
    def method(self) -> str | None:
        return self.settings.get("quant_method")

    @property
    def format(self) -> str | None:
        return stated_format(self.settings)

    @cached_property
    def static_groups(self) -> bool:
        """Whether the groups were fixed before act-order sorted the inputs."""
        return bool(self.settings.get("static_groups") or self._meta.get("static_groups"))

    @property
    def written_by_us(self) -> bool:
        return str(self._meta.get("packer")).startswith("gptqkit")

    @property
    def head_is_in_extra_config(self) -> bool:
        """Whether the head is declared packed in AutoRound's way, which has no `lm_head` switch."""
        return self.method in AUTO_ROUND_METHODS and self._extra_config.packs_head()

    @property
    def model_file_base_name(self) -> str | None:
        """What AutoGPTQ called the weights file, less its suffix."""
        name = self.settings.get("model_file_base_name")
        return name if isinstance(name, str) else None

    @cached_property
    def base(self) -> Scheme:
        """The scheme of a module that nothing singles out."""
        return Scheme().overridden(self.settings)

    # One module

    def scheme(self, module: str) -> Scheme | None:
        """The settings for a module, or None where the config says that it stays dense."""
        if self._is_uniform:
            return self.base
        if self.method == "compressed-tensors":
            return self._config_groups.scheme(module)
        rule = self.dynamic_rule(module, exclusions_first=True)
        if rule is not None:
            return rule.scheme
        return self._extra_config.scheme(module)

    def dynamic_rule(self, module: str, exclusions_first: bool) -> DynamicRule | None:
        """The `dynamic` rule that decides. GPTQModel tries exclusions first; vLLM keeps the file's order."""
        return self._dynamic_rules.deciding(module, exclusions_first)

    def listed(self, module: str) -> bool | None:
        """Whether the config's module lists say that this one is packed. None where they do not say."""
        if self.blocks and not module.startswith(self.blocks) and self._extra_config.key_for(module) is None:
            return False
        return self._module_lists.says_packed(module)

    @property
    def _meta(self) -> Json:
        return as_object(self.settings.get("meta"))

    @cached_property
    def _is_uniform(self) -> bool:
        """Whether no module has settings of its own."""
        has_rules = self.settings.get("dynamic") or self.settings.get("extra_config")
        return not has_rules and self.method != "compressed-tensors"

    @cached_property
    def _dynamic_rules(self) -> DynamicRules:
        return DynamicRules(self.settings, self.base, self.file)

    @cached_property
    def _extra_config(self) -> ExtraConfig:
        return ExtraConfig(self.settings, self.base, self.file)

    @cached_property
    def _config_groups(self) -> ConfigGroups:
        return ConfigGroups(self.settings, self.file)

    @cached_property
    def _module_lists(self) -> ModuleLists:
        return ModuleLists(self.settings)
