"""float32 to 16-bit floats and back, in bulk. NumPy's own float16 casts are ten times slower."""

import numpy as np
from numpy.typing import NDArray

from gptqkit.formats.jit import hot_loop

u32 = np.uint32
_REBIAS = (127 - 15) << 23  # the difference of the two exponent biases, in float32's exponent field


@hot_loop
def to_float16(single: NDArray[np.float32], result: NDArray[np.uint16]) -> None:
    """Round to nearest even. All three outcomes are computed and one is chosen, so that the loop vectorises."""
    for i in range(single.shape[0]):
        bits = np.float32(single[i]).view(u32)
        size = u32(bits & 0x7FFFFFFF)
        # Adding 0.5 makes the processor round at float16's smallest step.
        tiny = u32(np.float32(abs(single[i]) + np.float32(0.5)).view(u32) - u32(0x3F000000))
        usual = u32(u32(size - u32(_REBIAS - 0xFFF) + u32(u32(size >> 13) & 1)) >> 13)
        huge = u32(0x7E00 if size > 0x7F800000 else 0x7C00)  # NaN, or infinity
        # The bounds are float16's smallest normal number, 2^-14, and 2^16.
        half = tiny if size < 0x38800000 else usual if size < 0x47800000 else huge
        result[i] = half | u32(u32(bits >> 16) & 0x8000)


@hot_loop
def from_float16(half: NDArray[np.uint16], result: NDArray[np.float32]) -> None:
    """Widen exactly."""
    for i in range(half.shape[0]):
        size = u32(half[i] & 0x7FFF)
        # A subnormal is a count of the smallest step.
        tiny = np.float32(np.float32(np.int32(size)) * np.float32(2.0**-24)).view(u32)
        # Rebiasing twice fills the exponent field, as infinity and NaN need.
        usual = u32(u32(size << 13) + u32(_REBIAS if size < 0x7C00 else 2 * _REBIAS))
        result[i] = u32((tiny if size < 0x400 else usual) | u32(u32(half[i] & 0x8000) << 16)).view(np.float32)


@hot_loop
def to_bfloat16(single: NDArray[np.float32], result: NDArray[np.uint16]) -> None:
    """Round to nearest even. A NaN stays one, where the carry could have made it something else."""
    for i in range(single.shape[0]):
        bits = np.float32(single[i]).view(u32)
        nearest = u32(u32(bits + u32(0x7FFF) + u32(u32(bits >> 16) & 1)) >> 16)
        result[i] = u32(0x7FC0) if u32(bits & 0x7FFFFFFF) > 0x7F800000 else nearest
