"""Read every byte of an audited checkpoint once: its codes, its other tensors and its receipt's checksums."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from gptqkit.formats.dtypes import magnitude_bits, number_from
from gptqkit.formats.faults import SOURCE_CHANGED, CheckpointError, Fault
from gptqkit.formats.layer import Layer
from gptqkit.formats.model import Linear
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.tensor import Tensor
from gptqkit.formats.workers import Task, Workers
from gptqkit.validators.audit import Audit
from gptqkit.validators.findings import in_place_order
from gptqkit.validators.rules import payload
from gptqkit.validators.rules.receipt import check_listing, checksum_tasks


@dataclass(frozen=True)
class ModuleStatistics:
    """Figures for a module's heat maps. `code_usage` is the entropy of a sample of codes, as a share of their bits."""

    module: str
    smallest_scale: float
    largest_scale: float
    code_usage: float


@dataclass(frozen=True, slots=True)
class Scan:
    """What reading one tensor, one module or a whole checkpoint showed."""

    faults: tuple[Fault, ...] = ()
    statistics: tuple[ModuleStatistics, ...] = ()


def scan(audit: Audit, workers: Workers, statistics: bool = False) -> Scan:
    """Check the values that the audit left unread. If only headers may be read, check just the receipt's list."""
    model = audit.model
    faults = check_listing(model, audit.receipt)
    measured: list[ModuleStatistics] = []
    if not audit.options.headers_only:
        tasks = [Task(partial(_scan_checksum, task), task.size) for task in checksum_tasks(model, audit.receipt)]
        for name, tensor in model.tensors.items():
            tasks.append(Task(partial(_scan_tensor, name, tensor), tensor.nbytes))
        for linear in model.linears.values():
            size = linear.spec.packed_bytes
            tasks.append(Task(partial(_scan_module, linear, statistics), size, held=size))
        for part in workers.run(tasks, "validating"):
            faults += part.faults
            measured += part.statistics
    return Scan((*in_place_order(faults), *check_unchanged(model.folder)), tuple(measured))


def check_unchanged(folder: Folder) -> list[Fault]:
    """A fault for each file that has changed since the folder was listed."""
    message = "The file changed while it was being read."
    return [Fault(SOURCE_CHANGED, message, name, fatal=True, cause="while read") for name in folder.changed_files()]


def _scan_checksum(checksum: Task[list[Fault]]) -> Scan:
    return Scan(tuple(checksum.run()))


def _scan_tensor(name: str, tensor: Tensor) -> Scan:
    first_row = 0
    try:
        for block in tensor.blocks():
            if fault := payload.check_block(name, tensor, block, first_row):
                return Scan((fault,))
            first_row += len(block)
    except CheckpointError as error:
        return Scan(error.faults)
    return Scan()


def _scan_module(linear: Linear, statistics: bool) -> Scan:
    try:
        layer = linear.layer()
    except CheckpointError as error:
        return Scan(error.faults)
    faults = tuple(payload.check_codes(linear, layer))
    if not statistics:
        return Scan(faults)
    return Scan(faults, (_statistics_of(linear.name, layer),))


def _statistics_of(name: str, layer: Layer) -> ModuleStatistics:
    magnitudes = magnitude_bits(layer.scales)
    if magnitudes.any():
        magnitudes = magnitudes[magnitudes > 0]  # a pruned output's zero would hide the true range
    smallest = number_from(magnitudes.min(), layer.scales.dtype)
    largest = number_from(magnitudes.max(), layer.scales.dtype)

    codes, _ = payload.sample_codes(layer, rows=128, columns=256)
    counts = np.bincount(codes.ravel())
    shares = counts[counts > 0] / counts.sum()
    entropy = abs(float((shares * np.log2(shares)).sum()))
    return ModuleStatistics(name, smallest, largest, entropy / layer.bits)
