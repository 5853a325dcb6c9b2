"""The order in which a conversion writes, hashes, proves and flushes."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from gptqkit.converter.output import Output
from gptqkit.converter.read_back import confirm_header_kept
from gptqkit.converter.shards import Portion, Shard
from gptqkit.converter.source import Watcher
from gptqkit.converter.staging import Staging, flush
from gptqkit.formats.containers.disk_hints import evict
from gptqkit.formats.faults import errors_among
from gptqkit.formats.receipt import add_to_digest, sha256_of
from gptqkit.formats.scheduler import Step
from gptqkit.formats.sources.folder import LocalFile
from gptqkit.formats.workers import batches
from gptqkit.validators.proof.records import Check, Compared

Digests: TypeAlias = dict[str, str]  # each file's sha256, by name

# By the time that so many more writes are done, a fast disk has taken a write's bytes.
_WRITES_IN_FLIGHT = 6
_FEW_BYTES = 1 << 20  # for a proof to read from the disk
_LARGEST_PAGE_BYTES = 2 << 20  # the kernel evicts only whole pages


class _Extent(NamedTuple):
    """A run of one file's bytes."""

    file: str
    start: int
    stop: int


@dataclass
class _Write:
    """The step that writes some of a shard's jobs, where their bytes lie, and the steps that read them back."""

    step: Step[None]
    portion: Portion
    extents: list[_Extent] = field(default_factory=list)
    readers: list[Step[Any]] = field(default_factory=list)


class Schedule:
    """The steps of a conversion, in order, and their results once they have run.

    The hash and the proof follow close behind the writes, so they read what is still in the page cache. What they
    have read is then evicted: later writes reuse those pages, which costs far less than fresh ones.
    """

    def __init__(
        self,
        output: Output,
        reused: Sequence[Shard],
        checks: Iterable[Check],
        watcher: Watcher,
        staging: Staging,
        flusher: ThreadPoolExecutor,
    ) -> None:
        self._watcher = watcher
        self._staging = staging
        self._flusher = flusher
        self._flushes: list[Step[list[Future[None]]]] = []
        self._hashes: list[Step[Digests]] = []
        self._proofs: list[Step[list[Compared]]] = []
        self._writes: list[_Write] = []
        # The number of the write that stores each module or tensor. Those of a reused shard have none.
        self._write_of: dict[str, int] = {}
        # These run as soon as they can. A file is hashed by one thread at a time, so hashing must never wait.
        self._urgent: list[Step[Any]] = []
        # The proofs that each write makes possible, by its number.
        self._proofs_after: dict[int, list[Step[Any]]] = defaultdict(list)

        small_files = {name: output.sizes[name] for name in (*output.copies, *output.documents)}
        self._add_file_hashes(small_files, after=[])
        self._add_flush(small_files, after=[])
        for shard, own_checks in zip(output.shards, _checks_by_shard(checks, output.shards), strict=True):
            if shard in reused:
                self._add_reused_shard(shard, own_checks)
            else:
                self._add_new_shard(shard, own_checks)
        self._add_evictions()

    @property
    def steps(self) -> list[Step[Any]]:
        """Every step, those that should run sooner first."""
        steps = [*self._urgent, *self._proofs_after[-1]]
        for number, write in enumerate(self._writes):
            steps += [write.step, *self._proofs_after[number]]
        return steps

    def wait_for_disk(self) -> None:
        """Return once every file is flushed. Raises the error of a flush that failed."""
        for step in self._flushes:
            for future in step.result:
                future.result()

    def digests(self) -> Digests:
        """The sha256 of each file that this run wrote."""
        return _digests_from(self._hashes)

    def comparisons(self) -> list[Compared]:
        return _comparisons_from(self._proofs)

    def _add_new_shard(self, shard: Shard, checks: list[Check]) -> None:
        writes = self._add_writes(shard)
        all_written = [write.step for write in writes]
        if shard.header:
            self._add_flush(shard.sizes, after=all_written)
            hashes = self._add_trailing_hash(shard, writes)
        else:
            hashes = [step for write in writes for step in self._add_raw_files(shard, write)]
        kept = self._add_header_check(shard, after=all_written)
        proofs = self._add_proofs(checks)
        self._urgent.append(Step(partial(self._note_if_proved, hashes, proofs), after=[*hashes, kept, *proofs]))

    def _add_reused_shard(self, shard: Shard, checks: list[Check]) -> None:
        # The interrupted run may not have flushed it, and the proof must count every weight.
        self._add_flush(shard.sizes, after=[])
        self._add_proofs(checks)

    def _add_writes(self, shard: Shard) -> list[_Write]:
        writes = []
        for portion in shard.portions():
            batch = portion.jobs
            held = max(job.held for job in batch.items)
            step = Step(partial(self._write, shard, portion), batch.size, (), batch.python_bound, held)
            self._write_of |= {name: len(self._writes) for job in batch.items for name in job.holds}
            writes.append(_Write(step, portion))
            self._writes.append(writes[-1])
        return writes

    def _add_flush(self, names: Iterable[str], after: Sequence[Step[Any]]) -> None:
        step = Step(partial(self._start_flush, names), after=after)
        self._flushes.append(step)
        self._urgent.append(step)

    def _add_raw_files(self, shard: Shard, write: _Write) -> list[Step[Digests]]:
        """Flush and hash the files of one write, each of which holds one tensor."""
        files = write.portion.files
        self._add_flush(files, after=[write.step])
        hashes = self._add_file_hashes({file: shard.sizes[file] for file in files}, after=[write.step])
        write.extents += [_Extent(file, 0, shard.sizes[file]) for file in files]
        write.readers += hashes
        return hashes

    def _add_file_hashes(self, sizes: Mapping[str, int], after: Sequence[Step[Any]]) -> list[Step[Digests]]:
        steps = []
        for batch in batches(sizes, lambda name: sizes[name]):
            steps.append(Step(partial(hash_files, self._staging.folder, batch.items), after=after))
        self._hashes += steps
        self._urgent += steps
        return steps

    def _add_trailing_hash(self, shard: Shard, writes: Sequence[_Write]) -> list[Step[Digests]]:
        """Hash a safetensors file while it is written: after each write, up to the first byte that is still to come."""
        ((name, size),) = shard.sizes.items()
        file = _opened(self._staging.folder, name)
        digest = hashlib.sha256()
        starts = [min(write.portion.offsets, default=size) for write in writes]
        first_to_come = reversed(list(accumulate([size, *reversed(starts)], min)))

        hashed = next(first_to_come)
        previous: Step[None] = Step(partial(add_to_digest, digest, file, 0, hashed))
        self._urgent.append(previous)
        for write, written in zip(writes, first_to_come, strict=True):
            previous = Step(partial(add_to_digest, digest, file, hashed, written), after=[previous, write.step])
            self._urgent.append(previous)
            write.extents.append(_Extent(name, _page_start(hashed), _page_start(written)))
            write.readers.append(previous)
            hashed = written
        last = Step(lambda: {name: digest.hexdigest()}, after=[previous])
        self._hashes.append(last)
        self._urgent.append(last)
        return [last]

    def _add_header_check(self, shard: Shard, after: Sequence[Step[Any]]) -> Step[None]:
        step = Step(partial(confirm_header_kept, shard, self._staging.folder), after=after)
        self._urgent.append(step)
        return step

    def _add_proofs(self, checks: list[Check]) -> list[Step[list[Compared]]]:
        steps = []
        for batch in batches(checks, lambda check: check.size):
            numbers = self._writes_needed_by(batch.items)
            after = [self._writes[number].step for number in numbers]
            held = max(check.held for check in batch.items)
            step = Step(partial(_run_checks, batch.items), batch.size, after, batch.python_bound, held)
            # One batch has the norms of every layer. It may go to the disk for them, rather than hold all in cache.
            for number in self._writes_needed_by(check for check in batch.items if check.size > _FEW_BYTES):
                self._writes[number].readers.append(step)
            self._proofs_after[max(numbers, default=-1)].append(step)
            steps.append(step)
        self._proofs += steps
        return steps

    def _writes_needed_by(self, checks: Iterable[Check]) -> set[int]:
        numbers = {self._write_of.get(name) for check in checks for name in check.needs}
        return {number for number in numbers if number is not None}

    def _add_evictions(self) -> None:
        for write, later in zip(self._writes, self._writes[_WRITES_IN_FLIGHT:], strict=False):
            self._urgent.append(Step(partial(self._evict, write.extents), after=[*write.readers, later.step]))

    # These run on the worker threads.

    def _evict(self, extents: list[_Extent]) -> None:
        for file, start, stop in extents:
            evict(self._staging.folder / file, start, stop)

    def _write(self, shard: Shard, portion: Portion) -> None:
        shard.write(portion, self._staging.folder)
        self._watcher.stop_on_errors()

    def _start_flush(self, names: Iterable[str]) -> list[Future[None]]:
        return [self._flusher.submit(flush, self._staging.folder / name) for name in names]

    def _note_if_proved(self, hashes: list[Step[Digests]], proofs: list[Step[list[Compared]]]) -> None:
        """Offer a shard for reuse, should this run be killed."""
        if not any(errors_among(compared.faults) for compared in _comparisons_from(proofs)):
            self._staging.record_proved(_digests_from(hashes))


def hash_files(root: Path, names: Iterable[str]) -> Digests:
    """The sha256 of each of these files under `root`."""
    return {name: sha256_of(_opened(root, name)) for name in names}


def _opened(root: Path, name: str) -> LocalFile:
    """A file that keeps its descriptor for as long as it is referred to, and so need not open one for every read."""
    file = LocalFile(root / name, name)
    file.keep_open()
    return file


def _page_start(offset: int) -> int:
    return offset - offset % _LARGEST_PAGE_BYTES


def _checks_by_shard(checks: Iterable[Check], shards: Sequence[Shard]) -> list[list[Check]]:
    """For each shard, the checks that can run once it and those before it are written."""
    # Any other name is the first shard's. If no job holds it, it was not planned, and opening its shard reports that.
    shard_of: dict[str, int] = {}
    for number, shard in enumerate(shards[1:], 1):
        shard_of |= {name: number for job in shard.jobs for name in job.holds}
    by_shard: list[list[Check]] = [[] for _ in shards]
    for check in checks:
        last_needed = max([shard_of.get(name, 0) for name in check.needs], default=0)
        by_shard[last_needed].append(check)
    return by_shard


def _run_checks(checks: list[Check]) -> list[Compared]:
    return [check.run() for check in checks]


def _digests_from(steps: list[Step[Digests]]) -> Digests:
    return {name: digest for step in steps for name, digest in step.result.items()}


def _comparisons_from(steps: list[Step[list[Compared]]]) -> list[Compared]:
    return [compared for step in steps for compared in step.result]
