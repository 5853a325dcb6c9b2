"""A module's weight as the proof handles it, packed or dense."""

from dataclasses import dataclass, replace

import numpy as np

from gptqkit.formats.dequantize import Dequantizer
from gptqkit.formats.dtypes import Array, all_zero, widened
from gptqkit.formats.layer import Layer
from gptqkit.formats.model import Linear
from gptqkit.formats.tensor import ComputedTensor, StoredTensor, Tensor, computed_whole, row_ranges
from gptqkit.formats.transforms import take_inputs, take_outputs
from gptqkit.validators.proof.values import Outcome, compare_layers, compare_tensors, compare_with_dense

INPUTS, OUTPUTS = 0, 1


@dataclass(frozen=True)
class Operand:
    weight: Layer | Tensor
    inputs_first: bool  # a dense weight is [K, N], not [N, K]

    @classmethod
    def load(cls, module: Linear | Tensor, inputs_first: bool) -> "Operand":
        return cls(module.layer() if isinstance(module, Linear) else module, inputs_first)

    def _axis(self, side: int) -> int:
        return side if self.inputs_first else 1 - side

    def select(self, side: int, index: Array) -> "Operand":
        weight = self.weight
        if isinstance(weight, Layer):
            return replace(self, weight=(take_inputs if side == INPUTS else take_outputs)(weight, index))
        return replace(self, weight=select_along(weight, index, self._axis(side)))

    def is_zero_at(self, side: int, index: Array) -> bool:
        if not len(index):
            return True
        weight = self.select(side, index).weight
        return all_zero(Dequantizer(weight).window() if isinstance(weight, Layer) else weight.read())

    def scale_outputs(self, factors: Array) -> "Operand":
        weight = self.weight
        if isinstance(weight, Layer):
            return replace(self, weight=replace(weight, scales=widened(weight.scales) * factors))
        return replace(self, weight=scaled(weight, factors if self.inputs_first else factors[:, None]))


def sizes_of(module: Linear | Tensor, inputs_first: bool) -> tuple[int, ...]:
    """(K, N), from the headers."""
    if isinstance(module, Linear):
        return module.spec.inputs, module.spec.outputs
    return module.shape if inputs_first else module.shape[::-1]


def select_along(tensor: Tensor, index: Array, axis: int) -> Tensor:
    shape = (*tensor.shape[:axis], len(index), *tensor.shape[axis + 1 :])
    if axis == 0 and isinstance(tensor, StoredTensor) and len(shape) == 2:  # a dense weight, too large to hold twice
        return ComputedTensor(
            tensor.dtype, shape, tensor.file, lambda: (tensor.take_rows(index[a:b]) for a, b in row_ranges(shape))
        )
    return computed_whole(tensor.dtype, shape, tensor.file, lambda: tensor.read().take(index, axis))


def scaled(tensor: Tensor, factors: Array) -> Tensor:
    return computed_whole(np.dtype(np.float32), tensor.shape, tensor.file, lambda: widened(tensor.read()) * factors)


def compare(left: Operand, right: Operand) -> Outcome:
    """Operands of the same sizes."""
    a, b = left.weight, right.weight
    if isinstance(a, Layer):
        return compare_layers(a, b) if isinstance(b, Layer) else compare_with_dense(a, b, right.inputs_first)
    if isinstance(b, Layer):
        return compare_with_dense(b, a, left.inputs_first).swapped()
    outcome = compare_tensors(a, b)
    return outcome if left.inputs_first else replace(outcome, index=outcome.index[::-1])
