"""A checkpoint reduced to what engines judge it by. Ten thousand experts become a few sets of like modules."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.blueprint import Blueprint
from gptqkit.formats.config import CONFIG
from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.dtypes import all_zero
from gptqkit.formats.layouts.dense_modules import dense_modules
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.quantization_schemes import Scheme
from gptqkit.validators.rules.fused_layers import fused_layers, orders_disagree

Result = TypeVar("Result")


class LikeModules(NamedTuple):
    """Modules alike in role, spec and declared settings. The scheme is None where the config calls them dense."""

    first: Linear
    size: int
    stored_scheme: Scheme | None  # by the stored name, as GPTQModel reads the config


class ModelSummary:
    """What profiles ask about a model, each worked out once for all targets."""

    def __init__(self, model: Model, blueprint: Blueprint | None, headers_only: bool = False) -> None:
        self.model = model
        self.blueprint = blueprint
        self._headers_only = headers_only
        self._remembered: dict[Hashable, Any] = {}

    def remembered(self, key: Hashable, work_out: Callable[[], Result]) -> Result:
        """Something costly that an engine's profile needs at every TP size, worked out once for this key."""
        if key not in self._remembered:
            self._remembered[key] = work_out()
        result: Result = self._remembered[key]
        return result

    # The config

    @cached_property
    def written_settings(self) -> Json:
        """The quantization settings in config.json, exactly as spelled there."""
        return self.model.quantization.copies.get(CONFIG, {})

    @property
    def needs_rope_parameters(self) -> bool:
        return self.model.config.needs_rope_parameters

    def _fused_scheme(self, module: str) -> Scheme | None:
        """A module's settings by the first `dynamic` rule that matches its fused name. None if that excludes it."""
        quantization = self.model.quantization
        rule = quantization.dynamic_rule(self.served_name(module), exclusions_first=False)
        return rule.scheme if rule else quantization.base

    # The modules

    @cached_property
    def like_modules(self) -> list[LikeModules]:
        """The packed modules, in sets that any engine treats alike."""
        quantization = self.model.quantization
        has_dynamic_rules = bool(quantization.settings.get("dynamic"))
        sets = defaultdict(list)
        for name, linear in self.model.linears.items():
            stored = quantization.scheme(name)
            # vLLM tries the rules on fused names, so modules that differ there are not alike.
            fused = self._fused_scheme(name) if has_dynamic_rules else stored
            if quantization.listed(name) is False and not roles.is_head(name):
                stored = None
                fused = None
            key = (roles.wildcard(name), linear.spec, stored, fused, linear.places("g_idx") is None)
            sets[key].append(linear)
        return [LikeModules(alike[0], len(alike), stored) for (_, _, stored, _, _), alike in sets.items()]

    @cached_property
    def samples(self) -> list[Linear]:
        """One of each set of like modules."""
        return [modules.first for modules in self.like_modules]

    @cached_property
    def has_experts(self) -> bool:
        return any(map(roles.is_expert, self.model.linears))

    @cached_property
    def dense_modules(self) -> list[str]:
        return dense_modules(self.model)

    @cached_property
    def fused_layers(self) -> dict[str, list[str]]:
        return fused_layers(self.model)

    def served_name(self, module: str) -> str:
        """The layer that holds the module, in an engine that makes every kind of fusion."""
        served = roles.served_name(module)
        if roles.fusion_of(served) is roles.Fusion.COMMON or served in self.fused_layers:
            return served
        return module

    @cached_property
    def mixed_layers(self) -> dict[str, list[str]]:
        """The fused layers and expert blocks whose members differ in bits, group size or being packed at all."""
        layers = self.fused_layers
        return {served: members for served, members in layers.items() if len(set(map(self._packing, members))) > 1}

    def _packing(self, module: str) -> tuple[int, int] | None:
        linear = self.model.linears.get(module)
        if linear is None:
            return None
        return linear.spec.bits, linear.spec.group_size

    @cached_property
    def disagreeing_orders(self) -> list[Linear]:
        """The modules whose g_idx differs from that of another part of their fused layer."""
        return [linear for linear, _ in orders_disagree(self.model)]

    @cached_property
    def renamed(self) -> str | None:
        """A module that GPTQModel saved under a name of its own."""
        model_type = self.model.decoder_type
        for name in [*(linear.name for linear in self.samples), *self.dense_modules]:
            taken_apart = roles.fuses_gate_up(model_type) and roles.leaf(name) == "gate_proj"
            if taken_apart or roles.standard_name(model_type, name) != name:
                return name
        return None

    # Biases

    def nonzero_biases(self) -> list[str]:
        """The packed modules that have a bias with any effect."""
        return [name for name, is_zero in self._bias_is_zero.items() if not is_zero]

    def zero_biases(self, *, in_architecture: bool) -> Iterator[str]:
        """The packed modules that have a bias of zeros, where the architecture has a bias or where it has none."""
        # Without its values, only a bias that the architecture lacks can be taken for zeros.
        if in_architecture and self._headers_only:
            return
        for name, is_zero in self._bias_is_zero.items():
            projection = self.blueprint.projections.get(name) if self.blueprint else None
            if is_zero and projection and projection.bias == in_architecture:
                yield name

    @cached_property
    def _bias_is_zero(self) -> dict[str, bool]:
        """For each packed module with a bias: whether it is all zero. Taken to be so if values are not read."""
        found = {}
        for name in self.model.linears:
            if bias := self.model.tensors.get(f"{name}.bias"):
                found[name] = self._headers_only or all_zero(bias.read())
        return found
