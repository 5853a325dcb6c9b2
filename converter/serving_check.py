"""For `convert --for`: ask the engine's profile about the source, and about the output as it lies on disk."""

from dataclasses import dataclass, replace
from pathlib import Path

from gptqkit.converter.plan import Plan
from gptqkit.converter.request import Request
from gptqkit.converter.source import AuditedSource
from gptqkit.formats.architectures.table import blueprint_of
from gptqkit.formats.faults import Fault, errors_among
from gptqkit.formats.layouts.reading import ReadOptions
from gptqkit.formats.sources.folder import open_folder
from gptqkit.formats.workers import Workers
from gptqkit.validators.audit import audit_folder
from gptqkit.validators.engines.records import Verdict
from gptqkit.validators.engines.registry import profile_of
from gptqkit.validators.engines.summary import ModelSummary
from gptqkit.validators.engines.target import Target
from gptqkit.validators.engines.verdict import judge


@dataclass(frozen=True)
class Serving:
    """How the engine takes the output, and whether it needed the conversion."""

    verdict: Verdict | None
    command: str
    already_served: bool  # the source, as it is
    errors: tuple[Fault, ...] = ()  # why the written output is not served after all

    @property
    def may_be_published(self) -> bool:
        """Whether nothing is known to stop the engine. An unknown verdict is only a warning."""
        return self.verdict is not None and self.verdict.status in ("served", "unknown")


def expect_serving(source: AuditedSource, plan: Plan, request: Request) -> Serving | None:
    """What the plan expects of its engine, or None if it is for none."""
    if plan.target is None or request.target is None:
        return None
    # The two targets differ if the plan adds the plugin. The source is judged without it.
    already_served = _is_served(source, request.target)
    profile = profile_of(plan.target.engine)(ModelSummary(plan.draft.model, None), plan.target, plan.layout)
    return Serving(plan.verdict, profile.command(str(request.destination)), already_served)


def confirm_serving(expected: Serving, path: Path, plan: Plan, request: Request, workers: Workers) -> Serving:
    """Judge the files that were written, since the plan was judged only as it would be."""
    assert plan.target is not None
    # Where the user had to settle the source's zero format, the output's values would raise the same doubt.
    zero_format = None
    if request.options.zero_format:
        zero_format = plan.layout.zero_format or "v1"
    audit = audit_folder(open_folder(path), ReadOptions(zero_format=zero_format), workers, architecture=False)
    errors = errors_among(request.policy.apply(audit.faults))
    verdict, faults = judge(ModelSummary(audit.model, blueprint_of(audit.model)), plan.target, errors)
    confirmed = replace(expected, verdict=verdict)
    if confirmed.may_be_published:
        return confirmed
    return replace(confirmed, errors=(*errors, *errors_among(faults)))


def _is_served(source: AuditedSource, target: Target) -> bool:
    audit = source.audit
    summary = ModelSummary(audit.model, audit.blueprint, audit.options.headers_only)
    verdict, _ = judge(summary, target, errors_among(source.watcher.faults))
    return verdict.status == "served"
