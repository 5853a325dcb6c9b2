"""Refusals that no conversion cures, such as an unknown architecture or heads that the ranks cannot share."""

from dataclasses import replace

from gptqkit.converter.plan import Plan
from gptqkit.converter.plan_verdict import as_written
from gptqkit.converter.rewrites.draft import Draft
from gptqkit.converter.rewrites.stack_experts import stack_experts
from gptqkit.converter.rewrites.store_dense import store_dense
from gptqkit.formats.config import CONFIG
from gptqkit.formats.faults import Fault
from gptqkit.formats.layouts.base import Layout
from gptqkit.formats.layouts.dense import DENSE
from gptqkit.formats.layouts.gptq import GPTQ
from gptqkit.validators.engines.objections import Objection
from gptqkit.validators.engines.registry import profile_of
from gptqkit.validators.engines.rules import TP_MISALIGNED
from gptqkit.validators.engines.summary import ModelSummary
from gptqkit.validators.engines.target import Target
from gptqkit.validators.engines.verdict import objections_to

_CAUSE = "refused in any form"


def refusal_to_open(draft: Draft, target: Target) -> Plan | None:
    """A refusal if the engine would not get as far as the layers, even in the plainest layout."""
    layout = GPTQ if draft.model.linears else DENSE
    summary = ModelSummary(as_written(draft.model, layout), None)
    objection = profile_of(target.engine)(summary, target).cannot_open()
    if objection is None:
        return None
    return Plan(draft, layout, (_fault(objection, target),), target)


def refusal_of_the_model(plan: Plan, target: Target) -> Plan | None:
    """The refused plan with only the objections that would stand with every weight dense. None if there are none."""
    draft = plan.draft
    dense = stack_experts(store_dense(draft, list(draft.model.linears), "on trial"))
    against_dense = _objections(dense, DENSE, target)
    if not against_dense:
        return None
    against_plan = _objections(draft, plan.layout, target)
    lasting = [objection for reason, objection in against_dense.items() if reason in against_plan]
    if not lasting:
        return None
    return replace(plan, faults=tuple(_fault(objection, target) for objection in lasting))


def is_hopeless(plan: Plan) -> bool:
    """Whether the plan is one of this module's refusals."""
    return any(fault.cause.startswith(_CAUSE) for fault in plan.faults)


def _objections(draft: Draft, layout: Layout, target: Target) -> dict[str, Objection]:
    """What stops the engine from serving the draft in this layout, by reason."""
    summary = ModelSummary(as_written(draft.model, layout), draft.blueprint)
    found = [counted.objection for counted in objections_to(summary, target)]
    return {objection.reason: objection for objection in found if objection.stops_serving}


def _fault(objection: Objection, target: Target) -> Fault:
    verb = "refuses it" if objection.status == "refused" else "answers wrongly with it"
    message = f"{target} {verb} in any form: {objection.reason} ({objection.source})."
    other = "TP size" if objection.rule is TP_MISALIGNED else "engine, version or GPU"
    fix = f"No conversion changes this. Try another {other}."
    data = {"status": objection.status, "source": objection.source}
    cause = f"{_CAUSE}: {objection.reason}"
    return Fault(objection.rule, message, CONFIG, fix=fix, fatal=True, cause=cause, data=data)
