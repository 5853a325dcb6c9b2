"""For `convert --for`: ask the engine's profile about the source, and about the output as it lies on disk."""

from dataclasses import dataclass, replace
from pathlib import Path

from gptqkit.converter.plan import Plan, all_served, none_refuses
from gptqkit.converter.plan_verdict import judge_each, judge_source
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


@dataclass(frozen=True)
class Serving:
    """How the engines take the output, and whether they needed the conversion."""

    verdicts: tuple[Verdict, ...]
    commands: tuple[str, ...]  # one for each verdict
    already_served: bool  # the source, as it is
    errors: tuple[Fault, ...] = ()  # why the written output is not served after all

    @property
    def may_be_published(self) -> bool:
        return none_refuses(self.verdicts)


def expect_serving(source: AuditedSource, plan: Plan, request: Request) -> Serving | None:
    """What the plan expects of its engines, or None if it is for none."""
    if not plan.targets:
        return None
    # The plan's targets differ from the request's if it adds the plugin. The source is judged without that.
    already_served = all_served(judge_source(source, request.targets).verdicts)
    summary = ModelSummary(plan.draft.model, None)
    profiles = [profile_of(target.engine)(summary, target, plan.layout) for target in plan.targets]
    commands = tuple(profile.command(str(request.destination)) for profile in profiles)
    return Serving(plan.verdicts, commands, already_served)


def confirm_serving(expected: Serving, path: Path, plan: Plan, request: Request, workers: Workers) -> Serving:
    """Judge the files that were written, since the plan was judged only as it would be."""
    # Where the user had to settle the source's zero format, the output's values would raise the same doubt.
    zero_format = None
    if request.options.zero_format:
        zero_format = plan.layout.zero_format or "v1"
    audit = audit_folder(open_folder(path), ReadOptions(zero_format=zero_format), workers, architecture=False)
    errors = errors_among(request.policy.apply(audit.faults))
    verdicts, faults = judge_each(ModelSummary(audit.model, blueprint_of(audit.model)), plan.targets, errors)
    confirmed = replace(expected, verdicts=verdicts)
    if confirmed.may_be_published:
        return confirmed
    return replace(confirmed, errors=(*errors, *errors_among(faults)))
