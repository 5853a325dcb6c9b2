"""Write the planned output, read it back from disk, and prove it equal to the source."""

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from gptqkit.converter.scheduler import Task, batched, batches, is_fiddly, run_graph
from gptqkit.converter.shards import Shard, job_bytes
from gptqkit.converter.staging import Staging, flush
from gptqkit.formats.config_files import QUANTIZATION_FILES
from gptqkit.formats.containers.weight_files import WEIGHT_SUFFIXES
from gptqkit.formats.faults import CheckpointError, Fault
from gptqkit.formats.layouts.base import Job
from gptqkit.formats.model import Model
from gptqkit.formats.reader import ReadOptions, open_model
from gptqkit.formats.receipt import RECEIPT, sha256_of
from gptqkit.formats.sources.folder import File, LocalFile, open_folder
from gptqkit.formats.workers import Task as Chore
from gptqkit.formats.workers import Workers
from gptqkit.validators.proof.prover import Proof, Prover

_FLUSH_THREADS = 4  # they wait on the disk, not the processor
_COPY_BYTES = 1 << 22
_STALE = (*QUANTIZATION_FILES, RECEIPT, "recipe.yaml")


def side_files(source: Model, raw: bool) -> dict[str, File]:
    """Everything but the weights and the files that describe their old form."""
    return {
        name: file
        for name, file in source.folder.files.items()
        if name not in _STALE
        and name not in source.weight_files
        and not name.endswith(WEIGHT_SUFFIXES)
        and not name.startswith("triton_models/")
        and (not name.rpartition("/")[2].startswith(".") or name == ".gitattributes")
        # lmdeploy's own converter keeps the index, and nothing reads it there.
        and (raw or not name.endswith(".index.json"))
    }


@dataclass
class Output:
    shards: list[Shard]
    documents: dict[str, bytes]
    copies: dict[str, File]

    @property
    def sizes(self) -> dict[str, int]:
        sizes = {name: file.size for name, file in self.copies.items()}
        sizes |= {name: len(content) for name, content in self.documents.items()}
        return sizes | {name: size for shard in self.shards for name, size in shard.sizes.items()}

    def recipe(self, source: Model, choices: object) -> str:
        """The same for two runs only if they would write the same bytes from the same files."""
        stamps = [(name, file.stamp) for name, file in source.folder.files.items() if isinstance(file, LocalFile)]
        digest = hashlib.sha256(repr((stamps, choices, sorted(self.documents.items()))).encode(errors="replace"))
        for shard in self.shards:
            digest.update(shard.header)
        return digest.hexdigest()


@dataclass
class Pipeline:
    """`stop_on_errors` raises once the source has shown an error, so that a doomed run ends early."""

    source: Model
    output: Output
    staging: Staging
    workers: Workers
    lossy: set[str]
    stop_on_errors: Callable[[], None]
    digests: dict[str, str] = field(default_factory=dict)
    reused: int = 0
    _flushes: list[Future[None]] = field(default_factory=list)

    def run(self, recipe: str, extra: Sequence[Chore[None]]) -> tuple[Proof, list[Fault]]:
        proved = self.staging.prepare(recipe, self.output.sizes)
        kept = [shard for shard in self.output.shards if self._is_intact(shard, proved)]
        self.reused = len(kept)
        self._write_small_files()
        for shard in self.output.shards:
            if shard not in kept:
                shard.create(self.staging.folder)
        # Headers and configs are on disk, so the ordinary reader can open the output. Values are read as they come.
        written = open_model(open_folder(self.staging.folder), ReadOptions(headers_only=True))
        if errors := [fault for fault in written.faults if fault.is_error]:
            raise CheckpointError(*errors)
        prover = Prover(self.source, written, self.lossy)
        with ThreadPoolExecutor(_FLUSH_THREADS) as flusher:
            try:
                tasks = [Task(task.run, task.size) for task in extra] + self._tasks(prover, kept, flusher)
                run_graph(tasks, self.workers, "converting")
                for future in self._flushes:
                    future.result()
            finally:
                flusher.shutdown(cancel_futures=True)
        return prover.proof(), prover.faults

    def _is_intact(self, shard: Shard, proved: dict[str, str]) -> bool:
        intact = all(name in proved and self._hash(name) == proved[name] for name in shard.sizes)
        return intact and bool(shard.sizes)

    def _hash(self, name: str) -> str:
        self.digests[name] = sha256_of(LocalFile(self.staging.folder / name, name))
        return self.digests[name]

    def _write_small_files(self) -> None:
        for name in [*self.output.copies, *self.output.documents]:
            path = self.staging.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as target:
                if name in self.output.documents:
                    target.write(self.output.documents[name])
                else:
                    source = self.output.copies[name]
                    for offset in range(0, source.size, _COPY_BYTES):
                        target.write(source.read(offset, _COPY_BYTES))

    def _tasks(self, prover: Prover, kept: list[Shard], flusher: ThreadPoolExecutor) -> list[Task]:
        """Shard by shard: the writes, then the checksums and the proof, while the disk catches up."""
        root, shards = self.staging.folder, self.output.shards

        def write(shard: Shard, jobs: list[Job]) -> None:
            shard.write(jobs, root)
            self.stop_on_errors()

        def start_flush(names: list[str]) -> None:
            self._flushes += [flusher.submit(flush, root / name) for name in names]

        def record(shard: Shard) -> None:
            if any(fault.is_error for fault in prover.faults):
                return
            self.staging.record_proved({name: self.digests[name] for name in shard.sizes})

        stages: list[list[Task]] = [[] for _ in shards]
        writer: dict[str, tuple[int, list[Task]]] = {}
        for number, shard in enumerate(shards):
            for jobs, size in batches(shard.jobs, job_bytes):
                own = [] if shard in kept else [Task(partial(write, shard, jobs), size, (), is_fiddly(jobs, size))]
                stages[number] += own
                writer |= {name: (number, own) for job in jobs for name in job.holds}
        checks: list[list[Task]] = [[] for _ in shards]
        for check in prover.checks:
            sources = [writer[name] for name in check.needs]
            after = [task for _, tasks in sources for task in tasks]
            checks[max((number for number, _ in sources), default=0)].append(Task(check.run, check.size, after))
        small = [*self.output.copies.keys() | self.output.documents.keys()]
        tasks = [Task(partial(self._hash, name)) for name in small]
        for shard, writes, proofs in zip(shards, stages, map(batched, checks), strict=True):
            sealed = Task(partial(start_flush, [*shard.sizes, *(small if shard is shards[0] else ())]), after=writes)
            names = [] if shard in kept else shard.sizes
            hashes = [Task(partial(self._hash, name), after=[sealed]) for name in names]
            tasks += [*writes, sealed, *hashes, *proofs, Task(partial(record, shard), after=[sealed, *hashes, *proofs])]
        return tasks
