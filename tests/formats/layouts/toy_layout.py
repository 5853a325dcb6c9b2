"""A whole kernel layout, as an example: 4-bit symmetric codes and scales, each stored with its outputs first.

To add a layout, put a file like this in formats/layouts/ and name it in `_MODULES` in registry.py.
"""

from collections.abc import Mapping

import numpy as np

from gptqkit.formats.dtypes import FLOAT16, INT32, Array
from gptqkit.formats.fields import transposed, word_count
from gptqkit.formats.kernels.reasons import Reason, SpecCheck
from gptqkit.formats.layer import Layer, Spec
from gptqkit.formats.layouts.codec import KernelCodec, Outline
from gptqkit.formats.layouts.prepacked import Prepacked
from gptqkit.formats.model import Model


class ToyCodec(KernelCodec):
    """codes int32 [N, K/8]; fp16 scales [N, G]. The base class takes care of act-order."""

    scale_dtypes = (FLOAT16,)

    def refusals(self, spec: Spec) -> list[Reason]:
        return SpecCheck(spec).bits(4).symmetric().whole_groups().multiples(inputs=8).scales(self.scale_dtypes).reasons

    def sorted_outline(self, spec: Spec) -> Outline:
        return {
            "codes": (INT32, (spec.outputs, word_count(spec.inputs, spec.bits))),
            "scales": (FLOAT16, (spec.outputs, spec.groups)),
        }

    def pack_sorted(self, layer: Layer, spec: Spec) -> dict[str, Array]:
        return {"codes": transposed(layer.codes).view(np.int32), "scales": transposed(layer.scales)}

    def unpack_scales(self, parts: Mapping[str, Array], spec: Spec) -> tuple[Array, Array | None]:
        return transposed(parts["scales"]), None

    def unpack_sorted(self, codes: Array, spec: Spec) -> Array:
        return transposed(codes).view(np.uint32)


class Toy(Prepacked):
    """The base class recognises it, reads it, and writes its config."""

    name = "toy"
    kernel_codecs = (ToyCodec(name="toy", stem="toy"),)

    def loaded_by(self, model: Model) -> list[str]:
        return ["No engine: it is an example."]


LAYOUTS = (Toy(),)
