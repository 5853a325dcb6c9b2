"""The report of a conversion, made from the records of the stages that it reached."""

from dataclasses import dataclass, replace

from gptqkit.converter.adapters.carry import Carried
from gptqkit.converter.adapters.record import CarriedAdapter, record_of, with_adapter_flags
from gptqkit.converter.output import Output
from gptqkit.converter.pipeline import Written
from gptqkit.converter.plan import Choice, Plan
from gptqkit.converter.request import Request
from gptqkit.converter.rewrites.draft import Rewrite
from gptqkit.converter.serving_check import Serving
from gptqkit.converter.source import AuditedSource
from gptqkit.converter.source_faults import as_reported, as_reported_if_unchanged
from gptqkit.formats.faults import Fault, errors_among
from gptqkit.formats.sources.folder import Folder
from gptqkit.validators.engines.records import Verdict
from gptqkit.validators.findings import Report, to_findings
from gptqkit.validators.pasting import quoted, with_real_paths
from gptqkit.validators.proof.records import Proof
from gptqkit.validators.proof.rules import LOSSY_CONVERSION
from gptqkit.validators.rules.corrected import LABEL_CORRECTED
from gptqkit.validators.workable import with_workable_fixes


@dataclass(frozen=True, kw_only=True)
class ConvertReport(Report):
    """The result of `convert`. `written` is whether `destination` now holds the output. Sizes are in bytes.

    `verdicts` and `commands` have an entry for each target. `verdict` and `command` are the first target's.
    """

    source: str
    destination: str
    written: bool = False
    dry_run: bool = False
    source_layout: str | None = None
    layout: str | None = None
    zero_rule: str | None = None
    ambiguous_zero_points: int = 0  # how many the zero rule decides
    rewrites: tuple[Rewrite, ...] = ()
    choices: tuple[Choice, ...] = ()
    source_bytes: int = 0
    output_bytes: int = 0
    reused_shards: int = 0
    proof: Proof | None = None
    verdict: Verdict | None = None
    verdicts: tuple[Verdict, ...] = ()
    already_served: bool = False
    loaded_by: tuple[str, ...] = ()
    command: str | None = None
    commands: tuple[str, ...] = ()
    adapter: CarriedAdapter | None = None


@dataclass(frozen=True)
class Outcome:
    """How far a conversion got: the record of each stage, or None for one that it did not finish."""

    source: AuditedSource | None = None
    plan: Plan | None = None
    output: Output | None = None
    serving: Serving | None = None
    written: Written | None = None
    carried: Carried | None = None
    finished: bool = False  # it published the output, or completed its dry run
    stopped_by: tuple[Fault, ...] = ()  # the faults that a stage raised


def make_report(folder: Folder, request: Request, outcome: Outcome) -> ConvertReport:
    """Report on a conversion, wherever it ended."""
    faults = _faults_of(outcome, folder, request)
    ok = outcome.finished and not errors_among(faults)
    if not ok:
        # There is no output, so nothing was corrected.
        faults = [fault for fault in faults if fault.rule is not LABEL_CORRECTED]
    if source := outcome.source:
        faults = with_workable_fixes(faults, source.audit, source.watcher.faults, request.policy)
    report = ConvertReport(
        ok=ok,
        findings=to_findings(with_real_paths(faults, folder, request.destination)),
        source=folder.title,
        destination=str(request.destination),
        written=outcome.finished and not request.dry_run,
        dry_run=request.dry_run,
    )
    report = _with_stages(report, outcome)
    if ok and outcome.carried:
        report = replace(report, adapter=record_of(outcome.carried, request.destination))
    if ok and outcome.serving and outcome.plan:
        commands = outcome.serving.commands
        if outcome.carried:
            commands = with_adapter_flags(commands, outcome.plan.targets, outcome.carried, request.destination)
        return replace(report, command=commands[0], commands=commands)
    if ok and outcome.output:
        return replace(report, loaded_by=tuple(_filled_in(line, request) for line in outcome.output.loaded_by))
    return report


def _with_stages(report: ConvertReport, outcome: Outcome) -> ConvertReport:
    """The report with what each finished stage knows."""
    if source := outcome.source:
        model = source.model
        report = replace(
            report,
            source_layout=model.layout.name,
            zero_rule=model.zero_rule,
            ambiguous_zero_points=source.audit.ambiguous_zero_points,
            source_bytes=model.weight_bytes,
        )
    if plan := outcome.plan:
        report = replace(report, layout=plan.layout.name, choices=plan.choices)
        if output := outcome.output:
            report = replace(report, rewrites=plan.draft.rewrites, output_bytes=sum(output.sizes.values()))
    if serving := outcome.serving:
        report = replace(
            report, verdict=serving.verdicts[0], verdicts=serving.verdicts, already_served=serving.already_served
        )
    if written := outcome.written:
        report = replace(report, proof=written.proof, reused_shards=written.reused_shards)
    return report


def _faults_of(outcome: Outcome, folder: Folder, request: Request) -> list[Fault]:
    """The faults of every stage, in the order of the stages."""
    faults = []
    if outcome.source:
        if outcome.plan and outcome.plan.unchanged:
            faults += as_reported_if_unchanged(outcome.source.watcher.faults, request)
        else:
            faults += as_reported(outcome.source.watcher.faults, request)
        if outcome.plan:
            faults += request.policy.apply(_without_echoes(outcome.plan, outcome.source))
    if outcome.output:
        faults += outcome.output.warnings
    if outcome.carried:
        faults += outcome.carried.faults
    if outcome.written:
        faults += outcome.written.faults
        if outcome.finished and outcome.written.proof.losses:
            faults.append(_lossy_warning(outcome.written.proof, folder, request))
    if outcome.serving:
        faults += outcome.serving.errors
    return [*faults, *outcome.stopped_by]


def _without_echoes(plan: Plan, source: AuditedSource) -> list[Fault]:
    """The plan's faults. With part of the source unread, only those about a module that was read mean anything."""
    if source.is_whole:
        return list(plan.faults)
    places = [linear.places("codes") for linear in source.model.linears.values()]
    read = {tensor for _, tensor in filter(None, places)}
    return [fault for fault in plan.faults if fault.tensor in read]


def _lossy_warning(proof: Proof, folder: Folder, request: Request) -> Fault:
    worst = proof.losses[0]
    message = f"{len(proof.losses):,} modules were requantized; the worst is off by {worst.relative_error:.3%}."
    data = {"modules": len(proof.losses), "relative_error": worst.relative_error}
    probe = f"gptqkit probe {quoted(str(request.destination))} --against {quoted(folder.title)}"
    fix = f"`{probe}` measures the effect on the model's predictions."
    return Fault(LOSSY_CONVERSION, message, tensor=worst.module, fix=fix, data=data)


def _filled_in(line: str, request: Request) -> str:
    """One of a layout's `loaded_by` lines, with this conversion's path and TP size for its placeholders."""
    return line.replace("DST", quoted(str(request.destination))).replace("--tp N", f"--tp {request.tp}")
