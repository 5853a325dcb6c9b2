"""TRANSITIONAL: the old mutable audit, until convert, verify and probe take the record."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from gptqkit.formats.dtypes import Array
from gptqkit.formats.faults import Fault
from gptqkit.formats.layer import Layer
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.reader import ReadOptions
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.tensor import ComputedTensor, Tensor
from gptqkit.formats.workers import Task, Workers
from gptqkit.validators.audit import audit_folder
from gptqkit.validators.rules import payload
from gptqkit.validators.rules.receipt import check_listing, checksum_tasks
from gptqkit.validators.scan import check_unchanged, scan


class Audit:
    def __init__(self, folder: Folder, options: ReadOptions, workers: Workers, architecture: bool = False) -> None:
        self.record = record = audit_folder(folder, options, workers, architecture)
        self.options, self.workers, self.model = options, workers, record.model
        self.faults: list[Fault] = list(record.faults)
        self.blueprint, self.receipt = record.blueprint, record.receipt
        self._scanned: set[str] = set()

    def receipt_tasks(self) -> list[Task[None]]:
        self.faults += check_listing(self.model, self.receipt)

        def run(task: Task[list[Fault]]) -> None:
            self.faults.extend(task.run())

        tasks = [] if self.options.headers_only else checksum_tasks(self.model, self.receipt)
        return [Task(partial(run, task), task.size) for task in tasks]

    def watched(self) -> Model:
        def layer(linear: Linear) -> Layer:
            loaded = linear.layer()
            if linear.name not in self._scanned:
                self._scanned.add(linear.name)
                self.faults.extend(payload.check_codes(linear, loaded))
            return loaded

        def blocks(name: str, tensor: Tensor) -> Iterator[Array]:
            watching, start = name not in self._scanned, 0
            for block in tensor.blocks():
                if watching and (fault := payload.check_block(name, tensor, block, start)):
                    watching = False
                    self.faults.append(fault)
                start += len(block)
                yield block
            self._scanned.add(name)

        return replace(
            self.model,
            linears={name: replace(x, layer=partial(layer, x)) for name, x in self.model.linears.items()},
            tensors={
                name: ComputedTensor(x.dtype, x.shape, x.file, partial(blocks, name, x))
                for name, x in self.model.tensors.items()
            },
        )

    def scan(self) -> None:
        self.faults += scan(self.record, self.workers).faults

    def check_unchanged(self) -> None:
        self.faults += check_unchanged(self.model.folder)
