"""Compare the tensors' sizes with those that config.json gives."""

from collections.abc import Iterator

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.blueprint import Blueprint, Projection, Size
from gptqkit.formats.config import CONFIG
from gptqkit.formats.dtypes import Shape
from gptqkit.formats.faults import Fault
from gptqkit.formats.layouts.rules import CONFIG_TENSOR_MISMATCH, PACKING_MISMATCH
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.tensor import Tensor

_FIX = "Set the field in config.json to the value that the tensors imply, or restore the model's own config."


def check_projection(
    model: Model, name: str, module: Linear | Tensor, projection: Projection, copies: int
) -> Iterator[Fault]:
    """Check the inputs and outputs of a module. Its outputs hold `copies` of what the config counts."""
    if isinstance(module, Linear):
        inputs = module.spec.inputs
        outputs = module.spec.outputs
    elif len(module.shape) != 2:
        message = f"The weight has the shape {list(module.shape)}, and so is not a matrix."
        data = {"shape": module.shape}
        yield Fault(PACKING_MISMATCH, message, module.file, f"{name}.weight", cause="not a matrix", data=data)
        return
    elif roles.stores_inputs_first(model.decoder_type, name):
        inputs, outputs = module.shape
    else:
        outputs, inputs = module.shape

    if inputs != projection.inputs:
        yield _wrong_size(name, module, projection.inputs_from, projection.inputs, inputs)
    if outputs != projection.outputs:
        if outputs % copies:
            copies = 1
        yield _wrong_size(name, module, projection.outputs_from, projection.outputs // copies, outputs // copies)


def _wrong_size(name: str, module: Linear | Tensor, key: str, stated: int, found: int) -> Fault:
    """The fault for one side of a module, in the units of the config's `key`."""
    message = f"`{key}` is {stated} in {CONFIG}, but the tensors imply {found}."
    data = {"stated": stated, "found": found}
    if isinstance(module, Linear):
        return module.fault(CONFIG_TENSOR_MISMATCH, message, fix=_FIX, cause=key, data=data)
    return Fault(CONFIG_TENSOR_MISMATCH, message, module.file, f"{name}.weight", _FIX, cause=key, data=data)


def check_shape(blueprint: Blueprint, name: str, tensor: Tensor, shape: Shape) -> Iterator[Fault]:
    """Check the shape of a tensor that is no projection's weight."""
    if tensor.shape == shape:
        return
    if name in blueprint.transposable and tensor.shape == (shape[0], shape[2], shape[1]):
        return
    message, cause = _wrong_shape(blueprint, name, shape, tensor.shape)
    data = {"stated": shape, "found": tensor.shape}
    yield Fault(CONFIG_TENSOR_MISMATCH, message, tensor.file, name, _FIX, cause=cause, data=data)


def check_packed_table(blueprint: Blueprint, name: str, packed: Linear, shape: Shape) -> Iterator[Fault]:
    """Check a packed embedding. Producers differ on whether its rows are the inputs or the outputs."""
    found = (packed.spec.inputs, packed.spec.outputs)
    if shape in (found, found[::-1]):
        return
    if shape[-1:] == found[:1]:
        found = found[::-1]
    message, cause = _wrong_shape(blueprint, name, shape, found)
    yield packed.fault(CONFIG_TENSOR_MISMATCH, message, fix=_FIX, cause=cause, data={"stated": shape, "found": found})


def _wrong_shape(blueprint: Blueprint, name: str, stated: Shape, found: Shape) -> tuple[str, str]:
    """The message and the cause."""
    if name == blueprint.embedding and found[:1] != stated[:1]:
        return f"`vocab_size` is {stated[0]}, but the tensor is {list(found)}.", "embedding rows"
    return f"The config's sizes give it the shape {list(stated)}, but the tensor is {list(found)}.", "tensor shape"


def wrong_layer_count(stated: Size, found: int, example: str) -> Fault:
    """The fault for layers beyond the config's count. `example` is a name in one of them."""
    message = f"`{stated.source}` is {stated.value} in {CONFIG}, but the tensors imply {found}."
    data = {"stated": stated.value, "found": found}
    return Fault(CONFIG_TENSOR_MISMATCH, message, CONFIG, example, _FIX, cause=stated.source, data=data)
