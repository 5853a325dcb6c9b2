"""The outputs that `convert --for` could write for its engines, in order of preference."""

import math
from collections.abc import Iterator, Sequence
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
from gptqkit.validators.engines.target import Target, names_of

# Rules that give some modules other settings are what engines misread, so it is worth this much size to need none.
_ONE_SCHEME_ALLOWANCE = 0.03


class _Cost(NamedTuple):
    """What orders the candidates. The first field decides."""

    size: float
    rewrites: int


def candidates(draft: Draft, targets: tuple[Target, ...]) -> list[Plan]:
    """Plans in every layout that the engines load. One whose modules do not fit is refused; none is judged whole."""
    plans = _sorted_plans(draft, targets, is_choosy=True)
    may_have_avoided = any(profile_of(target.engine).has_slow_fallback for target in targets)
    if not may_have_avoided or not all(plan.refused for plan in plans):
        return plans
    # A form that an engine serves only slowly is still better than a refusal.
    last_resorts = _sorted_plans(draft, targets, is_choosy=False)
    return [*plans, *(plan for plan in last_resorts if not plan.refused)]


def _sorted_plans(draft: Draft, targets: tuple[Target, ...], is_choosy: bool) -> list[Plan]:
    """The plans by their cost. If choosy, they keep clear of what a profile `avoids`."""
    # Much model code has no packed form of these, which may show only when the whole is judged.
    seldom_packed = [name for name in draft.model.linears if _is_seldom_packed(name)]
    drafts = [draft]
    if seldom_packed:
        drafts.append(store_dense(draft, seldom_packed, "an embedding, a head or a router that is not taken packed"))
    plans: list[Plan] = []
    for layout in _layouts_to_try(draft, targets):
        for variant in drafts:
            plans += _plans_in(layout, variant, targets, is_choosy)
    most_packed = max((len(plan.draft.model.linears) for plan in plans if not plan.refused), default=0)
    # The sort is stable, so plans that cost the same stay in the order of their layouts.
    return sorted(plans, key=partial(_cost, most_packed=most_packed))


def _is_seldom_packed(module: str) -> bool:
    return is_embedding(module) or roles.is_head(module) or roles.is_router(module)


def _layouts_to_try(draft: Draft, targets: Sequence[Target]) -> list[Layout]:
    """The layouts that every engine loads, the source's own first."""
    model = draft.model
    if not model.linears:
        return [DENSE]
    if applied_activation_scales(model) and applies_activation_scales(targets):
        return [model.layout]  # no other layout's loader would apply them
    first, *others = [profile.output_layouts for profile in _profiles(draft, targets)]
    shared = [layout for layout in first if all(layout in layouts for layouts in others)]
    if len({target.tp for target in targets}) > 1:
        shared = [layout for layout in shared if not layout.is_workspace]  # which is split for one TP size
    # With none in common, the first engine's still give plans, whose verdicts say why the others refuse them.
    return sorted(shared or first, key=lambda layout: layout is not model.layout)


def _profiles(draft: Draft, targets: Sequence[Target], layout: Layout | None = None) -> list[Profile]:
    summary = ModelSummary(draft.model, draft.blueprint)
    return [profile_of(target.engine)(summary, target, layout) for target in targets]


def _cost(plan: Plan, most_packed: int) -> _Cost:
    size: float = plan.draft.size
    # The allowance pays for exact rewrites, and not for the rounding of a module that could stay packed.
    if _has_several_schemes(plan) or len(plan.draft.model.linears) < most_packed:
        size *= 1 + _ONE_SCHEME_ALLOWANCE
    return _Cost(size, len(plan.draft.rewrites))


def _has_several_schemes(plan: Plan) -> bool:
    schemes = {(linear.spec.bits, linear.spec.group_size) for linear in plan.draft.model.linears.values()}
    return len(schemes) > 1


def _plans_in(layout: Layout, draft: Draft, targets: Sequence[Target], is_choosy: bool) -> Iterator[Plan]:
    """The smallest plan in this layout and, if that needs rules, the smallest that has one scheme throughout."""
    draft = store_unfit_embeddings(draft, layout)
    profiles = _profiles(draft, targets, layout)
    demands = Demands(
        refusals=partial(_refusals, profiles, layout, is_choosy),
        must_be_dense=profiles[0].must_be_dense if len(profiles) == 1 else partial(_must_be_dense, profiles),
        rule=SCHEME_UNSUPPORTED,
        preamble=_preamble(targets),
        fix=NO_REWRITE,
        tp=math.lcm(*(target.tp for target in targets)),
        uniform=layout.uniform or any(profile.uniform for profile in profiles),
        fused_alike=any(profile.fuses for profile in profiles),
        dense_by_kind=any(profile.dense_by_kind for profile in profiles),
    )
    smallest = _fitted_plan(draft, layout, profiles, demands)
    yield smallest
    if not smallest.refused and _has_several_schemes(smallest):
        yield _fitted_plan(draft, layout, profiles, replace(demands, uniform=True))


def _preamble(targets: Sequence[Target]) -> str:
    """How a refusal of one layer begins. Among several engines, its reason names the one that objects."""
    if len({str(target) for target in targets}) > 1:
        return "Not every target can serve this layer"
    return f"{names_of(targets)} cannot serve this layer"


def _fitted_plan(draft: Draft, layout: Layout, profiles: Sequence[Profile], demands: Demands) -> Plan:
    """Fit each module to what all the engines take in this layout."""
    fitted = fit(draft, demands)
    draft = stack_experts(fuse_gate_up(fitted.draft))
    if draft.model.config.needs_rope_parameters and not all(profile.knows_rope_parameters for profile in profiles):
        draft = add_legacy_rope(draft)
    faults = tuple(misfit.fault for misfit in fitted.misfits)
    targets = tuple(profile.target for profile in profiles)
    return Plan(draft, layout if draft.model.linears else DENSE, faults, targets)


def _must_be_dense(profiles: Sequence[Profile], module: str, spec: Spec) -> bool:
    return any(profile.must_be_dense(module, spec) for profile in profiles)


def _refusals(profiles: Sequence[Profile], layout: Layout, is_choosy: bool, module: str, spec: Spec) -> list[Reason]:
    """Why an engine would not serve the module, or the layout not hold it, or a plan had better not write it."""
    objections = [objection for profile in profiles for objection in profile.check_layer(module, spec)]
    reasons = [Reason(objection.limit, objection.reason) for objection in objections if objection.stops_serving]
    reasons = reasons or layout.module_refusals(module, spec)
    if is_choosy and not reasons:
        reasons = [reason for profile in profiles for reason in profile.avoids(module, spec)]
    return list(dict.fromkeys(reasons))
