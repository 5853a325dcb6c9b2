"""Write the planned output, read it back from disk, and prove it equal to the source."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from gptqkit import __version__
from gptqkit.converter.output import Output
from gptqkit.converter.plan import Plan
from gptqkit.converter.read_back import confirm_digests, confirm_library_opens
from gptqkit.converter.request import Request
from gptqkit.converter.schedule import Digests, Schedule, hash_files
from gptqkit.converter.shards import Shard
from gptqkit.converter.source import AuditedSource
from gptqkit.converter.staging import Staging
from gptqkit.converter.tuning import release_freed_memory
from gptqkit.formats.faults import CheckpointError, Fault, errors_among
from gptqkit.formats.layouts.reading import ReadOptions
from gptqkit.formats.model import Model
from gptqkit.formats.reader import open_model
from gptqkit.formats.scheduler import Step
from gptqkit.formats.sources.folder import File, LocalFile, open_folder
from gptqkit.formats.workers import Workers
from gptqkit.validators.proof.prover import conclude, plan_proof
from gptqkit.validators.proof.records import Proof
from gptqkit.validators.proof.written_config import WrittenConfig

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
        confirm_library_opens(shard, root)
    release_freed_memory()
    written = WrittenConfig(_open_output(root, plan))
    release_freed_memory()
    proof_plan = plan_proof(source.model, written.watched_model(), plan.draft.lossy)
    release_freed_memory()

    flusher = ThreadPoolExecutor(_FLUSH_THREADS)
    try:
        schedule = Schedule(output, reused, proof_plan.checks, source.watcher, staging, flusher)
        source_checksums = [Step(task.run, task.size) for task in source.checksum_tasks()]
        workers.run_steps([*source_checksums, *schedule.steps], "converting")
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
    return hash_files(root, shard.sizes).items() <= proved.items()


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
