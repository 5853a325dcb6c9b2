"""Read a quantization config that knows the modules by their standard names, where they were saved under others."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.standard_names import placed_names, wrong_prefixes
from gptqkit.formats.faults import CheckpointError
from gptqkit.formats.model import Model
from gptqkit.formats.quantization_config import QuantizationConfig
from gptqkit.formats.quantization_schemes import DynamicRule, Scheme


@dataclass
class _Renamed(QuantizationConfig):
    """Answers for a stored name what the config says of the standard one."""

    standard: Mapping[str, str] = field(default_factory=dict)

    def scheme(self, module: str) -> Scheme | None:
        return super().scheme(self.standard.get(module, module))

    def dynamic_rule(self, module: str, exclusions_first: bool) -> DynamicRule | None:
        return super().dynamic_rule(self.standard.get(module, module), exclusions_first)

    def listed(self, module: str) -> bool | None:
        return super().listed(self.standard.get(module, module))


def with_rules_as_meant(model: Model) -> Model:
    """Under a wrong prefix, match the config's lists and rules against whichever names they were written for."""
    if not model.linears:
        return model
    standard = {}
    for old, new in placed_names(model, wrong_prefixes(model)).items():
        module = old.removesuffix(".weight")
        standard[module] = new.removesuffix(".weight")
        standard[roles.served_name(module)] = roles.served_name(standard[module])
    if not standard:
        return model
    stated = {setting.name: getattr(model.quantization, setting.name) for setting in fields(QuantizationConfig)}
    renamed = _Renamed(**stated, standard=standard)
    try:
        fits_better = _disagreements(model, renamed) < _disagreements(model, model.quantization)
    except CheckpointError:
        return model  # a pattern is invalid, which the audit reports
    return replace(model, quantization=renamed) if fits_better else model


def _disagreements(model: Model, quantization: QuantizationConfig) -> int:
    """How many matrices the config describes wrongly."""
    count = 0
    for name, linear in model.linears.items():
        scheme = _stated_scheme(quantization, name)
        if scheme is None or scheme.bits != linear.spec.bits or scheme.group_size != linear.spec.group_size:
            count += 1
    for name, tensor in model.tensors.items():
        if len(tensor.shape) == 2 and _stated_scheme(quantization, name.removesuffix(".weight")):
            count += 1
    return count


def _stated_scheme(quantization: QuantizationConfig, module: str) -> Scheme | None:
    if quantization.listed(module) is False:
        return None
    return quantization.scheme(module)
