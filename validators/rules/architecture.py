"""Walk the tensors that the architecture calls for, and hand each to the checks of its topic."""

from collections.abc import Iterator

from gptqkit.formats.architectures.blueprint import Blueprint
from gptqkit.formats.faults import Fault
from gptqkit.formats.model import Model
from gptqkit.validators.rules import biases, head, sizes
from gptqkit.validators.rules.inventory import Inventory
from gptqkit.validators.rules.subject import Subject


def check_architecture(subject: Subject) -> Iterator[Fault]:
    """Check that the checkpoint has the architecture's tensors, in the config's sizes, and no others."""
    subject = subject.standard
    blueprint = subject.blueprint
    if blueprint is None:
        return
    inventory = Inventory(subject.model, blueprint)
    yield from _check_projections(subject, blueprint, inventory)
    yield from _check_other_tensors(subject.model, blueprint, inventory)
    yield from head.check_tie(subject, blueprint)
    yield from inventory.unexpected()


def _check_projections(subject: Subject, blueprint: Blueprint, inventory: Inventory) -> Iterator[Fault]:
    model = subject.model
    copies = {feeder: mlp.copies for mlp in blueprint.mlps if mlp.copies > 1 for feeder in mlp.feeders}
    for name, projection in blueprint.projections.items():
        module = model.module(name)
        if module is not None:
            yield from sizes.check_projection(model, name, module, projection, copies.get(name, 1))
            if f"{name}.bias" not in blueprint.optional:
                yield from biases.check_bias(subject, name, projection)
        # An unreadable module has its own fault, and an absent head may be tied.
        elif name not in model.unreadable and name != blueprint.head:
            yield from inventory.missing(name)


def _check_other_tensors(model: Model, blueprint: Blueprint, inventory: Inventory) -> Iterator[Fault]:
    for name, shape in blueprint.tensors.items():
        tensor = model.tensors.get(name)
        if tensor is not None:
            yield from sizes.check_shape(blueprint, name, tensor, shape)
        elif packed := model.linears.get(name.removesuffix(".weight")):
            yield from sizes.check_packed_table(blueprint, name, packed, shape)
        elif name.removesuffix(".weight") not in model.unreadable:
            yield from inventory.missing(name)


CHECKS = (check_architecture,)
