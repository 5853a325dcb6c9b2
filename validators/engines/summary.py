"""A checkpoint reduced to what engines judge it by. Ten thousand experts become a few kinds of layer."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.blueprint import Blueprint
from gptqkit.formats.config import CONFIG
from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.dtypes import all_zero
from gptqkit.formats.layouts.gptq_config import dense_modules
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.quantization_config import Scheme
from gptqkit.validators.rules.quantization_config import orders_disagree


class LikeModules(NamedTuple):
    """Modules alike in role, spec and declared settings. A scheme is None where the config calls them dense."""

    first: Linear
    size: int
    stored_scheme: Scheme | None  # by the stored name, as GPTQModel reads the config
    fused_scheme: Scheme | None  # by the fused name, as vLLM does


class ModelSummary:
    def __init__(self, model: Model, blueprint: Blueprint | None, headers_only: bool = False) -> None:
        self.model, self.blueprint, self._headers_only = model, blueprint, headers_only

    @cached_property
    def kinds(self) -> list[LikeModules]:
        label, found = self.model.quantization, dict[object, LikeModules]()
        for name, linear in self.model.linears.items():
            stored = fused = label.scheme(name)
            if label.settings.get("dynamic"):
                rule = label.dynamic_rule(roles.served_name(name), exclusions_first=False)
                fused = rule[1] if rule else label.base
            if label.listed(name) is False and not roles.is_head(name):
                stored = fused = None
            key = roles.wildcard(name), linear.spec, stored, fused, linear.places("g_idx") is None
            kind = found.get(key)
            found[key] = LikeModules(linear, 1, stored, fused) if kind is None else kind._replace(size=kind.size + 1)
        return list(found.values())

    @cached_property
    def written_label(self) -> Json:
        """The settings in config.json, exactly as spelled there."""
        return self.model.quantization.copies.get(CONFIG, {})

    @property
    def heads(self) -> int | None:
        return self.model.config.text.heads

    @property
    def kv_heads(self) -> int | None:
        return self.model.config.text.kv_heads

    @property
    def architecture(self) -> str | None:
        return self.model.config.architecture

    @cached_property
    def has_experts(self) -> bool:
        return any(roles.expert_of(kind.first.name) for kind in self.kinds)

    @cached_property
    def dense_modules(self) -> list[str]:
        return dense_modules(self.model)

    @cached_property
    def mixed_sets(self) -> list[tuple[str, list[str]]]:
        """Fused layers and expert blocks whose parts differ in bits, group size or being packed at all."""
        linears, mixed = self.model.linears, []
        for served, members in roles.group_by_served_name([*linears, *self.dense_modules]).items():
            schemes = {(x.spec.bits, x.spec.group_size) if (x := linears.get(name)) else None for name in members}
            if len(schemes) > 1:
                mixed.append((served, members))
        return mixed

    @cached_property
    def disagreeing_orders(self) -> list[Linear]:
        return [linear for linear, _ in orders_disagree(self.model)]

    @cached_property
    def renamed(self) -> str | None:
        """A module that GPTQModel saved under a name of its own."""
        model = self.model
        for name in [*(kind.first.name for kind in self.kinds), *self.dense_modules]:
            split_phi3 = model.model_type == "phi3" and roles.leaf(name) == "gate_proj"
            if split_phi3 or roles.standard_name(model.model_type, name) != name:
                return name
        return None

    @cached_property
    def _biases(self) -> dict[str, bool]:
        """For each packed module with a bias: whether it is all zero. Taken to be so if values are not read."""
        biases = ((name, self.model.tensors.get(f"{name}.bias")) for name in self.model.linears)
        return {name: self._headers_only or all_zero(bias.read()) for name, bias in biases if bias}

    def biased_modules(self, *, zero: bool, declared: bool | None = None) -> Iterator[str]:
        for name, is_zero in self._biases.items():
            projection = self.blueprint.projections.get(name) if self.blueprint else None
            known = not (self._headers_only and projection and projection.bias)
            if known and is_zero == zero and (declared is None or (projection and projection.bias == declared)):
                yield name

    @property
    def needs_rope_parameters(self) -> bool:
        return self.model.config.needs_rope_parameters

    def rank_outputs(self, name: str, outputs: int, tp: int) -> float:
        """A module's outputs on one rank. With fewer kv heads than ranks, each rank has a copy of one."""
        if roles.split_of(name) != "column":
            return outputs
        return outputs / (min(tp, self.kv_heads or tp) if roles.leaf(name) in ("k_proj", "v_proj") else tp)

    def fused_rank_outputs(self, name: str, outputs: int, tp: int) -> float:
        fused = roles.FUSED_INTO.get(roles.leaf(name))
        if fused == "gate_up_proj":
            return 2 * self.rank_outputs(name, outputs, tp)
        parts = [self.model.linears.get(roles.sibling(name, f"{x}_proj")) for x in "qkv"] if fused else []
        total = sum(self.rank_outputs(part.name, part.spec.outputs, tp) for part in parts if part)
        return total or self.rank_outputs(name, outputs, tp)
