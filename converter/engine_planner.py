"""Plan `convert --for`: the layout and the rewrites that give the smallest output which an engine serves."""

from dataclasses import replace
from functools import partial

from gptqkit.converter.fitting import Demands, fit
from gptqkit.converter.options import ACT_ORDER_COSTS, ACT_ORDER_MODES
from gptqkit.converter.plan import Choice, Plan
from gptqkit.converter.plan_verdict import NO_REWRITE, as_written, with_verdict
from gptqkit.converter.rewrites.draft import Draft
from gptqkit.converter.rewrites.fold import fold, foldable
from gptqkit.converter.rewrites.legacy_rope import add_legacy_rope
from gptqkit.converter.rewrites.rename import fuse_gate_up, restore_names
from gptqkit.converter.rewrites.requantize import requantize
from gptqkit.converter.rewrites.stack_experts import stack_experts
from gptqkit.converter.rewrites.store_dense import store_dense, store_unfit_embeddings, with_fused_parts
from gptqkit.converter.stranded import applies_activation_scales
from gptqkit.formats.config import CONFIG
from gptqkit.formats.dtypes import DType
from gptqkit.formats.faults import Fault
from gptqkit.formats.kernels.reasons import Reason
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.base import Layout
from gptqkit.formats.layouts.dense import DENSE
from gptqkit.formats.layouts.gptq import GPTQ
from gptqkit.formats.loader_tensors import applied_activation_scales
from gptqkit.validators.engines.profile import Profile
from gptqkit.validators.engines.rules import ACT_ORDER_UNSUPPORTED, SCHEME_UNSUPPORTED
from gptqkit.validators.engines.summary import ModelSummary
from gptqkit.validators.engines.target import Target
from gptqkit.validators.engines.verdict import PROFILES, objections_to, with_plugin


def plan_engine(draft: Draft, target: Target, mode: str | None, dtype: DType | None) -> Plan:
    """Find the smallest output that the engine serves. `mode` is the user's choice for act-order that it refuses."""
    draft = restore_names(draft)
    if refusal := _refusal_in_any_form(draft, target):
        return refusal
    if mode == "plugin":
        return _plan_mode(draft, target, mode, dtype)

    plan = _best_layout(draft, target)
    if not plan.refused or not _minds_act_order(draft, target):
        return plan
    folded = _best_layout(fold(draft, foldable(draft)), target)
    if not folded.refused:
        return folded
    if mode:
        return _plan_mode(draft, target, mode, dtype)

    # Every way that is left has a cost, so the user must choose.
    by_mode = {offered: _plan_mode(draft, target, offered, dtype) for offered in _modes_for(target)}
    choices = tuple(
        Choice(offered, attempt.draft.size, ACT_ORDER_COSTS[offered])
        for offered, attempt in by_mode.items()
        if not attempt.refused
    )
    if not choices:
        return by_mode["dense"]  # its faults name what is wrong besides act-order
    return replace(plan, faults=(_choice_needed(target, choices, draft.size),), choices=choices)


def _refusal_in_any_form(draft: Draft, target: Target) -> Plan | None:
    """A refusal if the engine would not get as far as the layers, even in the plainest layout."""
    layout = GPTQ if draft.model.linears else DENSE
    summary = ModelSummary(as_written(draft.model, layout), None)
    objection = PROFILES[target.engine](summary, target).cannot_open()
    if objection is None:
        return None
    message = f"{target} refuses it in any form: {objection.reason} ({objection.source})."
    fault = Fault(objection.rule, message, CONFIG, fix=NO_REWRITE, fatal=True, cause="refused in any form")
    return Plan(draft, layout, (fault,), target)


def _minds_act_order(draft: Draft, target: Target) -> bool:
    """Whether the model has act-order, and the engine objects to that."""
    if not any(linear.spec.act_order for linear in draft.model.linears.values()):
        return False
    summary = ModelSummary(as_written(draft.model, GPTQ), draft.blueprint)
    return any(objection.rule is ACT_ORDER_UNSUPPORTED for objection, _ in objections_to(summary, target))


def _modes_for(target: Target) -> list[str]:
    if with_plugin(target):
        return list(ACT_ORDER_MODES)
    return [mode for mode in ACT_ORDER_MODES if mode != "plugin"]


def _choice_needed(target: Target, choices: tuple[Choice, ...], size_now: int) -> Fault:
    ways = [f"--act-order {choice.act_order} ({choice.bytes / 1e6:,.1f} MB, {choice.cost})" for choice in choices]
    message = f"The rows are in act-order, which {target} cannot serve as it is, and no exact rewrite removes it all."
    fix = f"Choose one, against {size_now / 1e6:,.1f} MB now: {'; '.join(ways)}."
    return Fault(ACT_ORDER_UNSUPPORTED, message, CONFIG, fix=fix, fatal=True, cause="choice needed")


def _plan_mode(draft: Draft, target: Target, mode: str, dtype: DType | None) -> Plan:
    """Fold the act-order that folds, and treat the rest as `mode` says."""
    mlps = foldable(draft)
    downs = {mlp.down for mlp in mlps}
    unfolded = [name for name, linear in draft.model.linears.items() if linear.spec.act_order and name not in downs]
    if mode == "dense":
        dense = with_fused_parts(draft.model, unfolded)
        still_packed = downs.difference(dense)
        draft = fold(draft, [mlp for mlp in mlps if mlp.down in still_packed])
        return _best_layout(store_dense(draft, dense, "act-order modules that do not fold", dtype), target)
    draft = fold(draft, mlps)
    if mode == "requantize":
        return _best_layout(requantize(draft, unfolded), target)
    plugin_target = with_plugin(target)
    assert plugin_target is not None, "the mode is offered only to engines that take the plugin"
    return _best_layout(draft, plugin_target)


def _best_layout(draft: Draft, target: Target) -> Plan:
    """The smallest plan that the engine serves, or else the refusal that came closest."""
    plans = {layout: _plan_in(layout, draft, target) for layout in _layouts_to_try(draft, target)}
    fitting = [layout for layout, plan in plans.items() if not plan.refused]
    # The sort is stable, so plans that cost the same stay in the order of their layouts.
    for layout in sorted(fitting, key=lambda layout: _cost(plans[layout])):
        plans[layout] = with_verdict(plans[layout], target)
        if not plans[layout].refused:
            return plans[layout]
    # The layout that came closest names the real limit, and not one that another layout avoids.
    judged = [plan for plan in plans.values() if plan.verdict]
    return min(judged or plans.values(), key=lambda plan: len(plan.faults))


def _layouts_to_try(draft: Draft, target: Target) -> list[Layout]:
    """The layouts that the engine loads, the source's own first."""
    model = draft.model
    if not model.linears:
        return [DENSE]
    if applied_activation_scales(model) and applies_activation_scales(target):
        return [model.layout]  # no other layout's loader would apply them
    profile = PROFILES[target.engine](ModelSummary(model, draft.blueprint), target)
    return sorted(profile.output_layouts, key=lambda layout: layout is not model.layout)


def _cost(plan: Plan) -> tuple[int, int]:
    """Size decides, and then the number of rewrites."""
    return plan.draft.size, len(plan.draft.rewrites)


def _plan_in(layout: Layout, draft: Draft, target: Target) -> Plan:
    """Fit each module to what the engine takes in this layout. The whole is not judged yet."""
    draft = store_unfit_embeddings(draft, layout)
    profile = PROFILES[target.engine](ModelSummary(draft.model, draft.blueprint), target, layout)
    demands = Demands(
        refusals=partial(_refusals, profile, layout),
        must_be_dense=profile.must_be_dense,
        rule=SCHEME_UNSUPPORTED,
        preamble=f"{target} cannot serve it",
        tp=target.tp,
        uniform=profile.uniform or layout.uniform,
        fused_alike=profile.fuses,
        dense_by_kind=profile.dense_by_kind,
    )
    fitted = fit(draft, demands)
    draft = stack_experts(fuse_gate_up(fitted.draft))
    if draft.model.config.needs_rope_parameters and not profile.knows_rope_parameters:
        draft = add_legacy_rope(draft)
    if not draft.model.linears:
        layout = DENSE
    faults = tuple(replace(misfit.fault, fix=NO_REWRITE) for misfit in fitted.misfits)
    return Plan(draft, layout, faults, target)


def _refusals(profile: Profile, layout: Layout, module: str, spec: Spec) -> list[Reason]:
    """Why the engine would not serve the module, or the layout not hold it, or a plan had better not write it."""
    objections = [objection for objection in profile.check_layer(module, spec) if objection.stops_serving]
    if objections:
        return [Reason(objection.limit, objection.reason) for objection in objections]
    return layout.module_refusals(module, spec) or profile.avoids(module, spec)
