"""The experts of a family that publishes them stacked, and whose quantizers take them apart."""

from gptqkit.formats.architectures.blueprint import Mlp, Size
from gptqkit.formats.architectures.builder import Builder
from gptqkit.formats.architectures.family import ExpertNames, Stacking

GATE_UP = "gate_up_proj"
DOWN = "down_proj"
BIAS_SUFFIX = "_bias"


def expert_width(model: Builder, key: str) -> Size:
    """The experts' width. Padding may change it only if no layer has them stacked, since it pads no stack."""
    width = model.size(key)
    if any(name.endswith(f".experts.{GATE_UP}") for name in model.stored):
        return width._replace(key=None)
    return width


def experts(model: Builder, block: str, stacking: Stacking, count: int, width: Size, up_is_linear: bool = True) -> None:
    """A layer's experts, in the form that the checkpoint has them. With none stored, they are called for stacked."""
    for names in stacking.names_apart:
        apart = [names.numbered(block, number) for number in range(count)]
        if any(expert.down in model.stored or expert.feeders[0] in model.stored for expert in apart):
            for expert in apart:
                _expert(model, expert, width, stacking.biases, up_is_linear)
            return
    _stack(model, f"{block}.{GATE_UP}", stacking, count, model.hidden.value, 2 * width.value)
    _stack(model, f"{block}.{DOWN}", stacking, count, width.value, model.hidden.value)


def _expert(model: Builder, names: ExpertNames, width: Size, bias: bool, up_is_linear: bool) -> None:
    model.projection(names.down, width, model.hidden, bias)
    if len(names.feeders) == 1:
        # Its gate and up outputs may alternate, which no rewrite of hidden channels follows.
        model.projection(names.feeders[0], model.hidden, Size(2 * width.value, width.source), bias)
        return
    for feeder in names.feeders:
        model.projection(feeder, model.hidden, width, bias)
    model.blueprint.mlps.append(Mlp(names.feeders, names.down, width.value, width.key, up_is_linear=up_is_linear))


def _stack(model: Builder, name: str, stacking: Stacking, count: int, inputs: int, outputs: int) -> None:
    if stacking.inputs_first:
        model.tensor(name, count, inputs, outputs)
    else:
        model.tensor(name, count, outputs, inputs)
    if stacking.biases:
        model.tensor(name + BIAS_SUFFIX, count, outputs)
