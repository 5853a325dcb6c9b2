"""One TurboMind matrix: codes int32 [K, N/8] packed along N; fp16 scales and fp16 zero points, both [K/128, N]."""

from collections.abc import Mapping

import numpy as np

from gptqkit.formats.dtypes import FLOAT16, INT32, Array, raw_bits
from gptqkit.formats.kernels.reasons import Reason, SpecCheck
from gptqkit.formats.layer import Groups, Layer, Spec, in_order
from gptqkit.formats.layouts.along_outputs import pack_along_outputs, unpack_along_outputs
from gptqkit.formats.layouts.codec import Codec, DecodeError, Outline
from gptqkit.formats.layouts.rules import WORKSPACE_INVALID
from gptqkit.formats.layouts.strips import Axis

BITS = 4
CODES_PER_WORD = 8
GROUP_SIZE = 128
_MIDPOINT = 8
_MIDPOINT_AS_FLOAT16 = 0x4800
# A float can hold 16 too, which an unwrapped v1 field gives.
_ZERO_POINTS = np.arange(17, dtype=FLOAT16)


class TurboMindCodec(Codec):
    """One rank's share of a matrix."""

    name = "turbomind"
    suffixes = {"codes": "qweight", "scales": "scales", "zeros": "zeros"}
    scale_dtypes = (FLOAT16,)
    axis = Axis.INPUTS

    def refusals(self, spec: Spec) -> list[Reason]:
        check = SpecCheck(spec).bits(BITS).in_order().group_size(GROUP_SIZE).whole_groups()
        return check.multiples(outputs=CODES_PER_WORD).scales().reasons

    def outline(self, spec: Spec) -> Outline:
        return {
            "codes": (INT32, (spec.inputs, spec.outputs // CODES_PER_WORD)),
            "scales": (FLOAT16, (spec.groups, spec.outputs)),
            "zeros": (FLOAT16, (spec.groups, spec.outputs)),
        }

    def pack(self, layer: Layer, spec: Spec) -> dict[str, Array]:
        zeros = _float_zero_points(layer)
        return {"codes": pack_along_outputs(layer.codes, BITS).view(np.int32), "scales": layer.scales, "zeros": zeros}

    def unpack_groups(self, parts: Mapping[str, Array], spec: Spec) -> Groups:
        return Groups(parts["scales"], _whole_zero_points(parts["zeros"]), in_order(spec.inputs, GROUP_SIZE))

    def unpack_codes(self, parts: Mapping[str, Array], spec: Spec) -> Array:
        return unpack_along_outputs(parts["codes"], BITS)


def _float_zero_points(layer: Layer) -> Array:
    if layer.zeros is None:
        return np.full(layer.scales.shape, _MIDPOINT, FLOAT16)
    return np.asarray(_ZERO_POINTS[layer.zeros])  # a look-up is quicker than NumPy's cast


def _whole_zero_points(stored: Array) -> Array | None:
    """The float zero points as integers, or None if all are the midpoint."""
    if (raw_bits(stored) == _MIDPOINT_AS_FLOAT16).all():
        return None
    numbers = stored.astype(np.float32)
    wrong = np.argwhere(~np.isin(numbers, _ZERO_POINTS))
    if len(wrong):
        position = wrong[0].tolist()
        message = f"The zero point at {position} is {numbers[tuple(position)]}, not a whole number up to 16."
        raise DecodeError(WORKSPACE_INVALID, "zeros", message, "zero point", {"position": position})
    return numbers.astype(np.int16)


CODEC = TurboMindCodec()


def matrix_spec(inputs: int, outputs: int, symmetric: bool = True) -> Spec:
    """The spec of a workspace's matrix, which has no choice of bits, group size or dtype."""
    return Spec(BITS, inputs, outputs, GROUP_SIZE, FLOAT16, symmetric)
