"""Turn a request into a plan: do the rewrites that it asks for, then those that its layout or engine needs."""

from dataclasses import replace

from gptqkit.converter.engine_planner import plan_engine
from gptqkit.converter.hopeless import is_hopeless
from gptqkit.converter.layout_planner import plan_layout
from gptqkit.converter.plan import TO_DENSE, Plan
from gptqkit.converter.plan_verdict import NO_REWRITE, with_verdicts
from gptqkit.converter.request import Request
from gptqkit.converter.rewrites.absorb import absorb_activation_scales
from gptqkit.converter.rewrites.cast import cast_tensors
from gptqkit.converter.rewrites.draft import Draft
from gptqkit.converter.rewrites.drop_inert import drop_inert
from gptqkit.converter.rewrites.readable import relabel_tokenizer, retype_settings
from gptqkit.converter.rewrites.relabel import relabel
from gptqkit.converter.rewrites.rename import restore_prefixes
from gptqkit.converter.rewrites.rescale import rescale
from gptqkit.converter.source import AuditedSource
from gptqkit.converter.stranded import applies_activation_scales, stranded_tensors
from gptqkit.converter.unchanged import unchanged_or_rewritten
from gptqkit.converter.unknown_keys import keeps_method, settle_unknown_keys, unsafe_rewrites
from gptqkit.formats.faults import Fault
from gptqkit.formats.layouts.base import Layout
from gptqkit.formats.layouts.dense import DENSE
from gptqkit.formats.layouts.rules import LAYOUT_UNSUPPORTED
from gptqkit.formats.rewrite_kinds import MOVES_CHANNELS
from gptqkit.validators.engines.registry import profile_of
from gptqkit.validators.engines.summary import ModelSummary
from gptqkit.validators.reports.words import size


def make_plan(source: AuditedSource, request: Request) -> Plan:
    """Decide what the output will be, or why there can be none."""
    plan = unchanged_or_rewritten(source, request, lambda: _plan_allowed_rewrites(source, request))
    if plan.refused and request.targets and source.is_whole and not (plan.alternatives or is_hopeless(plan)):
        return _with_conflict_named(_with_dense_alternative(plan, source, request), source, request)
    return plan


def _with_conflict_named(refusal: Plan, source: AuditedSource, request: Request) -> Plan:
    """The refusal, with a pointer to separate outputs if each of several targets can have one."""
    requests = [replace(request, goal=(target,), tp=target.tp) for target in request.targets]
    if len(requests) == 1 or any(make_plan(source, alone).refused for alone in requests):
        return refusal
    fix = "The targets conflict. Each can have an output of its own, so convert for one at a time."
    if refusal.alternatives:
        fix += f" To serve all from one, `gptqkit convert SRC DST {TO_DENSE}` writes the weights as floats."
    faults = [replace(fault, fix=fix) if fault.is_error else fault for fault in refusal.faults]
    return replace(refusal, faults=tuple(faults))


def _with_dense_alternative(refusal: Plan, source: AuditedSource, request: Request) -> Plan:
    """The refusal, with a pointer to `--to dense` if the engines would serve that."""
    dense = _plan_rewrites(source, replace(request, goal=DENSE))
    dense = with_verdicts(replace(dense, targets=request.targets))
    if not dense.is_served:
        return refusal
    fix = (
        "No exact rewrite avoids this while the weights stay packed."
        f" `gptqkit convert SRC DST {TO_DENSE}` writes them as floats, in {size(dense.draft.size)}, which is served."
    )
    faults = [replace(fault, fix=fix) if fault.fix == NO_REWRITE else fault for fault in refusal.faults]
    return replace(refusal, faults=tuple(faults), alternatives={TO_DENSE: dense})


def _plan_allowed_rewrites(source: AuditedSource, request: Request) -> Plan:
    """The plan that --keep-channels leaves. A refusal says so if that flag is all that stands in the way."""
    plan = _plan_rewrites(source, request)
    if not request.keep_channels:
        return plan
    if not plan.refused and not _channel_rewrites(plan):
        return plan
    free = _plan_rewrites(source, replace(request, keep_channels=False))
    if free.refused or plan.choices:
        return plan
    needed = " and ".join(f"`{kind}`" for kind in _channel_rewrites(free))
    fix = f"Drop --keep-channels, to allow {needed}. --adapter then carries an adapter over to the new channels."
    if plan.refused:
        faults = [replace(fault, fix=fix) if fault.is_error else fault for fault in plan.faults]
        return replace(plan, faults=tuple(faults))
    message = f"The output needs the rewrite {needed}, which changes the MLPs' hidden channels."
    return replace(plan, faults=(Fault(LAYOUT_UNSUPPORTED, message, fix=fix, fatal=True, cause="channels kept"),))


def _channel_rewrites(plan: Plan) -> list[str]:
    return [kind.value for kind in MOVES_CHANNELS if plan.draft.has(kind)]


def _plan_rewrites(source: AuditedSource, request: Request) -> Plan:
    """The plan that writes the model and its label anew."""
    draft = _first_draft(source, request)
    if request.layout:
        plan = _plan_for_layout(draft, request.layout, request)
    else:
        plan = plan_engine(draft, request.targets, request.act_order, request.dtype)
    return _accounted_for(plan, source, request)


def _accounted_for(plan: Plan, source: AuditedSource, request: Request) -> Plan:
    """The plan with the source's keys and odd tensors settled, and only the alternatives that survive the same."""
    alternatives = {flag: _accounted_for(other, source, request) for flag, other in plan.alternatives.items()}
    plan = replace(plan, alternatives={flag: other for flag, other in alternatives.items() if not other.refused})
    plan = settle_unknown_keys(plan, source.model, request)
    plan = replace(plan, faults=(*plan.faults, *stranded_tensors(source.model, plan)))
    if request.corrects_config:
        return replace(plan, draft=relabel(plan.draft, source.model, plan.layout))
    return plan


def _plan_for_layout(draft: Draft, layout: Layout, request: Request) -> Plan:
    """The smallest plan, or a larger one if only that lets the source's unknown keys keep their meaning."""
    plan = plan_layout(draft, layout, request.tp, request.dtype)
    could_carry_keys = draft.model.quantization.unknown_keys and keeps_method(plan, draft.model)
    if not could_carry_keys or not unsafe_rewrites(plan):
        return plan
    careful = plan_layout(replace(draft, keeps_channels=True), layout, request.tp, request.dtype)
    if careful.refused or unsafe_rewrites(careful):
        return plan
    return careful


def _first_draft(source: AuditedSource, request: Request) -> Draft:
    """The source under the right prefixes and without its inert tensors, rescaled and cast if the request says so."""
    layout = request.layout
    # A workspace has no place for rotary buffers. Other outputs keep them.
    is_workspace = layout is not None and layout.is_workspace
    draft = replace(Draft.of(source.model), keeps_channels=request.keep_channels)
    draft = restore_prefixes(draft)
    draft = drop_inert(draft, headers_only=source.audit.options.headers_only, rotary_buffers=is_workspace)
    for target in request.targets:
        profile = profile_of(target.engine)(ModelSummary(draft.model, draft.blueprint), target)
        draft = relabel_tokenizer(retype_settings(draft, profile), profile)
    draft = rescale(draft, request.exponents)
    if not applies_activation_scales(request.goal):
        is_dense = layout is not None and not layout.is_packed
        dense_dtype = (request.dtype or draft.model.dtype) if is_dense else None
        draft = absorb_activation_scales(draft, dense_dtype, headers_only=source.audit.options.headers_only)
    if request.dtype is None:
        return draft
    return cast_tensors(draft, request.dtype)
