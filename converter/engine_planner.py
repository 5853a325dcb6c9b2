"""Plan `convert --for`: settle act-order, and take the best candidate that the engines serve."""

from collections.abc import Sequence
from dataclasses import replace

from gptqkit.converter.candidates import candidates
from gptqkit.converter.hopeless import is_hopeless, refusal_of_the_model, refusal_to_open
from gptqkit.converter.options import ACT_ORDER_COSTS, ACT_ORDER_MODES
from gptqkit.converter.plan import Choice, Plan
from gptqkit.converter.plan_verdict import as_written, with_verdicts
from gptqkit.converter.rewrites.draft import Draft
from gptqkit.converter.rewrites.fold import fold, foldable
from gptqkit.converter.rewrites.rename import nest_tower, restore_names
from gptqkit.converter.rewrites.requantize import requantize
from gptqkit.converter.rewrites.store_dense import store_dense, with_fused_parts
from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.tower_nesting import nested_tower_names
from gptqkit.formats.config import CONFIG
from gptqkit.formats.dtypes import DType
from gptqkit.formats.faults import Fault
from gptqkit.formats.layouts.dense import DENSE
from gptqkit.formats.layouts.gptq import GPTQ
from gptqkit.validators.engines.choice import with_plugin
from gptqkit.validators.engines.objections import Objection
from gptqkit.validators.engines.registry import profile_of
from gptqkit.validators.engines.rules import ACT_ORDER_UNSUPPORTED
from gptqkit.validators.engines.summary import ModelSummary
from gptqkit.validators.engines.target import Target, names_of
from gptqkit.validators.engines.verdict import objections_to
from gptqkit.validators.reports.words import size


def plan_engine(draft: Draft, targets: tuple[Target, ...], mode: str | None, dtype: DType | None) -> Plan:
    """Find the best output that every engine serves. `mode` is the user's choice for act-order that one refuses."""
    draft = restore_names(draft)
    if any(_minds_flat_tower(draft, target) for target in targets):
        draft = nest_tower(draft)
    if refusal := refusal_to_open(draft, targets):
        return refusal
    if mode == "plugin":
        return _plan_with_plugin(draft, targets)

    plan = _best_plan(draft, targets)
    if not plan.refused or is_hopeless(plan):
        return plan
    minding = [target for target in targets if _minds_act_order(draft, target)]
    if not minding:
        return plan
    if mlps := foldable(draft):
        folded = _best_plan(fold(draft, mlps), targets)
        if not folded.refused:
            return folded
    if mode:
        return _plan_mode(draft, targets, mode, dtype)

    # Every way that is left has a cost, so the user must choose.
    by_mode = {offered: _plan_mode(draft, targets, offered, dtype) for offered in _modes_for(minding)}
    served = {offered: attempt for offered, attempt in by_mode.items() if not attempt.refused}
    if not served:
        return by_mode["dense"]  # its faults name what is wrong besides act-order
    choices = tuple(
        Choice(offered, attempt.draft.size, ACT_ORDER_COSTS[offered]) for offered, attempt in served.items()
    )
    alternatives = {f"--act-order {offered}": attempt for offered, attempt in served.items()}
    fault = _choice_needed(minding, choices, draft.size)
    return replace(plan, faults=(fault,), choices=choices, alternatives=alternatives)


def _minds_flat_tower(draft: Draft, target: Target) -> bool:
    """Whether the vision tower lacks the level `vision_model`, and the engine objects to one of its names."""
    flat = nested_tower_names(draft.model)
    return bool(flat) and any(objection.module in flat for objection in _objections_as_gptq(draft, target))


def _objections_as_gptq(draft: Draft, target: Target) -> list[Objection]:
    """What stands against the draft in the plainest layout, by the profile alone."""
    layout = GPTQ if draft.model.linears else DENSE
    summary = ModelSummary(as_written(draft.model, layout), draft.blueprint)
    return [counted.objection for counted in objections_to(summary, target)]


def _minds_act_order(draft: Draft, target: Target) -> bool:
    """Whether the model has act-order, and the engine objects to that."""
    if not any(linear.spec.act_order for linear in draft.model.linears.values()):
        return False
    # A layer is asked about by itself too, since a fault of the label may hide it in the whole model's objections.
    summary = ModelSummary(draft.model, draft.blueprint)
    profile = profile_of(target.engine)(summary, target, GPTQ)
    objections = _objections_as_gptq(draft, target)
    for linear in summary.samples:
        objections += profile.check_layer(linear.name, linear.spec)
    return any(objection.rule is ACT_ORDER_UNSUPPORTED for objection in objections)


def _modes_for(minding: Sequence[Target]) -> list[str]:
    """The ways round act-order for the engines that mind it."""
    if all(with_plugin(target) for target in minding):
        return list(ACT_ORDER_MODES)
    return [mode for mode in ACT_ORDER_MODES if mode != "plugin"]


def _choice_needed(minding: Sequence[Target], choices: tuple[Choice, ...], size_now: int) -> Fault:
    ways = [f"`--act-order {choice.act_order}` ({size(choice.bytes)}, {choice.cost})" for choice in choices]
    message = (
        f"The model's rows are in act-order, which {names_of(minding)} cannot serve as it is,"
        " and no exact rewrite removes it all."
    )
    fix = f"Add one of these, against {size(size_now)} now: {'; '.join(ways)}."
    return Fault(ACT_ORDER_UNSUPPORTED, message, CONFIG, fix=fix, fatal=True, cause="choice needed")


def _plan_mode(draft: Draft, targets: tuple[Target, ...], mode: str, dtype: DType | None) -> Plan:
    """Treat act-order as `mode` says. A down projection that folds is spared the cost."""
    if mode == "plugin":
        return _plan_with_plugin(draft, targets)
    mlps = foldable(draft)
    downs = {mlp.down for mlp in mlps}
    unfolded = [name for name, linear in draft.model.linears.items() if linear.spec.act_order and name not in downs]
    if mode == "requantize":
        return _plan_requantized(fold(draft, mlps), unfolded, targets)
    dense = with_fused_parts(draft.model, unfolded)
    still_packed = downs.difference(dense)
    draft = fold(draft, [mlp for mlp in mlps if mlp.down in still_packed])
    return _best_plan(store_dense(draft, dense, "act-order modules that do not fold", dtype), targets)


def _plan_requantized(draft: Draft, modules: Sequence[str], targets: tuple[Target, ...]) -> Plan:
    """Requantize the modules. One that would then be stored dense is stored so from its own weights, with no loss."""
    plan = _best_plan(requantize(draft, modules), targets)
    dense = [name for name in modules if name in plan.draft.lossy and name not in plan.draft.model.linears]
    if not dense:
        return plan
    draft = store_dense(draft, dense, "act-order modules that cannot stay packed")
    return _best_plan(requantize(draft, [name for name in modules if name in draft.model.linears]), targets)


def _plan_with_plugin(draft: Draft, targets: tuple[Target, ...]) -> Plan:
    """Leave act-order to the plugin. A fold costs the source's adapters, so it is made only where it pays."""
    targets = tuple(dict.fromkeys(with_plugin(target) or target for target in targets))
    mlps = foldable(draft)
    # Across ranks, an act-order down projection needs an all-gather. Experts are folded as they load.
    saves_an_all_gather = any(target.tp > 1 for target in targets) and any(
        not roles.expert_of(mlp.down) for mlp in mlps
    )
    if not saves_an_all_gather:
        plan = _best_plan(draft, targets)
        if not plan.refused or not mlps:
            return plan
    return _best_plan(fold(draft, mlps), targets)


def _best_plan(draft: Draft, targets: tuple[Target, ...]) -> Plan:
    """The first candidate that is served, or else the first whose verdict is unknown, or else the closest refusal."""
    plans = candidates(draft, targets)
    doubted = None
    refused = []
    for plan in plans:
        # To ask may be to run the engine, which is not worth it for one more doubt.
        if plan.refused or (doubted and not _nothing_stands_against(plan)):
            continue
        judged = with_verdicts(plan)
        if judged.is_served:
            return judged
        if not judged.refused:
            doubted = doubted or judged
        elif hopeless := refusal_of_the_model(judged):
            return hopeless
        else:
            refused.append(judged)
    if doubted:
        return doubted
    # The plan that came closest names the real limit, and not one that another layout avoids.
    closest = min(refused or plans, key=lambda plan: len(plan.faults))
    return refusal_of_the_model(closest) or closest


def _nothing_stands_against(plan: Plan) -> bool:
    """Whether the engines' profiles, unaided, call the plan's output served."""
    summary = ModelSummary(as_written(plan.draft.model, plan.layout), plan.draft.blueprint)
    return all(counted.objection.is_caution for target in plan.targets for counted in objections_to(summary, target))
