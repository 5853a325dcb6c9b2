"""Ordinary float weights."""

from collections.abc import Iterator

from gptqkit.formats.architectures import roles
from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.dequantize import dense_blocks
from gptqkit.formats.dtypes import Array, DType
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.base import Layout
from gptqkit.formats.layouts.codec import Codec
from gptqkit.formats.layouts.packed_embedding import has_tokens_as_inputs
from gptqkit.formats.layouts.reading import Contents, Signs, StoredCheckpoint
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.tensor import ComputedTensor, Tensor


def dense_weight(linear: Linear, dtype: DType, model_type: str) -> Tensor:
    """A packed module's `weight`, as the family's float model stores it."""
    return _dequantized(linear, dtype, roles.stores_inputs_first(model_type, linear.name))


def dense_weight_in(model: Model, module: str, dtype: DType) -> Tensor:
    """As `dense_weight`, for a module that may be an embedding."""
    linear = model.linears[module]
    if has_tokens_as_inputs(model, module):
        return _dequantized(linear, dtype, inputs_first=True)
    return dense_weight(linear, dtype, model.decoder_type)


def _dequantized(linear: Linear, dtype: DType, inputs_first: bool) -> Tensor:
    spec = linear.spec
    shape = (spec.inputs, spec.outputs) if inputs_first else (spec.outputs, spec.inputs)

    def blocks() -> Iterator[Array]:
        return dense_blocks(linear.layer(), dtype, inputs_first)

    return ComputedTensor(dtype, shape, linear.file, blocks, held=spec.packed_bytes)


class Dense(Layout):
    """Holds no packed module: the plan turns each into its `dense_weight` first."""

    name = "dense"
    is_packed = False

    def recognises(self, signs: Signs) -> bool:
        return signs.is_bare

    def read(self, stored: StoredCheckpoint) -> Contents:
        return Contents(self, linears={}, tensors=dict(stored.weights.tensors))

    def codec(self, module: str, spec: Spec) -> Codec:
        raise ValueError(f"{module} is still packed")

    def quantization_config(self, model: Model) -> Json:
        return {}

    def loaded_by(self, model: Model) -> list[str]:
        return ["transformers, and any engine that loads the unquantized model, as in `vllm serve DST`."]


DENSE = Dense()
LAYOUTS = (DENSE,)
