"""The source of a conversion: audited at the start, and checked further as the conversion reads it.

A scan before the conversion would read every byte twice.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from gptqkit.converter.request import Request
from gptqkit.converter.source_faults import as_reported
from gptqkit.formats.dtypes import Array
from gptqkit.formats.faults import CheckpointError, Fault, errors_among
from gptqkit.formats.layer import BandReader, Layer, Strip
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.sources.resolve import is_remote
from gptqkit.formats.tensor import ComputedTensor, Tensor
from gptqkit.formats.workers import Task, Workers
from gptqkit.validators.audit import Audit, audit_folder
from gptqkit.validators.rules import payload
from gptqkit.validators.rules.receipt import check_listing, checksum_tasks
from gptqkit.validators.scan import check_unchanged


class Watcher:
    """Checks a source's values on their first read, and keeps all of its faults. Any thread may call it."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._lock = threading.Lock()
        self._faults: list[Fault] = []
        self._errors: list[Fault] = []  # as reported: those that stop this conversion
        self._checked_tensors: set[str] = set()

    @property
    def faults(self) -> tuple[Fault, ...]:
        """Every fault found so far."""
        with self._lock:
            return tuple(self._faults)

    def add(self, faults: Sequence[Fault]) -> None:
        """Keep more faults of the source."""
        if not faults:
            return
        errors = errors_among(as_reported(faults, self._request))
        with self._lock:
            self._faults += faults
            self._errors += errors

    def stop_on_errors(self) -> None:
        """Raise CheckpointError if the source has shown an error, so that a doomed run ends early."""
        with self._lock:
            if self._errors:
                raise CheckpointError(*self._errors)

    def watch(self, model: Model) -> Model:
        """The same model, whose codes and tensors are checked as they are read.

        The checks take no lock: at worst two threads find the same fault, and a report gives it once.
        """
        linears = {name: _WatchedModule(linear, self).as_linear() for name, linear in model.linears.items()}
        tensors: dict[str, Tensor] = {}
        for name, tensor in model.tensors.items():
            blocks = partial(self._checked_blocks, name, tensor)
            tensors[name] = ComputedTensor(tensor.dtype, tensor.shape, tensor.file, blocks)
        return replace(model, linears=linears, tensors=tensors)

    def _checked_blocks(self, name: str, tensor: Tensor) -> Iterator[Array]:
        checking = name not in self._checked_tensors
        first_row = 0
        for block in tensor.blocks():
            if checking and (fault := payload.check_block(name, tensor, block, first_row)):
                self.add([fault])
                checking = False  # one fault for a tensor is enough
            first_row += len(block)
            yield block
        # Only now, since a reader may stop before the last block.
        self._checked_tensors.add(name)


@dataclass(slots=True)
class _WatchedModule:
    """A module whose codes are checked on their first read."""

    stored: Linear
    watcher: Watcher
    is_checked: bool = False

    def as_linear(self) -> Linear:
        stored = self.stored
        strips = stored.strips and partial(self._strips, stored.strips)
        bands = stored.bands and partial(self._bands, stored.bands)
        return Linear(stored.name, stored.spec, stored.groups, self._layer, stored.places, stored.order, strips, bands)

    def _layer(self) -> Layer:
        layer = self.stored.layer()
        if not self.is_checked:
            self.is_checked = True
            self.watcher.add(payload.check_codes(self.stored, layer))
        return layer

    def _strips(self, strips: Callable[[], Iterator[Strip]]) -> Iterator[Strip]:
        if not self.is_checked:
            self._layer()  # the checks need the whole module
        return strips()

    def _bands(self, open_bands: Callable[[], BandReader]) -> BandReader:
        """A module is sound if each band looks so. At the first that does not, the whole module is checked."""
        read = open_bands()
        sound_inputs = 0  # counting from the first

        def read_and_check(inputs: slice) -> Layer:
            nonlocal sound_inputs
            band = read(inputs)
            if not self.is_checked and payload.may_be_damaged(band):
                self._layer()
            if inputs.start == sound_inputs:
                sound_inputs = inputs.stop
            self.is_checked |= sound_inputs == self.stored.spec.inputs
            return band

        return read_and_check


@dataclass(frozen=True)
class AuditedSource:
    """A source's audit, with the model to read its values from and the watcher that checks them."""

    audit: Audit
    model: Model
    watcher: Watcher

    @property
    def is_whole(self) -> bool:
        """Whether every file and every module could be read."""
        return self.model.complete and not self.model.unreadable

    def checksum_tasks(self) -> list[Task[None]]:
        """Tasks that compare the files with the source's own receipt, if it has one, and tell the watcher."""

        def compare(checksum: Task[list[Fault]]) -> None:
            self.watcher.add(checksum.run())

        checksums = checksum_tasks(self.audit.model, self.audit.receipt)
        return [Task(partial(compare, checksum), checksum.size) for checksum in checksums]

    def confirm_sound(self) -> None:
        """After the last read: raise CheckpointError if the source has an error, or changed while it was read."""
        self.watcher.add(check_unchanged(self.model.folder))
        self.watcher.stop_on_errors()


def audit_source(folder: Folder, request: Request, workers: Workers) -> AuditedSource:
    """Audit the source. Raises CheckpointError if it cannot be opened at all."""
    # Only a dry run leaves a source on the Hub, and then its headers must do.
    options = replace(request.options, headers_only=is_remote(folder))
    audit = audit_folder(folder, options, workers)
    watcher = Watcher(request)
    watcher.add(audit.faults)
    watcher.add(check_listing(audit.model, audit.receipt))
    return AuditedSource(audit, watcher.watch(audit.model), watcher)
