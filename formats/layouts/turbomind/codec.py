"""One TurboMind matrix: codes int32 [K, N/8] packed along N; fp16 scales and fp16 zero points, both [K/128, N]."""

from collections.abc import Mapping

import numpy as np

from gptqkit.formats.dtypes import FLOAT16, INT32, Array, raw_bits
from gptqkit.formats.kernels.reasons import Reason, SpecCheck
from gptqkit.formats.layer import Groups, Layer, Spec, in_order
from gptqkit.formats.layouts.along_outputs import pack_along_outputs, unpack_along_outputs
from gptqkit.formats.layouts.codec import Codec, DecodeError, Outline
from gptqkit.formats.layouts.rules import WORKSPACE_INVALID

GROUP_SIZE = 128
_EIGHT = 0x4800  # as fp16


class TurboMindCodec(Codec):
    name = "turbomind"
    suffixes = {"codes": "qweight", "scales": "scales", "zeros": "zeros"}
    scale_dtypes = (FLOAT16,)

    def refusals(self, spec: Spec) -> list[Reason]:
        return (
            SpecCheck(spec)
            .bits(4)
            .in_order()
            .group_size(GROUP_SIZE)
            .whole_groups()
            .multiples(outputs=8)
            .scales()
            .reasons
        )

    def outline(self, spec: Spec) -> Outline:
        groups = (FLOAT16, (spec.groups, spec.outputs))
        return {"codes": (INT32, (spec.inputs, spec.outputs // 8)), "scales": groups, "zeros": groups}

    def pack(self, layer: Layer, spec: Spec) -> dict[str, Array]:
        zeros = (
            np.full(layer.scales.shape, 8, FLOAT16)
            if layer.zeros is None
            else np.arange(17, dtype=FLOAT16)[layer.zeros]
        )
        return {"codes": pack_along_outputs(layer.codes, 4).view(np.int32), "scales": layer.scales, "zeros": zeros}

    def unpack_groups(self, parts: Mapping[str, Array], spec: Spec) -> Groups:
        zeros = None
        if (raw_bits(parts["zeros"]) != _EIGHT).any():
            numbers = parts["zeros"].astype(np.float32)
            wrong = np.argwhere(~np.isin(numbers, np.arange(17)))
            if len(wrong):
                message = (
                    f"The zero point at {wrong[0].tolist()} is {numbers[tuple(wrong[0])]}, not a whole number up to 16."
                )
                raise DecodeError(WORKSPACE_INVALID, "zeros", message)
            zeros = numbers.astype(np.int16)
        return Groups(parts["scales"], zeros, in_order(spec.inputs, GROUP_SIZE))

    def unpack_codes(self, parts: Mapping[str, Array], spec: Spec) -> Array:
        return unpack_along_outputs(parts["codes"], 4)


CODEC = TurboMindCodec()


def matrix_spec(inputs: int, outputs: int) -> Spec:
    return Spec(4, inputs, outputs, GROUP_SIZE, FLOAT16)
