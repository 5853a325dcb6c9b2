"""Is a checkpoint sound, and will these engines read it correctly?"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gptqkit.formats.dtypes import magnitude_bits, number_from
from gptqkit.formats.faults import CheckpointError, Fault
from gptqkit.formats.layer import Layer
from gptqkit.formats.model import Linear
from gptqkit.formats.reader import ReadOptions
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.workers import Workers
from gptqkit.validators.audit import Audit
from gptqkit.validators.engines.case import Case
from gptqkit.validators.engines.target import Target
from gptqkit.validators.engines.verdict import Verdict, judge
from gptqkit.validators.findings import Finding, Report, is_error, passes, to_findings
from gptqkit.validators.rules.payload import sample_codes


@dataclass(frozen=True)
class ModuleStatistics:
    """`code_usage` is the entropy of a sample of the codes, as a share of their bits."""

    module: str
    smallest_scale: float
    largest_scale: float
    code_usage: float


@dataclass(frozen=True, kw_only=True)
class CheckpointResult:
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


@dataclass(frozen=True, kw_only=True)
class ValidateReport(Report):
    """`findings` holds those of every checkpoint."""

    checkpoints: tuple[CheckpointResult, ...]


@dataclass(frozen=True)
class Gate:
    """What to ask of a checkpoint. `rules` are those that count."""

    rules: frozenset[str]
    targets: Sequence[Target] = ()
    strict: bool = False
    statistics: bool = False


def validate_folder(
    folder: Folder,
    options: ReadOptions,
    gate: Gate,
    workers: Workers,
    more_checks: Callable[[Audit], Iterable[Fault]] | None = None,
) -> CheckpointResult:
    try:
        audit = Audit(folder, options, workers)
    except CheckpointError as error:
        # Nothing was checked, so no selection of rules can make this a pass.
        return CheckpointResult(source=folder.title, ok=False, findings=to_findings(error.faults))
    statistics: dict[str, ModuleStatistics] = {}

    def measure(linear: Linear, layer: Layer) -> None:
        statistics[linear.name] = _statistics(linear.name, layer)

    audit.check_architecture()
    audit.scan(measure if gate.statistics else None)
    faults = [
        fault for fault in (*audit.faults, *(more_checks(audit) if more_checks else ())) if fault.rule in gate.rules
    ]
    verdicts, objections = judge_all(audit, gate.targets, faults)
    findings, model = to_findings(faults + [fault for fault in objections if fault.rule in gate.rules]), audit.model
    return CheckpointResult(
        source=folder.title,
        ok=passes(findings, gate.strict),
        findings=findings,
        layout=model.layout,
        zero_rule=model.zero_rule,
        modules=len(model.linears),
        tensors=len(model.tensors),
        skipped=tuple(audit.skipped),
        verdicts=verdicts,
        statistics=tuple(statistics[name] for name in model.linears if name in statistics),
    )


def judge_all(audit: Audit, targets: Sequence[Target], faults: list[Fault]) -> tuple[tuple[Verdict, ...], list[Fault]]:
    case, errors = Case(audit.model, audit.blueprint, audit.options.headers_only), list(filter(is_error, faults))
    try:
        judged = [judge(case, target, errors) for target in targets]
    except CheckpointError as error:
        return (), list(error.faults)
    return tuple(verdict for verdict, _ in judged), [fault for _, found in judged for fault in found]


def combine(results: Sequence[CheckpointResult]) -> ValidateReport:
    """With several checkpoints, each finding's file is given with its checkpoint."""
    findings = [
        replace(finding, file="/".join(filter(None, (result.source.rstrip("/"), finding.file))))
        if results[1:]
        else finding
        for result in results
        for finding in result.findings
    ]
    return ValidateReport(ok=all(result.ok for result in results), findings=tuple(findings), checkpoints=tuple(results))


def _statistics(name: str, layer: Layer) -> ModuleStatistics:
    magnitudes = magnitude_bits(layer.scales)
    live = magnitudes[magnitudes > 0] if magnitudes.any() else magnitudes
    smallest, largest = (number_from(value, layer.scales.dtype) for value in (live.min(), live.max()))
    counts = np.bincount(sample_codes(layer, 128, 256)[0].ravel())
    shares = counts[counts > 0] / counts.sum()
    return ModuleStatistics(name, smallest, largest, abs(float((shares * np.log2(shares)).sum())) / layer.bits)
