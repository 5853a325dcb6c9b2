"""Tensors whose shape is known now and whose values are read later."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from gptqkit.formats.dtypes import Array, DType, Shape
from gptqkit.formats.sources.folder import File

BLOCK_ELEMENTS = 1 << 20


def row_ranges(shape: Shape) -> Iterator[tuple[int, int]]:
    """How every tensor of this shape is cut into blocks, so that any two can be walked together."""
    rows = shape[0] if shape else 1
    if math.prod(shape):
        step = max(1, BLOCK_ELEMENTS // math.prod(shape[1:]))
        for start in range(0, rows, step):
            yield start, min(start + step, rows)


class Tensor(ABC):
    """A dtype and a shape, with values to be read. `file` names where it came from, for messages."""

    __slots__ = ("dtype", "file", "shape")

    def __init__(self, dtype: DType, shape: Shape, file: str | None) -> None:
        self.dtype = dtype
        self.shape = shape
        self.file = file

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @abstractmethod
    def blocks(self) -> Iterator[Array]:
        """The rows of each of `row_ranges`, in turn."""

    def read(self) -> Array:
        """All the values at once."""
        whole = np.empty(self.shape or (1,), self.dtype)
        for (start, stop), block in zip(row_ranges(self.shape), self.blocks(), strict=True):
            whole[start:stop] = block
        return whole.reshape(self.shape)


class StoredTensor(Tensor):
    """Row-major bytes in a file."""

    __slots__ = ("offset", "source")

    def __init__(self, dtype: DType, shape: Shape, source: File, offset: int) -> None:
        # A model may have hundreds of thousands of these, so the call to the base class is spared.
        self.dtype = dtype
        self.shape = shape
        self.file = source.name
        self.source = source
        self.offset = offset

    def read(self) -> Array:
        data = np.empty(self.nbytes, np.uint8)
        self.source.read_into(self.offset, data.data)
        return np.ndarray(self.shape, self.dtype, data)

    def rows(self, start: int, stop: int) -> Array:
        """A run of rows, in one read."""
        return self.part(slice(start, stop)).read()

    def part(self, rows: slice) -> "StoredTensor":
        """A run of rows, still unread."""
        row_shape = self.shape[1:]
        row_bytes = math.prod(row_shape) * self.dtype.itemsize
        shape = (rows.stop - rows.start, *row_shape)
        return StoredTensor(self.dtype, shape, self.source, self.offset + rows.start * row_bytes)

    def take_rows(self, index: Array) -> Array:
        """Scattered rows, one read each."""
        data = np.empty((len(index), self.nbytes // self.shape[0]), np.uint8)
        for number, row in zip(index.tolist(), data, strict=True):
            self.source.read_into(self.offset + number * len(row), row.data)
        return data.view(self.dtype).reshape(len(index), *self.shape[1:])

    def blocks(self) -> Iterator[Array]:
        return (self.rows(start, stop) for start, stop in row_ranges(self.shape))


def read_together(tensors: Mapping[str, Tensor]) -> dict[str, Array]:
    """All the values of each tensor. Neighbours in a file take one read, which counts with small modules."""
    values = {}
    run: list[Array] = []
    file: File | None = None
    start = stop = 0
    for name, tensor in tensors.items():
        if type(tensor) is not StoredTensor:
            values[name] = tensor.read()
            continue
        if tensor.source is not file or tensor.offset != stop:
            if file:
                file.read_into_each(start, run, stop - start)
            run = []
            file = tensor.source
            start = stop = tensor.offset
        values[name] = array = np.empty(tensor.shape, tensor.dtype)
        run.append(array)
        stop += array.nbytes
    if file:
        file.read_into_each(start, run, stop - start)
    return values


class ComputedTensor(Tensor):
    """Values that a function makes, block by block."""

    __slots__ = ("_blocks", "held")

    def __init__(
        self, dtype: DType, shape: Shape, file: str | None, blocks: Callable[[], Iterator[Array]], held: int = 0
    ) -> None:
        super().__init__(dtype, shape, file)
        self.held = held  # the bytes of the packed module that it has in memory meanwhile
        self._blocks = blocks

    def blocks(self) -> Iterator[Array]:
        return self._blocks()


def computed_whole(dtype: DType, shape: Shape, file: str | None, compute: Callable[[], Array]) -> Tensor:
    """A tensor that a function makes in one piece, each time it is read."""

    def blocks() -> Iterator[Array]:
        whole = np.atleast_1d(compute())
        return (whole[start:stop] for start, stop in row_ranges(shape))

    return ComputedTensor(dtype, shape, file, blocks)


def mapped(tensor: Tensor, dtype: DType, change: Callable[[Array], Array]) -> Tensor:
    """`change` applied to every block. It must keep the shape."""
    return ComputedTensor(dtype, tensor.shape, tensor.file, lambda: map(change, tensor.blocks()))
