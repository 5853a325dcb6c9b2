"""Give every output tensor its file and offset before anything is written, so that threads need no turns."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gptqkit.converter.tuning import reserve_blocks
from gptqkit.formats.containers.json_file import dump
from gptqkit.formats.containers.safetensors_file import build_header
from gptqkit.formats.dtypes import Array
from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.layouts.base import Encoding, Job

DEFAULT_SHARD_SIZE = "4GB"
INDEX = "model.safetensors.index.json"
_LARGE_WRITE = 1 << 20


@dataclass(eq=False)
class Shard:
    """Jobs whose files are finished, flushed and proved together: one safetensors file, or many raw ones."""

    jobs: list[Job] = field(default_factory=list)
    header: bytes = b""
    sizes: dict[str, int] = field(default_factory=dict)  # by file
    places: dict[str, tuple[str, int]] = field(default_factory=dict)  # each tensor's file and offset

    def create(self, root: Path) -> None:
        """The files at their full size, so that a reader can open them before their tensors arrive."""
        for folder in {name.rpartition("/")[0] for name in self.sizes}:
            (root / folder).mkdir(parents=True, exist_ok=True)
        for name, size in self.sizes.items():
            with open(os.path.join(root, name), "wb") as file:
                file.write(self.header)
                file.truncate(size)
                if size >= _LARGE_WRITE:
                    reserve_blocks(file.fileno(), size)

    def write(self, jobs: Sequence[Job], root: Path) -> None:
        with _Writer(root) as writer:
            for job in jobs:
                left = {name: tensor_bytes(job, name) for name in job.outline}
                for name, block in job.produce():
                    if block.dtype != job.outline[name][0] or block.nbytes > left[name]:
                        raise ValueError(f"{name} is not the {job.outline[name]} that was planned")
                    file, start = self.places[name]
                    writer.put(file, start + tensor_bytes(job, name) - left[name], block)
                    left[name] -= block.nbytes
                if any(left.values()):
                    raise ValueError(f"{max(left, key=left.__getitem__)} is smaller than planned")
            writer.drain()


class _Writer:
    """Joins small neighbouring blocks into one write."""

    def __init__(self, root: Path) -> None:
        self._root, self._file, self._descriptor = root, "", -1
        self._start, self._pending = 0, bytearray()

    def __enter__(self) -> "_Writer":
        return self

    def __exit__(self, *failure: object) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def put(self, file: str, offset: int, block: Array) -> None:
        data = np.ascontiguousarray(block).reshape(-1).view(np.uint8).data
        large = len(data) >= _LARGE_WRITE
        if large or (file, offset) != (self._file, self._start + len(self._pending)):
            self.drain()
            self._start = offset
        if file != self._file:
            self.__exit__()
            self._file, self._descriptor = file, os.open(os.path.join(self._root, file), os.O_WRONLY)
        if large:
            self._write(data)
        else:
            self._pending += data
        if len(self._pending) >= 4 * _LARGE_WRITE:
            self.drain()

    def drain(self) -> None:
        pending, self._pending = self._pending, bytearray()
        self._write(memoryview(pending))

    def _write(self, data: memoryview) -> None:
        done = 0
        while done < len(data):
            done += os.pwrite(self._descriptor, data[done:], self._start + done)
        if done >= _LARGE_WRITE and hasattr(os, "posix_fadvise"):
            # On dirty pages this starts the write to disk and evicts nothing, so the disk works while we do.
            os.posix_fadvise(self._descriptor, self._start, done, os.POSIX_FADV_DONTNEED)
        self._start += done


def tensor_bytes(job: Job, name: str) -> int:
    dtype, shape = job.outline[name]
    return math.prod(shape) * dtype.itemsize


def job_bytes(job: Job) -> int:
    return sum(math.prod(shape) * dtype.itemsize for dtype, shape in job.outline.values())


def natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)


def lay_out(encoding: Encoding, max_shard_bytes: int) -> tuple[list[Shard], dict[str, bytes]]:
    """The shards, and the index if there are several. A module is never split, so one may exceed the limit."""
    shards, filled = [Shard()], 0
    for job in sorted(encoding.jobs, key=lambda job: natural_order(job.holds[0])):
        size = job_bytes(job)
        if shards[-1].jobs and filled + size > max_shard_bytes:
            shards.append(Shard())
            filled = 0
        shards[-1].jobs.append(job)
        filled += size
    for number, shard in enumerate(shards, 1):
        if encoding.raw_folder:
            for job in shard.jobs:
                shard.places |= {name: (f"{encoding.raw_folder}/{name}", 0) for name in job.outline}
                shard.sizes |= {f"{encoding.raw_folder}/{name}": tensor_bytes(job, name) for name in job.outline}
        else:
            file = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else "model.safetensors"
            tensors = ((name, *form) for job in shard.jobs for name, form in job.outline.items())
            shard.header, offsets, shard.sizes[file] = build_header(tensors)
            shard.places = {name: (file, offset) for name, offset in offsets.items()}
    if encoding.raw_folder or not shards[1:]:
        return shards, {}
    weight_map = {name: file for shard in shards for name, (file, _) in shard.places.items()}
    return shards, {
        INDEX: dump({"metadata": {"total_size": sum(map(job_bytes, encoding.jobs))}, "weight_map": weight_map})
    }


def parse_size(size: int | str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", str(size).strip().upper())
    value = float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " ") if match else 0
    if value < 1:
        raise CannotRunError(f"--max-shard-size {size!r} is not a size.", "Give one such as 500MB or 4GB.")
    return int(value)
