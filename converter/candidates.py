"""The outputs that `convert --for` could write for an engine, in order of preference."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from gptqkit.converter.fitting import Demands, fit
from gptqkit.converter.plan import Plan
from gptqkit.converter.plan_verdict import NO_REWRITE
from gptqkit.converter.rewrites.draft import Draft
from gptqkit.converter.rewrites.legacy_rope import add_legacy_rope
from gptqkit.converter.rewrites.rename import fuse_gate_up
from gptqkit.converter.rewrites.stack_experts import stack_experts
from gptqkit.converter.rewrites.store_dense import store_dense, store_unfit_embeddings
from gptqkit.converter.stranded import applies_activation_scales
from gptqkit.formats.architectures import roles
from gptqkit.formats.kernels.reasons import Reason
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.base import Layout
from gptqkit.formats.layouts.dense import DENSE
from gptqkit.formats.layouts.packed_embedding import is_embedding
from gptqkit.formats.loader_tensors import applied_activation_scales
from gptqkit.validators.engines.profile import Profile
from gptqkit.validators.engines.registry import profile_of
from gptqkit.validators.engines.rules import SCHEME_UNSUPPORTED
from gptqkit.validators.engines.summary import ModelSummary
from gptqkit.validators.engines.target import Target

# Rules that give some modules other settings are what engines misread, so it is worth this much size to need none.
_ONE_SCHEME_ALLOWANCE = 0.03


class _Cost(NamedTuple):
    """What orders the candidates. The first field decides."""

    size: float
    rewrites: int


def candidates(draft: Draft, target: Target) -> list[Plan]:
    """Plans in every layout that the engine loads. One whose modules do not fit is refused; none is judged whole."""
    # Much model code has no packed form of these, which may show only when the whole is judged.
    seldom_packed = [name for name in draft.model.linears if _is_seldom_packed(name)]
    drafts = [draft]
    if seldom_packed:
        drafts.append(store_dense(draft, seldom_packed, "an embedding, a head or a router that is not taken packed"))
    plans: list[Plan] = []
    for layout in _layouts_to_try(draft, target):
        for variant in drafts:
            plans += _plans_in(layout, variant, target)
    most_packed = max((len(plan.draft.model.linears) for plan in plans if not plan.refused), default=0)
    # The sort is stable, so plans that cost the same stay in the order of their layouts.
    return sorted(plans, key=partial(_cost, most_packed=most_packed))


def _is_seldom_packed(module: str) -> bool:
    return is_embedding(module) or roles.is_head(module) or roles.is_router(module)


def _layouts_to_try(draft: Draft, target: Target) -> list[Layout]:
    """The layouts that the engine loads, the source's own first."""
    model = draft.model
    if not model.linears:
        return [DENSE]
    if applied_activation_scales(model) and applies_activation_scales(target):
        return [model.layout]  # no other layout's loader would apply them
    profile = profile_of(target.engine)(ModelSummary(model, draft.blueprint), target)
    return sorted(profile.output_layouts, key=lambda layout: layout is not model.layout)


def _cost(plan: Plan, most_packed: int) -> _Cost:
    size: float = plan.draft.size
    # The allowance pays for exact rewrites, and not for the rounding of a module that could stay packed.
    if _has_several_schemes(plan) or len(plan.draft.model.linears) < most_packed:
        size *= 1 + _ONE_SCHEME_ALLOWANCE
    return _Cost(size, len(plan.draft.rewrites))


def _has_several_schemes(plan: Plan) -> bool:
    schemes = {(linear.spec.bits, linear.spec.group_size) for linear in plan.draft.model.linears.values()}
    return len(schemes) > 1


def _plans_in(layout: Layout, draft: Draft, target: Target) -> Iterator[Plan]:
    """The smallest plan in this layout and, if that needs rules, the smallest that has one scheme throughout."""
    draft = store_unfit_embeddings(draft, layout)
    profile = profile_of(target.engine)(ModelSummary(draft.model, draft.blueprint), target, layout)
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
    smallest = _fitted_plan(draft, profile, demands)
    yield smallest
    if not smallest.refused and _has_several_schemes(smallest):
        yield _fitted_plan(draft, profile, replace(demands, uniform=True))


def _fitted_plan(draft: Draft, profile: Profile, demands: Demands) -> Plan:
    """Fit each module to what the engine takes in the profile's layout."""
    fitted = fit(draft, demands)
    draft = stack_experts(fuse_gate_up(fitted.draft))
    if draft.model.config.needs_rope_parameters and not profile.knows_rope_parameters:
        draft = add_legacy_rope(draft)
    layout = profile.layout if draft.model.linears else DENSE
    faults = tuple(replace(misfit.fault, fix=NO_REWRITE) for misfit in fitted.misfits)
    return Plan(draft, layout, faults, profile.target)


def _refusals(profile: Profile, layout: Layout, module: str, spec: Spec) -> list[Reason]:
    """Why the engine would not serve the module, or the layout not hold it, or a plan had better not write it."""
    objections = [objection for objection in profile.check_layer(module, spec) if objection.stops_serving]
    if objections:
        return [Reason(objection.limit, objection.reason) for objection in objections]
    return layout.module_refusals(module, spec) or profile.avoids(module, spec)
