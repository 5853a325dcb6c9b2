"""Find the conversions that would cure an engine's refusal, by planning them as `convert --dry-run` does."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from gptqkit.converter.options import DEFAULT_SHARD_SIZE
from gptqkit.converter.plan import TO_DENSE, Plan
from gptqkit.converter.planner import make_plan
from gptqkit.converter.request import Request
from gptqkit.converter.shards import parse_size
from gptqkit.converter.source import AuditedSource, Watcher
from gptqkit.converter.source_faults import as_reported
from gptqkit.formats.faults import CheckpointError, Fault, errors_among
from gptqkit.formats.rewrite_kinds import RewriteKind
from gptqkit.validators.advice import Advice
from gptqkit.validators.audit import Audit
from gptqkit.validators.engines.records import Remedy
from gptqkit.validators.engines.rules import TP_MISALIGNED
from gptqkit.validators.engines.target import Target
from gptqkit.validators.engines.verdict import TP_SIZES
from gptqkit.validators.findings import Policy
from gptqkit.validators.pasting import fill_in
from gptqkit.validators.workable import reading_flags

_ROUNDING_REWRITES = (RewriteKind.ABSORB, RewriteKind.CAST, RewriteKind.STORE_DENSE)
_DAMAGED = "No conversion helps until the checkpoint's own errors are mended."


def find_remedies(audit: Audit, faults: Sequence[Fault], policy: Policy, target: Target) -> Advice:
    """What `convert` would do for this target, given the checkpoint and the faults found in it."""
    request = _request(audit, policy, target)
    watcher = Watcher(request)
    watcher.add(faults)
    source = AuditedSource(audit, audit.model, watcher)
    if errors_among(as_reported(watcher.faults, request)) or not source.is_whole:
        return Advice((), _DAMAGED)
    try:
        plan = make_plan(source, request)
    except CheckpointError:
        return Advice((), _DAMAGED)
    if not plan.refused:
        return Advice((_remedy(plan, None, audit, request),))
    remedies = tuple(_remedy(other, choice, audit, request) for choice, other in plan.alternatives.items())
    obstacles = errors_among(plan.faults)
    advice = Advice(remedies, obstacles[-1].fix or obstacles[-1].rule.fix)
    if remedies or any(obstacle.rule is not TP_MISALIGNED for obstacle in obstacles):
        return advice
    for tp in sorted((tp for tp in TP_SIZES if tp < target.tp), reverse=True):
        if found := find_remedies(audit, faults, policy, replace(target, tp=tp)).remedies:
            return advice._replace(other_tp=tp, remedies_at_other_tp=found)
    return advice


def _request(audit: Audit, policy: Policy, target: Target) -> Request:
    """The request for this target, with the flags that the checkpoint was read with."""
    return Request(
        destination=Path(),
        goal=(target,),
        tp=target.tp,
        dtype=None,
        act_order=None,
        adapter=None,
        keep_channels=False,
        exponents={},
        options=audit.options,
        policy=policy,
        max_shard_bytes=parse_size(DEFAULT_SHARD_SIZE),
        overwrite=False,
        dry_run=True,
    )


def _remedy(plan: Plan, choice: str | None, audit: Audit, request: Request) -> Remedy:
    flags = [] if choice == TO_DENSE else [request.targets[0].flags]
    if choice:
        flags.append(choice)
    flags += reading_flags(request.options, request.policy)
    command = fill_in(f"`gptqkit convert SRC DST {' '.join(flags)}`", audit.model.folder)
    return Remedy(
        command=command[1:-1],
        choice=choice,
        status=plan.verdicts[0].status,
        exactness=_exactness(plan),
        layout=plan.layout.name,
        rewrites=tuple(dict.fromkeys(rewrite.kind for rewrite in plan.draft.rewrites)),
        bytes=plan.draft.size,
    )


def _exactness(plan: Plan) -> Literal["exact", "one rounding", "lossy"]:
    if plan.draft.lossy:
        return "lossy"
    if any(plan.draft.has(kind) for kind in _ROUNDING_REWRITES):
        return "one rounding"
    return "exact"
