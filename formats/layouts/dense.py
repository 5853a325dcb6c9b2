"""Ordinary float weights."""

from gptqkit.formats.architectures import roles
from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.dequantize import dense_blocks
from gptqkit.formats.dtypes import DType
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.base import Layout
from gptqkit.formats.layouts.codec import Codec
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.tensor import ComputedTensor, Tensor


def dense_weight(linear: Linear, dtype: DType, model_type: str) -> Tensor:
    inputs_first = roles.stores_inputs_first(model_type, linear.name)
    sizes = (linear.spec.inputs, linear.spec.outputs)
    file, _ = linear.places("codes") or (None, None)
    shape = sizes if inputs_first else sizes[::-1]
    return ComputedTensor(dtype, shape, file, lambda: dense_blocks(linear.layer(), dtype, inputs_first))


class Dense(Layout):
    """Holds no packed module: the plan turns each into its `dense_weight` first."""

    name = "dense"
    is_packed = False

    def codec(self, module: str, spec: Spec) -> Codec:
        raise ValueError(f"{module} is still packed")

    def quantization_config(self, model: Model) -> Json:
        return {}

    def loaded_by(self, model: Model) -> list[str]:
        return [
            "transformers, and any engine that loads the unquantized model: AutoModelForCausalLM.from_pretrained(DST)."
        ]


DENSE = Dense()
