"""Share the output's jobs out into shards, and give every tensor its file and offset before anything is written."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from gptqkit.formats.containers.index_file import SAFETENSORS_INDEX, dump_index
from gptqkit.formats.containers.offset_writer import FilePlan, OffsetWriter
from gptqkit.formats.containers.raw_folder import plan_raw_folder
from gptqkit.formats.containers.safetensors_file import plan_safetensors, shard_name
from gptqkit.formats.dtypes import DType, Shape
from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.layouts.base import Encoding, Job
from gptqkit.formats.workers import Batch, batches

_SIZE = re.compile(r"(?P<number>\d+(?:\.\d+)?) ?(?:(?P<prefix>[KMGT])(?P<binary>I?))?B?")
_PREFIX_POWERS = {"K": 1, "M": 2, "G": 3, "T": 4}
_NUMBER = re.compile(r"(\d+)")
_PADDED_DIGITS = 9


class Portion(NamedTuple):
    """Jobs of one shard that a thread writes together, with the file and the offset of each tensor in turn."""

    jobs: Batch[Job]
    files: list[str]
    offsets: list[int]


@dataclass(frozen=True, eq=False)
class Shard:
    """Jobs whose files are finished, flushed and proved together: one safetensors file, or many raw ones."""

    jobs: list[Job]
    plan: FilePlan

    @property
    def sizes(self) -> dict[str, int]:
        """Each file's size."""
        return self.plan.sizes

    @property
    def header(self) -> bytes:
        return self.plan.header

    def create(self, root: Path) -> None:
        """Make the files under `root`, at their full size and without their tensors."""
        self.plan.create(root)

    def portions(self) -> Iterator[Portion]:
        """All its jobs, in order."""
        start = 0
        for batch in batches(self.jobs, _job_bytes):
            stop = start + sum(len(job.outline) for job in batch.items)
            yield Portion(batch, self.plan.files[start:stop], self.plan.offsets[start:stop])
            start = stop

    def write(self, portion: Portion, root: Path) -> None:
        """Run a portion's jobs and store their tensors. Other threads may write the other portions meanwhile."""
        places = zip(portion.files, portion.offsets, strict=True)
        with OffsetWriter(root) as writer:
            for job in portion.jobs.items:
                _write_job(job, places, writer)


def _write_job(job: Job, places: Iterator[tuple[str, int]], writer: OffsetWriter) -> None:
    """Store a job's tensors at the next of the places.

    One that strays from its outline would overwrite a neighbour or leave a hole.
    """
    unwritten = {}  # the file, the offset and the size of what is still to come
    for name, (dtype, shape) in job.outline.items():
        file, offset = next(places)
        unwritten[name] = (file, offset, math.prod(shape) * dtype.itemsize)
    for name, block in job.produce():
        dtype, _ = job.outline[name]
        file, offset, size = unwritten[name]
        if block.dtype != dtype or block.nbytes > size:
            raise ValueError(f"{name} is not the {job.outline[name]} that was planned")
        writer.put(file, offset, block)
        unwritten[name] = (file, offset + block.nbytes, size - block.nbytes)
    for name, (_, _, size) in unwritten.items():
        if size:
            raise ValueError(f"{name} is smaller than planned")


class Sharding(NamedTuple):
    """How an output's tensors are shared among its files."""

    shards: list[Shard]
    documents: dict[str, bytes]  # the index by its name, if there is one


def lay_out(
    encoding: Encoding, max_shard_bytes: int, always_index: bool = False, metadata: Mapping[str, str] | None = None
) -> Sharding:
    """Plan the weights files. A job is never split, so a shard may exceed the limit.

    `metadata` goes into every header.
    """
    shares = _share_out(encoding.jobs, max_shard_bytes)
    if encoding.raw_folder:
        shards = [Shard(jobs, plan_raw_folder(encoding.raw_folder, _tensors_of(jobs))) for jobs in shares]
        return Sharding(shards, documents={})

    shards = []
    for number, jobs in enumerate(shares, 1):
        file = shard_name(number, len(shares))
        shards.append(Shard(jobs, plan_safetensors(file, _tensors_of(jobs), metadata)))
    if len(shards) == 1 and not always_index:
        return Sharding(shards, documents={})
    return Sharding(shards, {SAFETENSORS_INDEX: _index_of(shards)})


def _job_bytes(job: Job) -> int:
    """The size of all that a job writes."""
    return sum(math.prod(shape) * dtype.itemsize for dtype, shape in job.outline.values())


def _share_out(jobs: list[Job], max_shard_bytes: int) -> list[list[Job]]:
    """Each shard's jobs, in the model's order."""
    shares = []
    share: list[Job] = []
    filled = 0
    for job in sorted(jobs, key=lambda job: _natural_order(job.holds[0])):
        size = _job_bytes(job)
        if share and filled + size > max_shard_bytes:
            shares.append(share)
            share = []
            filled = 0
        share.append(job)
        filled += size
    return [*shares, share]


def _natural_order(name: str) -> str:
    """A sort key that puts layer 2 before layer 10."""
    return ".".join(map(_with_padded_numbers, name.rsplit(".", 2)))


@lru_cache(maxsize=4096)  # a block, an expert's number and a projection each recur in many names
def _with_padded_numbers(text: str) -> str:
    pieces = _NUMBER.split(text)
    pieces[1::2] = [number.zfill(_PADDED_DIGITS) for number in pieces[1::2]]
    return "".join(pieces)


def _tensors_of(jobs: list[Job]) -> Iterator[tuple[str, tuple[DType, Shape]]]:
    for job in jobs:
        yield from job.outline.items()


def _index_of(shards: list[Shard]) -> bytes:
    weight_map: dict[str, str] = {}
    tensor_bytes = 0
    for shard in shards:
        (file,) = shard.sizes
        weight_map |= dict.fromkeys(shard.plan.names, file)
        tensor_bytes += sum(shard.sizes.values()) - len(shard.header)
    return dump_index(weight_map, tensor_bytes)


def parse_size(size: int | str) -> int:
    """The bytes in a --max-shard-size such as 1000, 500MB or 4GiB."""
    count = 0.0
    if match := _SIZE.fullmatch(str(size).strip().upper()):
        count = float(match["number"])
        if match["prefix"]:
            base = 1024 if match["binary"] else 1000
            count *= base ** _PREFIX_POWERS[match["prefix"]]
    if count < 1:
        raise CannotRunError(f"--max-shard-size {size!r} is not a size.", "Give one such as 500MB or 4GB.")
    return int(count)
