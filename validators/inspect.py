"""What a checkpoint is, and where it runs. And what a rule means."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from gptqkit.formats.architectures import roles
from gptqkit.formats.dtypes import name_of
from gptqkit.formats.faults import CheckpointError
from gptqkit.formats.layer import Spec
from gptqkit.formats.model import Model
from gptqkit.formats.reader import ReadOptions
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.workers import Workers
from gptqkit.validators.audit import Audit
from gptqkit.validators.engines.case import Case
from gptqkit.validators.engines.target import Target
from gptqkit.validators.engines.verdict import Verdict
from gptqkit.validators.findings import Report, passes, rules_named, to_findings
from gptqkit.validators.rules.catalogue import RULES, Rule
from gptqkit.validators.validate import judge_all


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
    """`bits_per_weight` is for the packed modules, with their scales and any zero points."""

    source: str
    layout: str | None = None
    producer: str | None = None
    architecture: str | None = None
    zero_rule: str | None = None
    bytes: int = 0
    weights: int = 0
    bits_per_weight: float | None = None
    groups: tuple[ModuleGroup, ...] = ()
    verdicts: tuple[Verdict, ...] = ()


def inspect_folder(
    folder: Folder, options: ReadOptions, ignored: frozenset[str], targets: Sequence[Target], workers: Workers
) -> InspectReport:
    try:
        audit = Audit(folder, options, workers)
    except CheckpointError as error:
        return InspectReport(ok=False, findings=to_findings(error.faults), source=folder.title)
    audit.check_architecture()
    model, faults = audit.model, [fault for fault in audit.faults if fault.rule not in ignored]
    specs = [linear.spec for linear in model.linears.values()]
    weights, findings = sum(spec.inputs * spec.outputs for spec in specs), to_findings(faults)
    return InspectReport(
        ok=passes(findings),
        findings=findings,
        source=folder.title,
        layout=model.layout,
        producer=str(model.quantization.producer),
        architecture=Case(model, None).architecture or model.model_type or None,
        zero_rule=model.zero_rule,
        bytes=sum(folder.files[name].size for name in model.weight_files),
        weights=weights,
        bits_per_weight=round(8 * sum(spec.packed_bytes for spec in specs) / weights, 3) if weights else None,
        groups=_groups(model),
        verdicts=judge_all(audit, targets, faults)[0],
    )


def _groups(model: Model) -> tuple[ModuleGroup, ...]:
    def settings(spec: Spec) -> tuple[int, int, bool, bool, str]:
        return spec.bits, spec.group_size, spec.symmetric, spec.act_order, name_of(spec.scale_dtype)

    members = defaultdict(list)
    for name, linear in model.linears.items():
        members[settings(linear.spec)].append(name)
    groups = (
        ModuleGroup(tuple(sorted(set(map(roles.wildcard, names)))), len(names), *key) for key, names in members.items()
    )
    return tuple(sorted(groups, key=lambda group: -group.modules))


@dataclass(frozen=True, kw_only=True)
class ExplainReport(Report):
    rules: tuple[Rule, ...]


def explain(rule: str | None = None) -> ExplainReport:
    """The rule with this name, those whose names start with it, or all. Raises CannotRunError if there is none."""
    names = rules_named(rule) if rule else RULES.keys()
    return ExplainReport(ok=True, rules=tuple(entry for name, entry in RULES.items() if name in names))
