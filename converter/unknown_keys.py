"""Decide which of the source's unknown quantization keys an output keeps. To lose one stops the conversion."""

from dataclasses import replace

from gptqkit.converter.plan import Plan
from gptqkit.converter.request import Request
from gptqkit.formats.layouts.carried_keys import can_carry
from gptqkit.formats.model import Model
from gptqkit.formats.quantization_unknown import UnknownKey
from gptqkit.validators.engines.target import names_of
from gptqkit.validators.proof.quantization import unsafe_under_keys
from gptqkit.validators.rules.quantization_keys import QUANTIZATION_KEY_LOST, key_fault, stated_method, unknown_keys_of


def settle_unknown_keys(plan: Plan, source: Model, request: Request) -> Plan:
    """The plan with only the keys that keep their meaning, and an error for each other one unless that is ignored."""
    if not source.quantization.unknown_keys:
        return plan
    kept = []
    faults = []
    for key in unknown_keys_of(source):
        reason = _why_lost(key, plan, source)
        if reason is None:
            kept.append(key)
        else:
            message = f"The quantization key {key} may change the model's function, and {reason}."
            faults.append(key_fault(QUANTIZATION_KEY_LOST, key, message, "not carried over"))
    model = plan.draft.model
    # Without its copies, no layout can pass a dropped key on by quoting the source's config.
    quantization = replace(model.quantization, unknown_keys=tuple(kept), copies={})
    draft = replace(plan.draft, model=replace(model, quantization=quantization))
    return replace(plan, draft=draft, faults=(*plan.faults, *request.policy.apply(faults)))


def unsafe_rewrites(plan: Plan) -> list[str]:
    """The names of the plan's rewrites that an unknown key might not survive."""
    return unsafe_under_keys(kind for kind, _ in plan.draft.counts)


def keeps_method(plan: Plan, source: Model) -> bool:
    """Whether the loader that gives the source's keys their meaning will read the output too."""
    written: str | None = plan.layout.method.value
    return written == stated_method(source)


def dropped_keys(plan: Plan, source: Model) -> list[UnknownKey]:
    """The source's unknown keys that the plan's output lacks."""
    kept = plan.draft.model.quantization.unknown_keys
    return [key for key in unknown_keys_of(source) if key not in kept]


def _why_lost(key: UnknownKey, plan: Plan, source: Model) -> str | None:
    """Why the key would not say of the output what it says of the source, or None if it would."""
    if plan.targets:
        return f"{names_of(plan.targets)} is not known to apply it to any output of gptqkit"
    if not keeps_method(plan, source):
        return f"the {plan.layout.name} layout does not have the source's `quant_method`, {stated_method(source)!r}"
    if rewrites := unsafe_rewrites(plan):
        return f"it may not hold after these rewrites: {', '.join(rewrites)}"
    if not can_carry(key, source.quantization):
        return "the output's config has no place for it"
    return None
