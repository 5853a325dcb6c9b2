"""Ask the target's engine about a plan's output, before any of it is written."""

from dataclasses import replace

from gptqkit.converter.plan import Plan
from gptqkit.formats.config import CONFIG
from gptqkit.formats.layouts.base import Layout
from gptqkit.formats.model import Model
from gptqkit.formats.quantization_config import QuantizationConfig
from gptqkit.formats.quantization_keys import normalise
from gptqkit.validators.engines.summary import ModelSummary
from gptqkit.validators.engines.target import Target
from gptqkit.validators.engines.verdict import judge

NO_REWRITE = "No exact rewrite avoids this. Try another engine, version, GPU or TP size, or `--to dense`."


def with_verdict(plan: Plan, target: Target) -> Plan:
    """The plan with the engine's verdict on its whole output."""
    summary = ModelSummary(as_written(plan.draft.model, plan.layout), plan.draft.blueprint)
    # Only a dry load looks at the files, and outlining a large model's takes time.
    planned = plan.layout.encode(plan.draft.model, target.tp) if target.python else None
    verdict, found = judge(summary, target, planned=planned)
    faults = list(plan.faults)
    for fault in found:
        if fault.is_error:
            # Its own fix would be to convert, which is what has just failed.
            faults.append(replace(fault, fatal=True, fix=NO_REWRITE))
        else:
            faults.append(fault)
    return replace(plan, verdict=verdict, faults=tuple(faults))


def as_written(model: Model, layout: Layout) -> Model:
    """The model as a reader would find it once written."""
    settings = layout.quantization_config(model)
    copies = {CONFIG: settings} if settings else {}
    quantization = QuantizationConfig(normalise(settings, CONFIG), copies, model.quantization.producer)
    weight_files = {"model.safetensors": {"format": "pt"}}
    return replace(
        model, layout=layout, quantization=quantization, weight_files=weight_files, faults=[], zero_rule=None
    )
