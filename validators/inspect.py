"""`inspect`: what a checkpoint is, and where it runs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from gptqkit.formats.architectures import roles
from gptqkit.formats.dtypes import name_of
from gptqkit.formats.faults import CheckpointError
from gptqkit.formats.model import Model
from gptqkit.formats.sources.resolve import Source, is_remote, resolve
from gptqkit.formats.workers import Workers
from gptqkit.validators.arguments import read_options, system_errors
from gptqkit.validators.audit import Audit, audit_folder
from gptqkit.validators.engines.choice import parse_target
from gptqkit.validators.engines.fixes import judge_and_advise
from gptqkit.validators.engines.records import Verdict
from gptqkit.validators.engines.registry import ENGINES
from gptqkit.validators.engines.target import EngineOptions, Target
from gptqkit.validators.findings import Policy, Report, passes, rules_named, to_findings
from gptqkit.validators.pasting import with_real_paths
from gptqkit.validators.workable import with_workable_fixes


@dataclass(frozen=True)
class ModuleGroup:
    """Modules whose tensors show the same settings. `names` has `*` for every number."""

    names: tuple[str, ...]
    modules: int
    bits: int
    group_size: int
    symmetric: bool
    act_order: bool
    scale_dtype: str


@dataclass(frozen=True, kw_only=True)
class InspectReport(Report):
    """The result of `inspect`. `bits_per_weight` is for the packed modules, with their scales and zero points."""

    source: str
    layout: str | None = None
    producer: str | None = None
    architecture: str | None = None
    zero_rule: str | None = None
    ambiguous_zero_points: int = 0  # how many the zero rule decides
    bytes: int = 0
    weights: int = 0
    bits_per_weight: float | None = None
    groups: tuple[ModuleGroup, ...] = ()
    verdicts: tuple[Verdict, ...] = ()


def inspect(
    source: Source,
    *,
    gpu: str | None = None,
    tp: int | None = None,
    expert_parallel: bool = False,
    ignore: Iterable[str] = (),
    zero_rule: str | None = None,
    zero_format: str | None = None,
    revision: str | None = None,
    progress: bool = False,
) -> InspectReport:
    """Say what a checkpoint is and which engines serve it. It reads no codes, and on the Hub only headers."""
    options = read_options(zero_rule, zero_format)
    policy = Policy(ignored=rules_named(ignore))
    engine_options = EngineOptions(expert_parallel=expert_parallel)
    targets = [parse_target(engine, gpu, tp, engine_options) for engine in ENGINES]
    with system_errors():
        folder = resolve(source, revision, headers_only=True)
        options = replace(options, headers_only=is_remote(folder))
        try:
            audit = audit_folder(folder, options, Workers(progress=progress))
        except CheckpointError as error:
            findings = to_findings(with_real_paths(error.faults, folder))
            return InspectReport(ok=False, findings=findings, source=folder.title)
        return _describe(audit, policy, targets)


def _describe(audit: Audit, policy: Policy, targets: Sequence[Target]) -> InspectReport:
    model = audit.model
    faults = with_workable_fixes(policy.apply(audit.faults), audit, audit.faults, policy)
    findings = to_findings(with_real_paths(faults, model.folder))
    verdicts, _ = judge_and_advise(audit, targets, audit.faults, policy)
    specs = [linear.spec for linear in model.linears.values()]
    weights = sum(spec.inputs * spec.outputs for spec in specs)
    packed_bits = 8 * sum(spec.packed_bytes for spec in specs)
    return InspectReport(
        ok=passes(findings),
        findings=findings,
        source=model.folder.title,
        layout=model.layout.name,
        producer=str(model.quantization.producer),
        architecture=model.config.architecture or model.model_type or None,
        zero_rule=model.zero_rule,
        ambiguous_zero_points=audit.ambiguous_zero_points,
        bytes=model.weight_bytes,
        weights=weights,
        bits_per_weight=round(packed_bits / weights, 3) if weights else None,
        groups=_group_modules(model),
        verdicts=verdicts,
    )


def _group_modules(model: Model) -> tuple[ModuleGroup, ...]:
    """Group the packed modules by their settings, the largest group first."""
    by_settings = defaultdict(list)
    for name, linear in model.linears.items():
        spec = linear.spec
        by_settings[spec.bits, spec.group_size, spec.symmetric, spec.act_order, name_of(spec.scale_dtype)].append(name)
    groups = []
    for settings, names in by_settings.items():
        patterns = sorted({roles.wildcard(name) for name in names})
        groups.append(ModuleGroup(tuple(patterns), len(names), *settings))
    return tuple(sorted(groups, key=lambda group: -group.modules))
