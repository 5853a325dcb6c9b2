"""A safetensors file that is made as it is read, one tensor at a time."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from gptqkit.formats.containers.safetensors_file import plan_safetensors
from gptqkit.formats.sources.folder import File
from gptqkit.formats.tensor import Tensor


class TensorFile(File):
    """The file that would hold these tensors. Its size is known before any value is."""

    def __init__(self, name: str, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
        forms = ((key, (tensor.dtype, tensor.shape)) for key, tensor in tensors.items())
        plan = plan_safetensors(name, forms, metadata)
        self.name = name
        self.size = plan.sizes[name]
        self._header = plan.header
        self._placed = sorted(zip(plan.offsets, tensors.values(), strict=True), key=lambda placed: placed[0])
        # A large tensor spans several reads.
        self._bytes_of = lru_cache(maxsize=1)(_bytes_of)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        _copy_overlap(self._header, 0, buffer, offset)
        for start, tensor in self._placed:
            if start < offset + len(buffer) and offset < start + tensor.nbytes:
                _copy_overlap(self._bytes_of(tensor), start, buffer, offset)


def _bytes_of(tensor: Tensor) -> bytes:
    return np.ascontiguousarray(tensor.read()).tobytes()


def _copy_overlap(piece: bytes, piece_offset: int, buffer: memoryview, buffer_offset: int) -> None:
    """Copy what two stretches of the file have in common."""
    start = max(piece_offset, buffer_offset)
    stop = min(piece_offset + len(piece), buffer_offset + len(buffer))
    if start < stop:
        buffer[start - buffer_offset : stop - buffer_offset] = piece[start - piece_offset : stop - piece_offset]
