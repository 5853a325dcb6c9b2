"""Refuse an output that would carry a tensor to a loader which does not read it as the source's does."""

from collections.abc import Iterator, Sequence

from gptqkit.converter.plan import Plan
from gptqkit.formats.architectures.table import blueprint_of
from gptqkit.formats.faults import Fault
from gptqkit.formats.layouts.base import Layout, QuantMethod
from gptqkit.formats.layouts.rules import LAYOUT_UNSUPPORTED
from gptqkit.formats.loader_tensors import activation_scales, applied_activation_scales, loader_tensors
from gptqkit.formats.model import Model
from gptqkit.validators.engines.registry import profile_of
from gptqkit.validators.engines.target import Target, names_of


def applies_activation_scales(goal: Layout | Sequence[Target]) -> bool:
    """Whether an output for this layout, or for these engines, can keep AWQ's activation scales."""
    if isinstance(goal, Layout):
        return goal.method is QuantMethod.AWQ
    return all(profile_of(target.engine).applies_activation_scales for target in goal)


def stranded_tensors(source: Model, plan: Plan) -> Iterator[Fault]:
    """A fault for each tensor that only some loaders apply, and that the plan would leave with another loader."""
    output = plan.draft.model
    same_method = plan.layout.method is source.layout.method
    applied = set(applied_activation_scales(source).values())
    unpacked = tuple(f"{module}." for module in source.linears if f"{module}.weight" in output.tensors)
    for name in loader_tensors(source, blueprint_of(source)):
        if name in applied:
            keeps_its_meaning = same_method and applies_activation_scales(plan.targets or plan.layout)
            if name in output.tensors and not keeps_its_meaning:
                yield _not_absorbed(source, name, plan)
        elif not same_method and not _was_dropped(source, output, name):
            yield _not_understood(source, name, f"a loader of the {plan.layout.name} layout")
        elif name.startswith(unpacked):
            yield _not_understood(source, name, "the loader of a module that is stored dense")


def _was_dropped(source: Model, output: Model, name: str) -> bool:
    """Whether it held activation scales of all ones. Any other tensor that is gone was only renamed."""
    return name in activation_scales(source).values() and name not in output.tensors


def _not_absorbed(source: Model, name: str, plan: Plan) -> Fault:
    unable = [target for target in plan.targets if not applies_activation_scales([target])]
    reader = names_of(unable or plan.targets) or f"a loader of the {plan.layout.name} layout"
    message = f"The MLP's activation is divided by these scales, which {reader} would not do."
    if plan.layout.is_packed:
        message += " The packed down projection cannot absorb them exactly."
        fix = "Use `--to dense`, which absorbs them with one rounding, or keep them with `--to awq`, for transformers."
    else:
        message += " Some are zero or not finite, so they cannot be absorbed."
        fix = "Quantize the model again."
    file = source.tensors[name].file
    return Fault(LAYOUT_UNSUPPORTED, message, file, name, fix=fix, fatal=True, cause="activation scales")


def _not_understood(source: Model, name: str, reader: str) -> Fault:
    message = f"The tensor has no known use in its packed module or MLP, and {reader} may treat it differently."
    fix = "Keep it with `--to` a layout of the source's `quant_method`. If no loader uses it, remove it first."
    file = source.tensors[name].file
    return Fault(LAYOUT_UNSUPPORTED, message, file, name, fix=fix, fatal=True, cause="tensor of one loader")
