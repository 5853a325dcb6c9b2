"""Refusals that no conversion cures, such as an unknown architecture or heads that the ranks cannot share."""

from dataclasses import replace

from gptqkit.converter.plan import Plan
from gptqkit.converter.plan_verdict import as_written
from gptqkit.converter.rewrites.draft import Draft
from gptqkit.converter.rewrites.rename import fuse_gate_up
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
from gptqkit.validators.engines.verdict import TP_SIZES, objections_to
from gptqkit.validators.engines.wording import with_source
from gptqkit.validators.reports.words import any_of

_CAUSE = "refused in any form"


def refusal_to_open(draft: Draft, targets: tuple[Target, ...]) -> Plan | None:
    """A refusal if an engine would not get as far as the layers, even in the plainest layout."""
    layout = GPTQ if draft.model.linears else DENSE
    summary = ModelSummary(as_written(draft.model, layout), None)
    faults = []
    for target in targets:
        if objection := profile_of(target.engine)(summary, target).cannot_open():
            faults.append(_fault(objection, summary, target))
    return Plan(draft, layout, tuple(faults), targets) if faults else None


def refusal_of_the_model(plan: Plan) -> Plan | None:
    """The refused plan with only the objections that would stand with every weight dense. None if there are none."""
    dense = _summary(as_dense(plan.draft), DENSE)
    planned = _summary(plan.draft, plan.layout)
    faults = []
    for target in plan.targets:
        against_dense = _objections(dense, target)
        against_plan = _objections(planned, target) if against_dense else {}
        lasting = [objection for reason, objection in against_dense.items() if reason in against_plan]
        faults += [_fault(objection, dense, target) for objection in lasting]
    return replace(plan, faults=tuple(faults)) if faults else None


def as_dense(draft: Draft) -> Draft:
    """The draft as `--to dense` would write it."""
    return stack_experts(fuse_gate_up(store_dense(draft, list(draft.model.linears), "on trial")))


def is_hopeless(plan: Plan) -> bool:
    """Whether the plan is one of this module's refusals."""
    return any(fault.cause.startswith(_CAUSE) for fault in plan.faults)


def _summary(draft: Draft, layout: Layout) -> ModelSummary:
    return ModelSummary(as_written(draft.model, layout), draft.blueprint)


def _objections(summary: ModelSummary, target: Target) -> dict[str, Objection]:
    """What stops the engine from serving the model, by reason."""
    found = [counted.objection for counted in objections_to(summary, target)]
    return {objection.reason: objection for objection in found if objection.stops_serving}


def _fault(objection: Objection, summary: ModelSummary, target: Target) -> Fault:
    verb = "refuses the model" if objection.status == "refused" else "answers wrongly with the model"
    message = f"{target} {verb} in any form: {with_source(objection)}."
    fix = f"No conversion changes this. {_way_out(objection, summary, target)}"
    data = {"status": objection.status, "source": objection.source}
    cause = f"{_CAUSE}: {objection.reason}"
    return Fault(objection.rule, message, CONFIG, fix=fix, fatal=True, cause=cause, data=data)


def _way_out(objection: Objection, summary: ModelSummary, target: Target) -> str:
    """What to change other than the checkpoint."""
    if objection.rule is not TP_MISALIGNED:
        return "Try another engine, version or GPU."
    sizes = [size for size in TP_SIZES if not _objections(summary, replace(target, tp=size))]
    if not sizes:
        return "Try another engine."
    return f"The model's shapes allow TP {any_of(sizes)}."
