"""Run the rules on one checkpoint, from the cheapest to the dearest. `validate`, `verify` and `convert` share this."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from gptqkit.formats.architectures.blueprint import Blueprint
from gptqkit.formats.architectures.meta_model import fallback_blueprint
from gptqkit.formats.architectures.table import blueprint_of
from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.dtypes import Array
from gptqkit.formats.faults import CheckpointError, Fault
from gptqkit.formats.layer import Layer
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.reader import ReadOptions, open_model
from gptqkit.formats.receipt import read_receipt
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.tensor import ComputedTensor, Tensor
from gptqkit.formats.workers import Task, Workers, batched
from gptqkit.validators.rules import architecture, payload, quantization_config
from gptqkit.validators.rules.groups import Survey, survey
from gptqkit.validators.rules.receipt import receipt_checks
from gptqkit.validators.rules.tokenizer import check_tokenizer

NEED_VALUES = ("scales", "codes", "zero points", "g_idx", "bias and tensor values", "tokenizer", "receipt checksums")


class Audit:
    """Opens the checkpoint and checks it against its own label. Raises CheckpointError if it cannot be opened."""

    def __init__(self, folder: Folder, options: ReadOptions, workers: Workers) -> None:
        self.options, self.workers = options, workers
        self.model = model = open_model(folder, options)
        self.faults: list[Fault] = list(model.faults)
        self.skipped: list[str] = []
        self.surveys: dict[str, Survey] | None = None
        self.blueprint: Blueprint | None = None
        self.receipt: Json | None = None
        self._scanned: set[str] = set()
        self.guarded(self._read_receipt)
        if options.headers_only:
            self._skip(NEED_VALUES, "only headers were read", "Run without --headers-only to check the values.")
        else:
            self._survey()
        self.faults += quantization_config.check_files(model)
        self.guarded(lambda: self.faults.extend(quantization_config.check_label(model, self.surveys)))
        self.faults += quantization_config.check_fused_sets(model)
        self.faults += architecture.check_names(model)

    def guarded(self, step: Callable[[], object]) -> None:
        try:
            step()
        except CheckpointError as error:
            self.faults.extend(error.faults)

    def _read_receipt(self) -> None:
        try:
            self.receipt = read_receipt(self.model.folder)
        except CheckpointError as error:
            self.faults += [replace(fault, fatal=False) for fault in error.faults]

    def _skip(self, checks: tuple[str, ...], reason: str, fix: str) -> None:
        self.skipped += checks
        self.faults.append(Fault("check-skipped", f"Not checked, since {reason}: {', '.join(checks)}.", fix=fix))

    def _survey(self) -> None:
        model, surveys = self.model, {}
        found: dict[str, list[Fault]] = {name: [] for name in model.linears}

        def look(linear: Linear) -> None:
            try:
                surveys[linear.name] = survey(model, linear, self.options.zero_rule is not None, found[linear.name])
            except CheckpointError as error:
                found[linear.name] += error.faults

        tasks = [Task(partial(look, linear), linear.spec.packed_bytes // 32) for linear in model.linears.values()]
        self.workers.run(batched(tasks), "surveying")
        self.faults += [fault for faults in found.values() for fault in faults]
        for name in model.linears.keys() - surveys.keys():
            del model.linears[name]
            model.unreadable.add(name)
        self.surveys = surveys
        if model.layout in ("gptq", "gptq-v2") and not self.options.zero_format:
            self.guarded(lambda: self.faults.extend(payload.check_asymmetric_convention(model)))

    def check_architecture(self) -> None:
        self.guarded(self._check_architecture)

    def _check_architecture(self) -> None:
        model, headers_only = self.model, self.options.headers_only
        found = blueprint_of(model) or fallback_blueprint(model)
        if isinstance(found, str):
            checks = ("missing tensors", "sizes", "biases", "the head", "tokenizer")
            self._skip(checks, found, "Conversion and its proof do not need them. A newer transformers may know it.")
            return
        self.blueprint = found
        self.faults += architecture.check_architecture(model, found, headers_only)
        embedding = model.tensors.get(found.embedding)
        if embedding and embedding.shape and not headers_only:
            self.faults += check_tokenizer(model, embedding.shape[0])

    def receipt_tasks(self) -> list[Task]:
        tasks = receipt_checks(self.model, self.receipt, self.faults) if self.receipt else []
        return [] if self.options.headers_only else tasks

    def watched(self) -> Model:
        """The model, with the checks of the bulk data run on whatever is first read through it."""

        def layer(linear: Linear) -> Layer:
            loaded = linear.layer()
            if linear.name not in self._scanned:
                self._scanned.add(linear.name)
                self.faults.extend(payload.check_codes(linear, loaded))
            return loaded

        def blocks(name: str, tensor: Tensor) -> Iterator[Array]:
            yield from tensor.blocks() if name in self._scanned else payload.checked_blocks(name, tensor, self.faults)
            self._scanned.add(name)

        return replace(
            self.model,
            linears={name: replace(x, layer=partial(layer, x)) for name, x in self.model.linears.items()},
            tensors={
                name: ComputedTensor(x.dtype, x.shape, x.file, partial(blocks, name, x))
                for name, x in self.model.tensors.items()
            },
        )

    def scan(self, observe: Callable[[Linear, Layer], object] | None = None) -> None:
        """Read everything once."""
        model, first = self.watched(), len(self.faults)

        def read_linear(linear: Linear) -> None:
            layer = linear.layer()
            if observe:
                observe(linear, layer)

        def read_tensor(tensor: Tensor) -> None:
            for _ in tensor.blocks():
                pass

        tasks = self.receipt_tasks()
        if not self.options.headers_only:
            tasks += [Task(partial(self.guarded, partial(read_tensor, x)), x.nbytes) for x in model.tensors.values()]
            tasks += [
                Task(partial(self.guarded, partial(read_linear, x)), x.spec.packed_bytes)
                for x in model.linears.values()
            ]
        self.workers.run(batched(tasks), "validating")
        self.faults[first:] = sorted(self.faults[first:], key=place_order)
        self.check_unchanged()

    def check_unchanged(self) -> None:
        self.faults += [
            Fault("source-changed", "The file changed while it was being read.", name, fatal=True)
            for name in self.model.folder.changed_files()
        ]


def place_order(fault: Fault) -> list[str]:
    """Threads find faults in any order. This gives the same report every time, with layer 2 before layer 10."""
    return [part.zfill(9) if part.isdigit() else part for part in (fault.tensor or fault.file or "").split(".")]
