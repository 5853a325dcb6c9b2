"""Gather every rule and every check. This feeds the audit, `explain`, --select, --ignore and docs/rules.md."""

from importlib import import_module

from gptqkit.formats.rule import Rule, Topic
from gptqkit.validators.rules.subject import Check

# The modules that define rules or checks. One that has a tuple CHECKS has those run by every audit, in this order.
_MODULES = (
    "formats.containers.rules",
    "formats.faults",
    "formats.sources.hub_outage",
    "formats.receipt",
    "formats.config_files",
    "formats.layouts.rules",
    "validators.rules.groups",
    "validators.rules.payload",
    "validators.rules.zero_convention",
    "validators.rules.files",
    "validators.rules.quantization_config",
    "validators.rules.quantization_keys",
    "validators.rules.module_lists",
    "validators.rules.declared_settings",
    "validators.rules.fused_layers",
    "validators.rules.names",
    "validators.rules.architecture",
    "validators.rules.inventory",
    "validators.rules.structure.check",
    "validators.rules.structure.faults",
    "validators.rules.parts",
    "validators.rules.biases",
    "validators.rules.head",
    "validators.rules.tokenizer",
    "validators.rules.skipped",
    "validators.rules.corrected",
    "validators.rules.side_files",
    "formats.adapters.rules",
    "validators.rules.adapters",
    "validators.engines.adapters",
    "validators.proof.rules",
    "validators.proof.quantization",
    "validators.proof.side_files",
    "validators.engines.rules",
    "validators.engines.memory.rules",
    "validators.probe.rules",
    "validators.rules.model_card",
    "validators.rules.leaks",
    "validators.rules.processor",
    "validators.rules.publishing",
    "validators.baseline.rules",
)


def _gather_rules() -> dict[str, Rule]:
    """Every Rule among the modules' constants, by name, in the order of the topics."""
    found: dict[str, Rule] = {}
    for name in _MODULES:
        for value in vars(import_module(f"gptqkit.{name}")).values():
            if isinstance(value, Rule) and found.setdefault(value.name, value) is not value:
                raise ImportError(f"two rules are named {value.name}")
    return {rule.name: rule for topic in Topic for rule in found.values() if rule.topic is topic}


def _gather_checks() -> list[Check]:
    modules = [import_module(f"gptqkit.{name}") for name in _MODULES]
    return [check for module in modules for check in getattr(module, "CHECKS", ())]


RULES = _gather_rules()
CHECKS = _gather_checks()
