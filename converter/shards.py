"""Share the output's jobs out into shards, and give every tensor its file and offset before anything is written."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gptqkit.formats.containers.index_file import SAFETENSORS_INDEX, dump_index
from gptqkit.formats.containers.offset_writer import FilePlan, OffsetWriter
from gptqkit.formats.containers.raw_folder import plan_raw_folder
from gptqkit.formats.containers.safetensors_file import plan_safetensors, shard_name
from gptqkit.formats.dtypes import DType, Shape
from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.layouts.base import Encoding, Job

_SIZE = re.compile(r"(?P<number>\d+(?:\.\d+)?) ?(?:(?P<prefix>[KMGT])(?P<binary>I?))?B?")
_PREFIX_POWERS = {"K": 1, "M": 2, "G": 3, "T": 4}
_NUMBER = re.compile(r"(\d+)")
_PADDED_DIGITS = 9


@dataclass(frozen=True, eq=False)
class Shard:
    """Jobs whose files are finished, flushed and proved together: one safetensors file, or many raw ones."""

    jobs: list[Job]
    files: FilePlan

    @property
    def sizes(self) -> dict[str, int]:
        """Each file's size."""
        return self.files.sizes

    @property
    def header(self) -> bytes:
        return self.files.header

    def create(self, root: Path) -> None:
        """Make the files under `root`, at their full size and without their tensors."""
        self.files.create(root)

    def write(self, jobs: Sequence[Job], root: Path) -> None:
        """Run some of the shard's jobs and store their tensors. Other threads may write its other jobs meanwhile."""
        with OffsetWriter(root) as writer:
            for job in jobs:
                self._write_job(job, writer)

    def _write_job(self, job: Job, writer: OffsetWriter) -> None:
        """Store a job's blocks. One that strays from its outline would overwrite a neighbour or leave a hole."""
        planned = {name: math.prod(shape) * dtype.itemsize for name, (dtype, shape) in job.outline.items()}
        written = dict.fromkeys(planned, 0)
        for name, block in job.produce():
            dtype, _ = job.outline[name]
            if block.dtype != dtype or written[name] + block.nbytes > planned[name]:
                raise ValueError(f"{name} is not the {job.outline[name]} that was planned")
            writer.put(self.files.file_of[name], self.files.offset_of[name] + written[name], block)
            written[name] += block.nbytes
        for name, size in planned.items():
            if written[name] < size:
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


def job_bytes(job: Job) -> int:
    """The size of all that a job writes."""
    return sum(math.prod(shape) * dtype.itemsize for dtype, shape in job.outline.values())


def _share_out(jobs: list[Job], max_shard_bytes: int) -> list[list[Job]]:
    """Each shard's jobs, in the model's order."""
    shares = []
    share: list[Job] = []
    filled = 0
    for job in sorted(jobs, key=lambda job: _natural_order(job.holds[0])):
        size = job_bytes(job)
        if share and filled + size > max_shard_bytes:
            shares.append(share)
            share = []
            filled = 0
        share.append(job)
        filled += size
    return [*shares, share]


def _natural_order(name: str) -> str:
    """A sort key that puts layer 2 before layer 10."""
    pieces = _NUMBER.split(name)
    pieces[1::2] = [number.zfill(_PADDED_DIGITS) for number in pieces[1::2]]
    return "".join(pieces)


def _tensors_of(jobs: list[Job]) -> Iterator[tuple[str, tuple[DType, Shape]]]:
    for job in jobs:
        yield from job.outline.items()


def _index_of(shards: list[Shard]) -> bytes:
    weight_map: dict[str, str] = {}
    tensor_bytes = 0
    for shard in shards:
        weight_map |= shard.files.file_of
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
