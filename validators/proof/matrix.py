"""A module's weight as the proof handles it, packed or dense."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from gptqkit.formats.dequantize import Dequantizer
from gptqkit.formats.dtypes import FLOAT32, Array, all_zero, widened
from gptqkit.formats.layer import Layer
from gptqkit.formats.model import Linear
from gptqkit.formats.tensor import ComputedTensor, StoredTensor, Tensor, computed_whole, row_ranges
from gptqkit.formats.transforms import take_inputs, take_outputs
from gptqkit.validators.proof.values import Difference, compare_layers, compare_tensors, compare_with_dense


@dataclass(frozen=True)
class Matrix:
    """W[k, n], for K inputs and N outputs."""

    weight: Layer | Tensor
    inputs_first: bool  # a dense weight is stored as [K, N], not [N, K]

    @classmethod
    def load(cls, module: Linear | Tensor, inputs_first: bool) -> "Matrix":
        """Read a packed module now. A dense one is read block by block, later."""
        if isinstance(module, Linear):
            return cls(module.layer(), inputs_first)
        return cls(module, inputs_first)

    def inputs(self, index: Array) -> "Matrix":
        """These inputs alone, in this order."""
        if isinstance(self.weight, Layer):
            return replace(self, weight=take_inputs(self.weight, index))
        return replace(self, weight=select_along(self.weight, index, 0 if self.inputs_first else 1))

    def outputs(self, index: Array) -> "Matrix":
        """These outputs alone, in this order."""
        if isinstance(self.weight, Layer):
            return replace(self, weight=take_outputs(self.weight, index))
        return replace(self, weight=select_along(self.weight, index, 1 if self.inputs_first else 0))

    def is_zero(self) -> bool:
        if isinstance(self.weight, Layer):
            return all_zero(Dequantizer(self.weight).window())
        return all_zero(self.weight.read())

    def scale_outputs(self, factors: Array) -> "Matrix":
        """Multiply each output by its factor, a power of two."""
        if isinstance(self.weight, Layer):
            return replace(self, weight=replace(self.weight, scales=widened(self.weight.scales) * factors))
        return replace(self, weight=scaled(self.weight, factors if self.inputs_first else factors[:, None]))


def sizes_of(module: Linear | Tensor, inputs_first: bool) -> tuple[int, ...]:
    """A module's (K, N), from the headers."""
    if isinstance(module, Linear):
        return module.spec.inputs, module.spec.outputs
    return module.shape if inputs_first else module.shape[::-1]


def select_along(tensor: Tensor, index: Array, axis: int) -> Tensor:
    """A lazy view of these positions of one axis."""
    shape = (*tensor.shape[:axis], len(index), *tensor.shape[axis + 1 :])
    if axis != 0 or len(shape) != 2 or not isinstance(tensor, StoredTensor):
        return computed_whole(tensor.dtype, shape, tensor.file, lambda: tensor.read().take(index, axis))

    # A dense weight is too large to hold twice, so its rows are read from the file as they are needed.
    def blocks() -> Iterator[Array]:
        for start, stop in row_ranges(shape):
            yield tensor.take_rows(index[start:stop])

    return ComputedTensor(tensor.dtype, shape, tensor.file, blocks)


def scaled(tensor: Tensor, factors: Array) -> Tensor:
    """A lazy view of the tensor times powers of two, in float32."""
    return computed_whole(FLOAT32, tensor.shape, tensor.file, lambda: widened(tensor.read()) * factors)


def compare(left: Matrix, right: Matrix) -> Difference:
    """Compare two matrices of the same sizes. The difference's index is [k, n]."""
    if isinstance(left.weight, Layer):
        if isinstance(right.weight, Layer):
            return compare_layers(left.weight, right.weight)
        return compare_with_dense(left.weight, right.weight, right.inputs_first)
    if isinstance(right.weight, Layer):
        return compare_with_dense(right.weight, left.weight, left.inputs_first).swapped()
    difference = compare_tensors(left.weight, right.weight)
    return difference if left.inputs_first else replace(difference, index=difference.index[::-1])
