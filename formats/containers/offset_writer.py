"""Write tensors into files whose every offset is planned, so that threads need no turns."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gptqkit.formats.containers.disk_hints import reserve_blocks, start_writeback
from gptqkit.formats.dtypes import Array

# From this size, a block is worth a system call of its own, and a file is worth a hint to the kernel.
_LARGE_BYTES = 1 << 20
_MOST_PENDING_BYTES = 4 * _LARGE_BYTES


@dataclass(frozen=True)
class FilePlan:
    """The files in which a container will store some tensors, and each tensor's place in them."""

    sizes: dict[str, int]  # by file
    names: list[str]  # of the tensors, in the order that they are stored
    files: list[str]  # each tensor's, in the order that they were given
    offsets: list[int]  # likewise
    header: bytes = field(default=b"", repr=False)  # what each file begins with

    def create(self, root: Path) -> None:
        """Make the files at their full size, so that a reader can open them before their tensors arrive."""
        for folder in {os.path.dirname(name) for name in self.sizes}:
            (root / folder).mkdir(parents=True, exist_ok=True)
        for name, size in self.sizes.items():
            with open(os.path.join(root, name), "wb") as file:
                file.write(self.header)
                file.truncate(size)
                if size >= _LARGE_BYTES:
                    reserve_blocks(file.fileno(), size)


class OffsetWriter:
    """Writes blocks into existing files under `root`. It joins small neighbours, even if others came between them.

    Use one in each thread, in a `with`. What is still pending is written when that ends without an error.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._file: str | None = None
        self._descriptor = -1  # of that file
        # Runs of small blocks, by their file and the offset at which they end.
        self._pending: dict[tuple[str, int], list[bytes]] = {}
        self._pending_bytes = 0

    def __enter__(self) -> "OffsetWriter":
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        try:
            if failure is None:
                self._write_pending()
        finally:
            self._close()

    def put(self, file: str, offset: int, block: Array) -> None:
        """Store the block's bytes, in row-major order, at this offset of the file."""
        size = block.nbytes
        if size >= _LARGE_BYTES:
            self._write(file, offset, np.ascontiguousarray(block).reshape(-1).view(np.uint8).data)
            return
        run = self._pending.pop((file, offset), [])
        run.append(block.tobytes())
        self._pending[file, offset + size] = run
        self._pending_bytes += size
        if self._pending_bytes >= _MOST_PENDING_BYTES:
            self._write_pending()

    def _open(self, file: str) -> None:
        if file != self._file:
            self._close()
            self._descriptor = os.open(os.path.join(self._root, file), os.O_WRONLY)
            self._file = file

    def _close(self) -> None:
        if self._file is not None:
            self._file = None
            os.close(self._descriptor)

    def _write_pending(self) -> None:
        for (file, stop), run in self._pending.items():
            data = b"".join(run)
            self._write(file, stop - len(data), memoryview(data))
        self._pending = {}
        self._pending_bytes = 0

    def _write(self, file: str, offset: int, data: memoryview) -> None:
        """Write all the data, however many system calls that takes."""
        self._open(file)
        written = 0
        while written < len(data):
            written += os.pwrite(self._descriptor, data[written:], offset + written)
        if written >= _LARGE_BYTES:
            start_writeback(self._descriptor, offset, offset + written)
