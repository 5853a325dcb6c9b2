"""Ask the targets' engines about the source, and about a plan's output before any of it is written."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gptqkit.converter.plan import Plan
from gptqkit.converter.source import AuditedSource
from gptqkit.formats.config import CONFIG
from gptqkit.formats.faults import Fault, errors_among
from gptqkit.formats.layouts.base import Encoding, Layout
from gptqkit.formats.model import Model
from gptqkit.formats.quantization_config import QuantizationConfig
from gptqkit.formats.quantization_keys import normalise
from gptqkit.validators.engines.records import Verdict
from gptqkit.validators.engines.summary import ModelSummary
from gptqkit.validators.engines.target import Target
from gptqkit.validators.engines.verdict import judge

NO_REWRITE = "No exact rewrite avoids this. Try another engine, version, GPU or TP size."


class Judgement(NamedTuple):
    """Each target's verdict, in their order, and the faults behind them all."""

    verdicts: tuple[Verdict, ...]
    faults: tuple[Fault, ...]


def judge_each(
    summary: ModelSummary, targets: Sequence[Target], errors: Sequence[Fault] = (), planned: Encoding | None = None
) -> Judgement:
    """Ask every target about one model."""
    verdicts = []
    faults: list[Fault] = []
    for target in targets:
        verdict, found = judge(summary, target, errors, planned)
        verdicts.append(verdict)
        faults += found
    return Judgement(tuple(verdicts), tuple(faults))


def judge_source(source: AuditedSource, targets: Sequence[Target]) -> Judgement:
    """Ask every target about the source as it is."""
    return judge_each(source.audit.summary, targets, errors_among(source.watcher.faults))


def with_verdicts(plan: Plan) -> Plan:
    """The plan with each of its engines' verdicts on its whole output."""
    summary = ModelSummary(as_written(plan.draft.model, plan.layout), plan.draft.blueprint)
    # Only a dry load looks at the files, and outlining a large model's takes time.
    planned = None
    if any(target.python for target in plan.targets):
        planned = plan.layout.encode(plan.draft.model, max(target.tp for target in plan.targets))
    verdicts, found = judge_each(summary, plan.targets, planned=planned)
    faults = list(plan.faults)
    for fault in found:
        if fault.is_error:
            # Its own fix would be to convert, which is what has just failed.
            faults.append(replace(fault, fatal=True, fix=NO_REWRITE))
        else:
            faults.append(fault)
    return replace(plan, verdicts=verdicts, faults=tuple(faults))


def as_written(model: Model, layout: Layout) -> Model:
    """The model as a reader would find it once written."""
    settings = layout.quantization_config(model)
    copies = {CONFIG: settings} if settings else {}
    quantization = QuantizationConfig(normalise(settings, CONFIG), copies, model.quantization.producer)
    weight_files = {"model.safetensors": {"format": "pt"}}
    return replace(
        model, layout=layout, quantization=quantization, weight_files=weight_files, faults=[], zero_rule=None
    )
