"""Check that the modules which engines join into one layer are packed alike."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gptqkit.formats.architectures import roles
from gptqkit.formats.faults import Fault
from gptqkit.formats.layouts.dense_modules import dense_modules
from gptqkit.formats.layouts.rules import G_IDX_INVALID
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.rule import FIX_FOR_ENGINE, Cure, Rule, Topic
from gptqkit.validators.rules.subject import Subject

FUSED_MIXED = Rule(
    "fused-mixed",
    "warning",
    Topic.PACKED_VALUES,
    explanation=(
        "Modules that engines join into one layer are not quantized alike: they differ in bits, group size or order of"
        " rows, or only some are quantized."
    ),
    why=(
        "For speed, engines join q_proj, k_proj and v_proj into one matrix, and gate_proj and up_proj into another."
        " The joined matrix has one bit width, one group size and one order of rows. If its parts differ, the engine"
        " stops with a shape error, or reads one part with another's settings."
    ),
    example="To save accuracy, up_proj is quantized at 8 bits while gate_proj stays at 4.",
    fix=FIX_FOR_ENGINE,
    cured_by=Cure.CONVERSION_FOR_AN_ENGINE,
)
EXPERT_UNQUANTIZED = Rule(
    "expert-unquantized",
    "warning",
    Topic.ARCHITECTURE,
    explanation="In a mixture-of-experts layer, some experts are quantized and others are not.",
    why=(
        "Engines stack all the experts of a layer into one tensor and run them with one kernel, so all must be stored"
        " alike. A quantizer needs sample inputs for each expert, and may leave as floats one that no sample reached."
        " The engine then fails to load the layer."
    ),
    example=(
        "The calibration text never sends a token to expert 5 of layer 0. It is saved in float16, and the other seven"
        " at 4 bits."
    ),
    fix=FIX_FOR_ENGINE,
    cured_by=Cure.CONVERSION_FOR_AN_ENGINE,
)

# These producers order a module's rows by its input alone, which the parts of a fused layer share.
_PRODUCERS_THAT_ORDER_BY_INPUT = ("gptqmodel", "auto-gptq")
# Two runs of a quantizer on one input may order near-ties differently, but no greater share of the rows.
_NEAR_TIES_SHARE = 0.25


class OrderClash(NamedTuple):
    """A module whose g_idx is not that of the first part of its fused layer."""

    linear: Linear
    first: Linear


def fused_layers(model: Model) -> dict[str, list[str]]:
    """The modules behind each layer that some engine makes of several, packed or dense."""
    layers = roles.group_by_served_name([*model.linears, *dense_modules(model)])
    return {
        served: members
        for served, members in layers.items()
        if len(members) > 1 and not roles.stays_apart(model.config.text.model_type, served)
    }


def check_fused_packing(subject: Subject) -> Iterator[Fault]:
    """Check that the parts of each fused layer are all packed or all dense, with one bit width and group size."""
    model = subject.model
    for served, members in fused_layers(model).items():
        packed = [model.linears[name] for name in members if name in model.linears]
        if not packed:
            continue
        if len(packed) < len(members):
            yield from _dense_parts(model, served, members)
        first = packed[0]
        for linear in packed[1:]:
            if linear.spec.bits != first.spec.bits or linear.spec.group_size != first.spec.group_size:
                yield _packed_differently(linear, first)


def _dense_parts(model: Model, served: str, members: list[str]) -> Iterator[Fault]:
    rule = EXPERT_UNQUANTIZED if roles.expert_of(members[0]) else FUSED_MIXED
    message = f"The module is dense, but engines fuse it into {served}, whose other parts are packed."
    for module in members:
        if module not in model.linears:
            name = f"{module}.weight"
            yield Fault(rule, message, model.tensors[name].file, name, cause="partly dense", data={"served": served})


def _packed_differently(linear: Linear, first: Linear) -> Fault:
    own, other = (f"{spec.bits} bits and a group size of {spec.group_size}" for spec in (linear.spec, first.spec))
    message = f"The module has {own}, but engines fuse it with {first.name}, which has {other}."
    data = {"bits": linear.spec.bits, "group_size": linear.spec.group_size, "unlike": first.name}
    return linear.fault(FUSED_MIXED, message, cause="bits or group size", data=data)


def check_fused_order(subject: Subject) -> Iterator[Fault]:
    """Check that the parts of each fused layer share a g_idx. If their producer gave them one, a clash is damage."""
    model = subject.model
    for linear, first in orders_disagree(model):
        share = float(np.mean(linear.groups().g_idx != first.groups().g_idx))
        damaged = _was_written_with_shared_order(model, linear.name) and share > _NEAR_TIES_SHARE
        rule = G_IDX_INVALID if damaged else FUSED_MIXED
        message = f"g_idx differs from {first.name}'s in {share:.0%} of the rows, though the two share an input."
        data = {"unlike": first.name, "share": share}
        yield linear.fault(rule, message, "g_idx", cause="order not shared", data=data)


def _was_written_with_shared_order(model: Model, module: str) -> bool:
    # The parts of the other fused layers may be quantized in separate runs, on other inputs.
    if roles.fusion_of(roles.fused_name(module)) is not roles.Fusion.COMMON:
        return False
    # A conversion keeps the producer's name, and may have reordered rows since.
    quantization = model.quantization
    return quantization.producer.name in _PRODUCERS_THAT_ORDER_BY_INPUT and not quantization.written_by_us


def orders_disagree(model: Model) -> Iterator[OrderClash]:
    """Find the parts of fused layers that have the same inputs and group size, and another g_idx."""
    if all(linear.order is None for linear in model.linears.values()):
        return
    first_parts: dict[tuple[str, int], Linear] = {}
    for name, linear in model.linears.items():
        fused = roles.fused_name(name)
        first = first_parts.setdefault((fused, linear.spec.group_size), linear)
        clashes = linear.order != first.order and linear.spec.inputs == first.spec.inputs
        if clashes and not roles.stays_apart(model.config.text.model_type, fused):
            yield OrderClash(linear, first)


CHECKS = (check_fused_packing, check_fused_order)
