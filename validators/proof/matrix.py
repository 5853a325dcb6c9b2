"""A module's weight as the proof handles it, packed or dense."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from gptqkit.formats.dtypes import FLOAT64, Array, DType, all_zero
from gptqkit.formats.layer import Layer
from gptqkit.formats.model import Linear
from gptqkit.formats.tensor import ComputedTensor, StoredTensor, Tensor, computed_whole, mapped, row_ranges
from gptqkit.validators.proof.floats import numbers_of
from gptqkit.validators.proof.values import Difference, compare_layers, compare_tensors, compare_with_dense
from gptqkit.validators.proof.weights import ExactWeights, select_inputs, select_outputs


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

    @property
    def input_axis(self) -> int:
        """The axis of a dense weight that runs over the inputs."""
        return 0 if self.inputs_first else 1

    @property
    def output_axis(self) -> int:
        return 1 - self.input_axis

    @property
    def dtype(self) -> DType:
        """The float type of its scales, or of its dense weight."""
        if isinstance(self.weight, Layer):
            return self.weight.scales.dtype
        return self.weight.dtype

    def inputs(self, index: Array) -> "Matrix":
        """These inputs alone, in this order."""
        if not isinstance(self.weight, Layer):
            return replace(self, weight=select_along(self.weight, index, self.input_axis))
        if _keeps_all(index, self.weight.inputs):
            return self
        return replace(self, weight=select_inputs(self.weight, index))

    def outputs(self, index: Array) -> "Matrix":
        """These outputs alone, in this order."""
        if not isinstance(self.weight, Layer):
            return replace(self, weight=select_along(self.weight, index, self.output_axis))
        if _keeps_all(index, self.weight.outputs):
            return self
        return replace(self, weight=select_outputs(self.weight, index))

    def as_tensor(self) -> Tensor:
        """A lazy view of the exact weights, in the shape that a dense one is stored in."""
        layer = self.weight
        if not isinstance(layer, Layer):
            return layer
        shape = (layer.inputs, layer.outputs) if self.inputs_first else (layer.outputs, layer.inputs)

        def blocks() -> Iterator[Array]:
            weights = ExactWeights(layer)
            for start, stop in row_ranges(shape):
                if self.inputs_first:
                    block = weights.window(rows=slice(start, stop))
                else:
                    block = weights.window(columns=slice(start, stop)).T
                yield np.ascontiguousarray(block, FLOAT64)

        return ComputedTensor(FLOAT64, shape, None, blocks)

    def is_zero(self) -> bool:
        return all(all_zero(block) for block in self.as_tensor().blocks())

    def scale_outputs(self, factors: Array) -> "Matrix":
        """Multiply each output by its factor, a power of two. The result is in float64, and so exact."""
        if isinstance(self.weight, Layer):
            return replace(self, weight=replace(self.weight, scales=numbers_of(self.weight.scales) * factors))
        return replace(self, weight=_along(np.multiply, self.weight, factors, self.output_axis))

    def scale_inputs(self, factors: Array) -> "Matrix":
        """Multiply each input by its factor, likewise."""
        if not isinstance(self.weight, Layer):
            return replace(self, weight=_along(np.multiply, self.weight, factors, self.input_axis))
        return replace(self, weight=_by_input(np.multiply, self.weight, factors))

    def divide_inputs(self, divisors: Array, keep_packed: bool) -> "Matrix":
        """Divide each input by its divisor, in float64.

        That is so much finer than the operands that a later rounding gives the same as rounding the true quotient.
        """
        if keep_packed and isinstance(self.weight, Layer) and _same_within_groups(divisors, self.weight.g_idx):
            return replace(self, weight=_by_input(np.divide, self.weight, divisors))
        return replace(self, weight=_along(np.divide, self.as_tensor(), divisors, self.input_axis))


def _keeps_all(index: Array, size: int) -> bool:
    return np.array_equal(index, np.arange(size))


def _same_within_groups(values: Array, g_idx: Array) -> bool:
    """Whether the inputs of each group share one value."""
    return len(set(zip(g_idx.tolist(), values.tolist(), strict=True))) == len(np.unique(g_idx))


def _by_input(operation: np.ufunc, layer: Layer, operands: Array) -> Layer:
    """Apply one float64 operand to the scales of each input. A group whose inputs have several is split."""
    distinct, kinds = np.unique(operands, return_inverse=True)
    combinations, g_idx = np.unique(layer.g_idx.astype(np.int64) * len(distinct) + kinds, return_inverse=True)
    parents, kind_of_group = np.divmod(combinations, len(distinct))
    with np.errstate(divide="ignore", invalid="ignore"):
        scales = operation(numbers_of(layer.scales[parents]), distinct[kind_of_group, None])
    zeros = None if layer.zeros is None else layer.zeros[parents]
    return Layer(layer.bits, layer.codes, scales, zeros, g_idx.astype(np.int32))


def _along(operation: np.ufunc, tensor: Tensor, operands: Array, axis: int) -> Tensor:
    """A lazy view of a weight or a bias, with one float64 operand applied at each position of an axis."""

    def blocks() -> Iterator[Array]:
        for (start, stop), block in zip(row_ranges(tensor.shape), tensor.blocks(), strict=True):
            with np.errstate(divide="ignore", invalid="ignore"):
                if axis == 0:
                    result = operation(numbers_of(block).T, operands[start:stop]).T
                else:
                    result = operation(numbers_of(block), operands)
            yield result

    return ComputedTensor(FLOAT64, tensor.shape, tensor.file, blocks)


def sizes_of(module: Linear | Tensor, inputs_first: bool) -> tuple[int, ...]:
    """A module's (K, N), from the headers."""
    if isinstance(module, Linear):
        return module.spec.inputs, module.spec.outputs
    return module.shape if inputs_first else module.shape[::-1]


def select_along(tensor: Tensor, index: Array, axis: int) -> Tensor:
    """A lazy view of these positions of one axis."""
    if _keeps_all(index, tensor.shape[axis]):
        return tensor
    shape = (*tensor.shape[:axis], len(index), *tensor.shape[axis + 1 :])
    if axis != 0 and shape == tensor.shape:
        return mapped(tensor, tensor.dtype, lambda block: block.take(index, axis))
    if axis != 0 or len(shape) != 2 or not isinstance(tensor, StoredTensor):
        return computed_whole(tensor.dtype, shape, tensor.file, lambda: tensor.read().take(index, axis))

    # A dense weight is too large to hold twice, so its rows are read from the file as they are needed.
    def blocks() -> Iterator[Array]:
        for start, stop in row_ranges(shape):
            yield tensor.take_rows(index[start:stop])

    return ComputedTensor(tensor.dtype, shape, tensor.file, blocks)


def brought_to_scale(
    left: Matrix, right: Matrix, factors: Array, scale: Callable[[Matrix, Array], Matrix]
) -> list[tuple[Matrix, Matrix]]:
    """The pairs of which one must be equal, if `right` is `left` times the factors after at most one rounding.

    The factors go to the exact side, never to the rounded one: among subnormals, rounding and scaling do not commute.
    """
    left_is_packed = isinstance(left.weight, Layer)
    right_is_packed = isinstance(right.weight, Layer)
    if left_is_packed and not right_is_packed:
        return [(scale(left, factors), right)]
    if right_is_packed and not left_is_packed:
        return [(left, scale(right, 1 / factors))]
    if left.dtype == right.dtype:
        # Nothing was cast, so nothing may be rounded. Both go to float64, to be compared exactly.
        return [(scale(left, factors), scale(right, np.ones_like(factors)))]
    return [(scale(left, factors), right), (left, scale(right, 1 / factors))]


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
