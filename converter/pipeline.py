"""Write the planned output, read it back from disk, and prove it equal to the source.

Writing and proving overlap shard by shard, so that the proof reads what is still in the page cache.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from gptqkit import __version__
from gptqkit.converter.output import Output
from gptqkit.converter.plan import Plan
from gptqkit.converter.read_back import confirm_digests, confirm_library_opens
from gptqkit.converter.request import Request
from gptqkit.converter.scheduler import Step, run_steps
from gptqkit.converter.shards import Shard, job_bytes
from gptqkit.converter.source import AuditedSource, Watcher
from gptqkit.converter.staging import Staging, flush
from gptqkit.formats.faults import CheckpointError, Fault, errors_among
from gptqkit.formats.layouts.base import Job
from gptqkit.formats.layouts.reading import ReadOptions
from gptqkit.formats.model import Model
from gptqkit.formats.reader import open_model
from gptqkit.formats.receipt import sha256_of
from gptqkit.formats.sources.folder import File, LocalFile, open_folder
from gptqkit.formats.workers import Workers, batches
from gptqkit.validators.proof.prover import conclude, plan_proof
from gptqkit.validators.proof.records import Check, Compared, Proof
from gptqkit.validators.proof.written_config import WrittenConfig

Digests: TypeAlias = dict[str, str]  # each file's sha256, by name

_FLUSH_THREADS = 4  # they wait on the disk, not the processor
_COPY_BYTES = 4 << 20


@dataclass(frozen=True)
class Written:
    """An output that is whole on disk, under its hidden name, and how it compares with the source."""

    proof: Proof
    faults: tuple[Fault, ...]  # the proof's
    digests: Digests
    reused_shards: int


def write_and_prove(
    source: AuditedSource, plan: Plan, output: Output, request: Request, staging: Staging, workers: Workers
) -> Written:
    """Fill the staging folder and compare it with the source.

    Raises CheckpointError once the source shows an error, or if a written file is not what it was meant to be.
    """
    root = staging.folder
    proved_before = staging.prepare(_recipe(source.model, plan, output, request), output.sizes)
    reused = [shard for shard in output.shards if _is_intact(shard, proved_before, root)]
    intended = _write_side_files(output, root)
    for shard in output.shards:
        if shard not in reused:
            shard.create(root)
    written = WrittenConfig(_open_output(root, plan))
    proof_plan = plan_proof(source.model, written.watched_model(), plan.draft.lossy)

    flusher = ThreadPoolExecutor(_FLUSH_THREADS)
    try:
        schedule = _Schedule(output, reused, proof_plan.checks, source.watcher, staging, flusher)
        source_checksums = [Step(task.run, task.size) for task in source.checksum_tasks()]
        run_steps([*source_checksums, *schedule.steps], workers, "converting")
        schedule.wait_for_disk()
    finally:
        flusher.shutdown(cancel_futures=True)

    result = conclude(proof_plan, schedule.comparisons(), request.policy)
    digests = {name: proved_before[name] for shard in reused for name in shard.sizes} | schedule.digests()
    # Weights that differ come first: they would also contradict a config that is right.
    if result.proof.verdict != "different":
        confirm_digests(intended, digests)
        # A label that was copied is the source's, and its faults are reported as that.
        if not plan.unchanged:
            written.confirm()
    return Written(result.proof, tuple(result.faults), digests, len(reused))


def _recipe(source: Model, plan: Plan, output: Output, request: Request) -> str:
    """A digest that is the same for two runs only if they would write the same bytes from the same files."""
    stamps = [(name, file.stamp) for name, file in source.folder.files.items() if isinstance(file, LocalFile)]
    inputs = (__version__, stamps, request.recipe, plan.draft.rewrites, sorted(output.documents.items()))
    digest = hashlib.sha256(repr(inputs).encode(errors="replace"))
    for shard in output.shards:
        digest.update(shard.header)
    return digest.hexdigest()


def _is_intact(shard: Shard, proved: Digests, root: Path) -> bool:
    """Whether an interrupted run proved all the shard's files, and they have not changed since."""
    if not shard.sizes or not shard.sizes.keys() <= proved.keys():
        return False
    return _hash_files(root, shard.sizes).items() <= proved.items()


def _hash_files(root: Path, names: Iterable[str]) -> Digests:
    return {name: sha256_of(LocalFile(root / name, name)) for name in names}


def _write_side_files(output: Output, root: Path) -> Digests:
    """Write everything but the weights. Returns the digest that each file should have."""
    for name in (*output.copies, *output.documents):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
    intended = {}
    for name, file in output.copies.items():
        intended[name] = _copy(file, root / name)
    for name, content in output.documents.items():
        (root / name).write_bytes(content)
        intended[name] = hashlib.sha256(content).hexdigest()
    return intended


def _copy(file: File, path: Path) -> str:
    """Copy a file of any size. Returns the sha256 of what was read."""
    digest = hashlib.sha256()
    with path.open("wb") as copy:
        for offset in range(0, file.size, _COPY_BYTES):
            chunk = file.read(offset, _COPY_BYTES)
            digest.update(chunk)
            copy.write(chunk)
    return digest.hexdigest()


def _open_output(root: Path, plan: Plan) -> Model:
    """Open the output with the ordinary reader. Its headers and configs are on disk; its values will be."""
    if plan.unchanged:
        # The source's values may have shown another zero format than its label states.
        return open_model(open_folder(root), ReadOptions(headers_only=True, zero_format=plan.layout.zero_format))
    model = open_model(open_folder(root), ReadOptions(headers_only=True))
    if errors := errors_among(model.faults):
        raise CheckpointError(*errors)
    return model


class _Schedule:
    """The steps of a conversion, in order, and their results once they have run.

    For each shard: write it, start its flush, hash, open and prove it while the disk catches up, and note it as proved.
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
        # The step that writes each module or tensor. Those of a reused shard have none.
        self._writer_of: dict[str, Step[None]] = {}
        self.steps: list[Step[Any]] = []

        small_files = {name: output.sizes[name] for name in (*output.copies, *output.documents)}
        self._add_hashes(small_files, after=[])
        self._add_flush(small_files, after=[])
        for shard, own_checks in zip(output.shards, _checks_by_shard(checks, output.shards), strict=True):
            if shard in reused:
                self._add_reused_shard(shard, own_checks)
            else:
                self._add_new_shard(shard, own_checks)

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
        flush_started = self._add_flush(shard.sizes, after=writes)
        hashes = self._add_hashes(shard.sizes, after=[flush_started])
        opened = self._add_opening(shard, after=writes)
        proofs = self._add_proofs(checks)
        self.steps.append(Step(partial(self._note_if_proved, hashes, proofs), after=[*hashes, opened, *proofs]))

    def _add_reused_shard(self, shard: Shard, checks: list[Check]) -> None:
        # The interrupted run may not have flushed it, and the proof must count every weight.
        self._add_flush(shard.sizes, after=[])
        self._add_opening(shard, after=[])
        self._add_proofs(checks)

    def _add_writes(self, shard: Shard) -> list[Step[None]]:
        steps = []
        for batch in batches(shard.jobs, job_bytes):
            step = Step(partial(self._write, shard, batch.items), batch.size, python_bound=batch.python_bound)
            self._writer_of |= {name: step for job in batch.items for name in job.holds}
            steps.append(step)
        self.steps += steps
        return steps

    def _add_flush(self, names: Iterable[str], after: Sequence[Step[Any]]) -> Step[list[Future[None]]]:
        step = Step(partial(self._start_flush, names), after=after)
        self._flushes.append(step)
        self.steps.append(step)
        return step

    def _add_hashes(self, sizes: Mapping[str, int], after: Sequence[Step[Any]]) -> list[Step[Digests]]:
        steps = []
        for batch in batches(sizes, lambda name: sizes[name]):
            steps.append(Step(partial(_hash_files, self._staging.folder, batch.items), after=after))
        self._hashes += steps
        self.steps += steps
        return steps

    def _add_opening(self, shard: Shard, after: Sequence[Step[Any]]) -> Step[None]:
        step = Step(partial(confirm_library_opens, shard, self._staging.folder), after=after, python_bound=True)
        self.steps.append(step)
        return step

    def _add_proofs(self, checks: list[Check]) -> list[Step[list[Compared]]]:
        steps = []
        for batch in batches(checks, lambda check: check.size):
            needs = (name for check in batch.items for name in check.needs)
            writes = {self._writer_of[name] for name in needs if name in self._writer_of}
            steps.append(Step(partial(_run_checks, batch.items), batch.size, list(writes), batch.python_bound))
        self._proofs += steps
        self.steps += steps
        return steps

    # These run on the worker threads.

    def _write(self, shard: Shard, jobs: list[Job]) -> None:
        shard.write(jobs, self._staging.folder)
        self._watcher.stop_on_errors()

    def _start_flush(self, names: Iterable[str]) -> list[Future[None]]:
        return [self._flusher.submit(flush, self._staging.folder / name) for name in names]

    def _note_if_proved(self, hashes: list[Step[Digests]], proofs: list[Step[list[Compared]]]) -> None:
        """Offer a shard for reuse, should this run be killed."""
        if not any(errors_among(compared.faults) for compared in _comparisons_from(proofs)):
            self._staging.record_proved(_digests_from(hashes))


def _checks_by_shard(checks: Iterable[Check], shards: Sequence[Shard]) -> list[list[Check]]:
    """For each shard, the checks that can run once it and those before it are written."""
    shard_of: dict[str, int] = {}
    for number, shard in enumerate(shards):
        shard_of |= {name: number for job in shard.jobs for name in job.holds}
    by_shard: list[list[Check]] = [[] for _ in shards]
    for check in checks:
        # A tensor that no job holds was not planned, and opening its shard reports that.
        last_needed = max((shard_of.get(name, 0) for name in check.needs), default=0)
        by_shard[last_needed].append(check)
    return by_shard


def _run_checks(checks: list[Check]) -> list[Compared]:
    return [check.run() for check in checks]


def _digests_from(steps: list[Step[Digests]]) -> Digests:
    return {name: digest for step in steps for name, digest in step.result.items()}


def _comparisons_from(steps: list[Step[list[Compared]]]) -> list[Compared]:
    return [compared for step in steps for compared in step.result]
