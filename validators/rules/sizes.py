"""Compare the tensors' sizes with those that config.json gives."""

from collections.abc import Iterator

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.blueprint import Blueprint, Projection
from gptqkit.formats.config import CONFIG
from gptqkit.formats.dtypes import Shape
from gptqkit.formats.faults import Fault
from gptqkit.formats.layouts.rules import CONFIG_TENSOR_MISMATCH, PACKING_MISMATCH
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.tensor import Tensor

_FIX = "Set the field in config.json to the value that the tensors imply, or restore the model's own config."


def check_projection(model: Model, name: str, module: Linear | Tensor, projection: Projection) -> Iterator[Fault]:
    """Check the inputs and outputs of a packed or dense module."""
    if isinstance(module, Linear):
        inputs = module.spec.inputs
        outputs = module.spec.outputs
    elif len(module.shape) != 2:
        message = f"Its shape is {list(module.shape)}, not a matrix's."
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
        yield _wrong_size(name, module, projection.outputs_from, projection.outputs, outputs)


def _wrong_size(name: str, module: Linear | Tensor, key: str, stated: int, found: int) -> Fault:
    """The fault for one side of a module, in the units of the config's `key`."""
    if key != "hidden_size":
        # A fused gate_up_proj has two outputs for each channel that the key counts.
        copies = roles.copies_in(name)
        stated //= copies
        found //= copies
    message = f"`{key}` is {stated} in {CONFIG}, but the tensors imply {found}."
    data = {"stated": stated, "found": found}
    if isinstance(module, Linear):
        return module.fault(CONFIG_TENSOR_MISMATCH, message, fix=_FIX, cause=key, data=data)
    return Fault(CONFIG_TENSOR_MISMATCH, message, module.file, f"{name}.weight", _FIX, cause=key, data=data)


def check_shape(blueprint: Blueprint, name: str, tensor: Tensor, shape: Shape) -> Iterator[Fault]:
    """Check the shape of a tensor that is no projection's weight."""
    if tensor.shape == shape:
        return
    rows_differ = tensor.shape[:1] != shape[:1]
    if name == blueprint.embedding and rows_differ:
        message = f"`vocab_size` is {shape[0]}, but the tensor is {list(tensor.shape)}."
        cause = "embedding rows"
    else:
        message = f"The config's sizes give it the shape {list(shape)}, but the tensor is {list(tensor.shape)}."
        cause = "tensor shape"
    data = {"stated": shape, "found": tensor.shape}
    yield Fault(CONFIG_TENSOR_MISMATCH, message, tensor.file, name, _FIX, cause=cause, data=data)


def wrong_layer_count(stated: int, found: int, example: str) -> Fault:
    """The fault for layers beyond the config's count. `example` is a name in one of them."""
    message = f"`num_hidden_layers` is {stated} in {CONFIG}, but the tensors imply {found}."
    data = {"stated": stated, "found": found}
    return Fault(CONFIG_TENSOR_MISMATCH, message, CONFIG, example, _FIX, cause="num_hidden_layers", data=data)
