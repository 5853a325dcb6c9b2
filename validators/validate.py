"""`validate`: is a checkpoint sound, and will these engines read it correctly?"""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import get_args

from gptqkit.formats.faults import CannotRunError, CheckpointError, Fault
from gptqkit.formats.layouts.reading import ReadOptions
from gptqkit.formats.model import Model
from gptqkit.formats.rule import Severity
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.sources.resolve import Source, resolve
from gptqkit.formats.workers import Workers
from gptqkit.validators.adapter_check import adapter_check
from gptqkit.validators.arguments import read_options, system_errors
from gptqkit.validators.audit import audit_folder
from gptqkit.validators.baseline.records import Comparison
from gptqkit.validators.baseline.release import Release, open_baseline
from gptqkit.validators.engines.dry_loads import shared_dry_loaders
from gptqkit.validators.engines.records import Verdict
from gptqkit.validators.engines.target import EngineOptions
from gptqkit.validators.failures import cannot_run
from gptqkit.validators.findings import Finding, Report, passes, to_findings
from gptqkit.validators.pasting import with_real_paths
from gptqkit.validators.requirements import Names, Requirements, gather_requirements
from gptqkit.validators.scan import ModuleStatistics, scan
from gptqkit.validators.workable import with_workable_fixes


@dataclass(frozen=True, kw_only=True)
class CheckpointResult:
    """One checkpoint's part of a ValidateReport. `layout` is None if it could not be opened.

    `baseline` holds what changed since the last release, if one was given and could be compared.
    `adapter` names the adapter that was checked against it.
    """

    source: str
    ok: bool
    findings: tuple[Finding, ...]
    layout: str | None = None
    zero_rule: str | None = None
    modules: int = 0
    tensors: int = 0
    skipped: tuple[str, ...] = ()
    verdicts: tuple[Verdict, ...] = ()
    statistics: tuple[ModuleStatistics, ...] = ()
    baseline: Comparison | None = None
    adapter: str | None = None


@dataclass(frozen=True, kw_only=True)
class ValidateReport(Report):
    """The result of `validate`. `findings` holds those of every checkpoint.

    A baseline that could not be compared follows the checkpoints, with a `cannot-run` finding of its own.
    """

    checkpoints: tuple[CheckpointResult, ...]


def validate(
    source: Source | Sequence[Source],
    *,
    engine: Names = None,
    gpu: Names = None,
    tp: int | Sequence[int] | None = None,
    expert_parallel: bool = False,
    engine_python: Source | None = None,
    dry_load: bool = True,
    adapter: Source | None = None,
    baseline: Source | None = None,
    headers_only: bool = False,
    strict: bool = False,
    select: Iterable[str] = (),
    ignore: Iterable[str] = (),
    zero_rule: str | None = None,
    zero_format: str | None = None,
    revision: str | None = None,
    settings: Source | None = None,
    statistics: bool = False,
    jobs: int | None = None,
    progress: bool = False,
) -> ValidateReport:
    """Find the faults of one or more checkpoints, and judge each for every `engine`, `gpu` and `tp` together.

    An installed vLLM, or the one in `engine_python`, is asked to load the headers, unless `dry_load` is false.
    `adapter` is a PEFT adapter, as a folder or a Hub id, and is checked against each checkpoint.
    `baseline` is the last release, as a folder or HUB_ID[@REVISION], and each checkpoint is compared with it.
    `settings` is a gptqkit.toml or pyproject.toml. Raises CannotRunError for a bad argument, or if the only
    checkpoint cannot be reached. Among several, such a one gets a `cannot-run` finding, and the rest are checked.
    """
    sources = [source] if isinstance(source, str | os.PathLike) else list(source)
    if not sources:
        raise CannotRunError("No checkpoint was given.", "Give a folder, a weights file or a Hub id.")
    options = read_options(zero_rule, zero_format, headers_only)
    engine_options = EngineOptions(engine_python, dry_load, expert_parallel)
    workers = Workers(jobs, progress)
    with system_errors(), shared_dry_loaders():
        requirements = gather_requirements(engine, gpu, tp, engine_options, strict, select, ignore, settings)
        check = adapter_check(adapter, options, requirements.targets) if adapter else None
        results = []
        folders = {}
        for number, each in enumerate(sources):
            try:
                with system_errors():
                    folder = resolve(each, revision, headers_only)
                    results.append(validate_folder(folder, options, requirements, workers, statistics, check))
                folders[number] = folder
            except Exception as error:
                if len(sources) == 1:
                    raise
                results.append(_not_checked(each, error))
        if adapter:
            results = [replace(result, adapter=os.fspath(adapter)) if result.layout else result for result in results]
        if baseline is not None:
            results = _since(baseline, results, folders, options, requirements, workers)
    return _combine(results)


def validate_folder(
    folder: Folder,
    options: ReadOptions,
    requirements: Requirements,
    workers: Workers,
    statistics: bool = False,
    extra_check: Callable[[Model], Iterable[Fault]] | None = None,
) -> CheckpointResult:
    """Audit and scan one checkpoint, then ask each target's engine about it."""
    try:
        audit = audit_folder(folder, options, workers)
    except CheckpointError as error:
        # Nothing was checked, so no selection of rules can make this a pass.
        findings = to_findings(with_real_paths(error.faults, folder))
        return CheckpointResult(source=folder.title, ok=False, findings=findings)
    model = audit.model
    scanned = scan(audit, workers, statistics)
    own_faults = [*audit.faults, *scanned.faults]
    faults = list(own_faults)
    if extra_check:
        faults += extra_check(model)

    policy = requirements.policy
    verdicts: tuple[Verdict, ...] = ()
    if requirements.targets:
        from gptqkit.validators.engines.fixes import judge_and_advise  # slow to import, and most runs name no engine

        verdicts, engine_faults = judge_and_advise(audit, requirements.targets, own_faults, policy)
        faults += engine_faults
    faults = with_workable_fixes(policy.apply(faults), audit, own_faults, policy)
    findings = to_findings(with_real_paths(faults, folder))
    return CheckpointResult(
        source=folder.title,
        ok=passes(findings, requirements.strict),
        findings=findings,
        layout=model.layout.name,
        zero_rule=model.zero_rule,
        modules=len(model.linears),
        tensors=len(model.tensors),
        skipped=audit.skipped,
        verdicts=verdicts,
        statistics=scanned.statistics,
    )


def with_changes(
    result: CheckpointResult,
    folder: Folder,
    old: Release,
    options: ReadOptions,
    requirements: Requirements,
    workers: Workers,
    kept: Collection[str] = (),
) -> CheckpointResult:
    """A folder's result, with what changed since the release `old`. The files in `kept` stay published."""
    from gptqkit.validators.baseline.compare import compare_releases, faults_of  # most runs have no baseline

    comparison = compare_releases(old, folder, options, result.verdicts, requirements, workers, kept)
    findings = to_findings(requirements.policy.apply(faults_of(comparison)))
    errors_first = sorted(result.findings + findings, key=lambda finding: get_args(Severity).index(finding.severity))
    ok = result.ok and passes(findings, requirements.strict)
    return replace(result, ok=ok, findings=tuple(errors_first), baseline=comparison)


def _since(
    baseline: Source,
    results: Sequence[CheckpointResult],
    folders: Mapping[int, Folder],
    options: ReadOptions,
    requirements: Requirements,
    workers: Workers,
) -> list[CheckpointResult]:
    """Compare each checked folder, by its place among the results, with the baseline. A failure blames no folder."""
    compared = list(results)
    try:
        with system_errors():
            old = open_baseline(baseline, options, workers)
    except Exception as error:
        return [*compared, _not_checked(baseline, error, "The baseline could not be opened")]
    for number, folder in folders.items():
        try:
            with system_errors():
                compared[number] = with_changes(results[number], folder, old, options, requirements, workers)
        except Exception as error:
            compared.append(_not_checked(baseline, error, f"{folder.title} could not be compared with the baseline"))
    return compared


def _not_checked(source: Source, error: Exception, subject: str = "") -> CheckpointResult:
    return CheckpointResult(source=os.fspath(source), ok=False, findings=to_findings([cannot_run(error, subject)]))


def _combine(results: Sequence[CheckpointResult]) -> ValidateReport:
    """Join the results. With several checkpoints, each finding's file is given with its checkpoint."""
    findings: list[Finding] = []
    for result in results:
        if len(results) == 1:
            findings += result.findings
        else:
            findings += [_under(result.source, finding) for finding in result.findings]
    return ValidateReport(ok=all(result.ok for result in results), findings=tuple(findings), checkpoints=tuple(results))


def _under(source: str, finding: Finding) -> Finding:
    root = source.rstrip("/")
    return replace(finding, file=f"{root}/{finding.file}" if finding.file else root)
