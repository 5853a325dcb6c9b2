"""Element types, and the float operations that work on all of them."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gptqkit.formats import rounding

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]


def _opaque(name: str, size: int) -> DType:
    """A type that NumPy lacks, as bare bytes: `widened` gives the numbers, and `astype` fails.

    ml_dtypes has these types, but importing it takes longer than validating a gigabyte, and vLLM does not bring it.
    """
    return np.dtype([(name, f"V{size}")])


FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = _opaque("bfloat16", 2)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)

FLOATS: dict[str, DType] = {"float16": FLOAT16, "bfloat16": BFLOAT16, "float32": FLOAT32}

BY_SAFETENSORS_NAME: dict[str, DType] = {
    "F16": FLOAT16,
    "BF16": BFLOAT16,
    "F32": FLOAT32,
    "F64": FLOAT64,
    "F8_E4M3": _opaque("float8_e4m3fn", 1),
    "F8_E5M2": _opaque("float8_e5m2", 1),
    "F8_E4M3FNUZ": _opaque("float8_e4m3fnuz", 1),
    "F8_E5M2FNUZ": _opaque("float8_e5m2fnuz", 1),
    "F8_E8M0": _opaque("float8_e8m0fnu", 1),
    "C64": np.dtype(np.complex64),
    "BOOL": np.dtype(np.bool_),
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
SAFETENSORS_NAME = {dtype: name for name, dtype in BY_SAFETENSORS_NAME.items()}
# The bits of safetensors' types whose elements are less than a byte.
SUB_BYTE_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}

_INFINITY_BITS = {FLOAT16: 0x7C00, BFLOAT16: 0x7F80, FLOAT32: 0x7F80_0000, FLOAT64: 0x7FF0 << 48}
_BFLOAT16_NAN = 0x7FC0
_WORTH_COMPILING = 1 << 19  # elements; checks of a few scales must not pay for loading Numba
_QUICK_TO_COPY = 1 << 16  # bytes; NumPy takes longer than that to set a comparison up
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
# Arrays, which NumPy need not convert each time as it does an int.
_ALL_BUT_SIGN = {size: np.array(np.iinfo(dtype).max >> 1, dtype) for size, dtype in _UNSIGNED.items()}


def sub_byte_dtype(safetensors_name: str, shape: Shape) -> DType:
    """The type of the bare bytes of one tensor whose elements are less than a byte.

    Its rows need not end on a byte, so it is held as one run of bytes, and its true shape is part of this type.
    """
    return np.dtype([(f"{safetensors_name} {list(shape)}", "V1")], metadata={"stored_as": (safetensors_name, shape)})


def safetensors_form(dtype: DType, shape: Shape) -> tuple[str, Shape]:
    """The dtype and the shape that a safetensors header gives to such a tensor."""
    if dtype.metadata:
        form: tuple[str, Shape] = dtype.metadata["stored_as"]
        return form
    return SAFETENSORS_NAME[dtype], shape


def is_opaque(dtype: DType) -> bool:
    """Whether gptqkit knows only the bytes of this type and not its numbers, as for float8."""
    return dtype.names is not None and not is_float(dtype)


def is_float(dtype: DType) -> bool:
    return dtype in _INFINITY_BITS


def raw_bits(values: Array) -> Array:
    """The same memory as unsigned integers."""
    return values.view(_UNSIGNED[values.itemsize])


def magnitude_bits(values: Array) -> Array:
    """Integers that sort as the floats' absolute values do. Far quicker than 16-bit float arithmetic."""
    magnitudes: Array = raw_bits(values) & _ALL_BUT_SIGN[values.itemsize]
    return magnitudes


def non_finite(values: Array) -> Array:
    """Which values are NaN or infinite."""
    return magnitude_bits(values) >= _INFINITY_BITS[values.dtype]


def all_finite(values: Array) -> bool:
    return not values.size or int(magnitude_bits(values).max()) < _INFINITY_BITS[values.dtype]


def all_zero(values: Array) -> bool:
    """Whether every value is zero. A float may be -0.0."""
    if is_float(values.dtype):
        return not magnitude_bits(values).any()
    return not raw_bits(values).any()


def same_bits(left: Array, right: Array) -> bool:
    """Whether two arrays have one dtype, one shape and the same bytes."""
    if left is right:
        return True
    if left.dtype != right.dtype or left.shape != right.shape:
        return False
    if left.nbytes <= _QUICK_TO_COPY:
        return left.tobytes() == right.tobytes()
    return bool((raw_bits(left) == raw_bits(right)).all())


def widened(values: Array) -> Array:
    """The same numbers as float32 or float64."""
    if values.dtype == BFLOAT16:
        return np.asarray(np.left_shift(raw_bits(values), 16, dtype=np.uint32)).view(FLOAT32)
    if values.dtype == FLOAT16 and values.size >= _WORTH_COMPILING:
        return _in_bulk(rounding.from_float16, raw_bits(values), FLOAT32)
    if values.dtype in (FLOAT32, FLOAT64):
        return values
    return values.astype(FLOAT32)


def rounded(values: Array, dtype: DType) -> Array:
    """One rounding to nearest even. Overflow gives inf, for the proof to refuse."""
    if values.dtype == dtype:
        return values
    if values.size >= _WORTH_COMPILING and dtype.itemsize == 2 and values.dtype != FLOAT64:
        loop = rounding.to_float16 if dtype == FLOAT16 else rounding.to_bfloat16
        return _in_bulk(loop, widened(values), _UNSIGNED[2]).view(dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype == BFLOAT16:
            return _to_bfloat16(widened(values))
        return widened(values).astype(dtype)


def _in_bulk(loop: Callable[[Array, Array], None], values: Array, dtype: DType) -> Array:
    """Run a compiled loop over the flattened values, into a new array of this dtype."""
    result = np.empty(values.shape, dtype)
    loop(np.ascontiguousarray(values).reshape(-1), result.reshape(-1))
    return result


def _to_bfloat16(values: Array) -> Array:
    """Round float32 or float64 to nearest even, in plain NumPy."""
    single = values.astype(FLOAT32, copy=False)
    bits = raw_bits(single)
    if values.dtype == FLOAT64:
        # Rounding to odd on the way keeps the second rounding from being a different one.
        truncated = np.where(np.abs(single) > np.abs(values), bits - 1, bits)
        bits = np.where(single != values, truncated | 1, truncated)
    # Adding just under half a step, and one more if the kept part is odd, sends ties to even.
    odd = (bits >> 16) & 1
    result = ((bits + (0x7FFF + odd)) >> 16).astype(np.uint16)
    return np.asarray(np.where(np.isnan(single), np.uint16(_BFLOAT16_NAN), result)).view(BFLOAT16)


@lru_cache(maxsize=4096)
def number_from(bits: int, dtype: DType) -> float:
    """The float with this bit pattern."""
    return float(widened(np.array([bits], _UNSIGNED[dtype.itemsize]).view(dtype))[0])


@lru_cache(maxsize=64)  # NumPy works a name out each time
def name_of(dtype: DType) -> str:
    """The name that torch and configs use, such as `bfloat16`."""
    return dtype.names[0] if dtype.names else dtype.name
