"""The faults that a checkpoint's structure shows: errors where the evidence is firm, and otherwise a warning."""

from gptqkit.formats.config import CONFIG
from gptqkit.formats.dtypes import Shape
from gptqkit.formats.faults import Fault
from gptqkit.formats.layouts.rules import CONFIG_TENSOR_MISMATCH, MISSING_TENSOR
from gptqkit.formats.rule import Rule, Topic
from gptqkit.validators.rules.structure.declared import Count

LAYER_IRREGULAR = Rule(
    "layer-irregular",
    "warning",
    Topic.ARCHITECTURE,
    explanation=(
        "In an architecture that gptqkit does not know, a layer or a tower departs from the others or from the config."
        " That is likely to be damage, but may be by design."
    ),
    why=(
        "Without a description of the architecture, gptqkit can only compare the model's layers with each other. Most"
        " models repeat one layer, so an odd one suggests a lost or damaged tensor. Some models vary their layers on"
        " purpose, which is why this is a warning."
    ),
    example="In a model of an unknown type, layer 1 has a bias, and layer 0, which is otherwise like it, has none.",
    fix="Compare the tensor names and shapes with those of the base model.",
)

_RESTORE = "Check that config.json belongs to these weights, and compare them with the base model's."


def absent(name: str, evidence: str, cause: str, firm: bool = True) -> Fault:
    """The fault for a layer, an expert or a tensor that no file has. `evidence` says why one should."""
    rule = MISSING_TENSOR if firm else LAYER_IRREGULAR
    return Fault(rule, f"No file has the tensor or layer, though {evidence}.", tensor=name, cause=cause)


def miscounted(name: str, stated: Count, found: int, firm: bool = True) -> Fault:
    """The fault for a setting that the tensors contradict."""
    rule = CONFIG_TENSOR_MISMATCH if firm else LAYER_IRREGULAR
    message = f"`{stated.key}` gives {stated.value} in {CONFIG}, but the tensors imply {found}."
    data = {"stated": stated.value, "found": found}
    return Fault(rule, message, CONFIG, name, _RESTORE, cause=stated.key, data=data)


def misshapen(name: str, found: Shape, usual: Shape, others: str, firm: bool = True) -> Fault:
    """The fault for a tensor whose shape is not that of its like."""
    rule = CONFIG_TENSOR_MISMATCH if firm else LAYER_IRREGULAR
    message = f"The tensor's shape is {list(found)}, but {list(usual)} in {others}."
    data = {"usual": usual, "found": found}
    return Fault(rule, message, tensor=name, fix=_RESTORE, cause="unlike the others", data=data)
