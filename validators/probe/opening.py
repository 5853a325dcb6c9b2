"""Open a checkpoint or its base for running, and stop at the faults that would make a run meaningless."""

from dataclasses import dataclass

from gptqkit.formats.faults import CannotRunError, CheckpointError, Fault, errors_among
from gptqkit.formats.layouts.reading import ReadOptions
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.workers import Workers
from gptqkit.validators.audit import Audit, audit_folder
from gptqkit.validators.findings import Policy
from gptqkit.validators.pasting import fill_in
from gptqkit.validators.probe.skeleton import build_skeleton
from gptqkit.validators.probe.streamed_model import StreamedModel
from gptqkit.validators.rules.tokenizer import TOKENIZER_MISMATCH
from gptqkit.validators.scan import scan


@dataclass(frozen=True)
class Checkpoint:
    """An audited checkpoint, and the model that runs on its weights."""

    audit: Audit
    streamed: StreamedModel


def open_checkpoint(folder: Folder, options: ReadOptions, policy: Policy, workers: Workers) -> Checkpoint:
    """Audit a checkpoint and build its model. Raises CheckpointError if its faults keep it from running."""
    audit = audit_folder(folder, options, workers)
    errors = errors_among(audit.faults)
    if any(fault.fatal or fault.rule is TOKENIZER_MISMATCH for fault in policy.apply(errors)):
        raise CheckpointError(*errors)
    skeleton = build_skeleton(audit.model)
    try:
        return Checkpoint(audit, StreamedModel(audit.model, skeleton))
    except CannotRunError:
        if errors:  # they say better what is missing
            raise CheckpointError(*errors) from None
        raise


def scan_values(audit: Audit, workers: Workers) -> list[Fault]:
    """Every fault that shows without a run. Raises CheckpointError if something cannot be read."""
    faults = [*audit.faults, *scan(audit, workers).faults]
    if any(fault.fatal for fault in faults):
        raise CheckpointError(*errors_among(faults))
    return faults


def open_base(folder: Folder, source_options: ReadOptions, policy: Policy, workers: Workers) -> StreamedModel:
    """Open the base model. A fault in it raises CannotRunError, since that says nothing about the checkpoint."""
    options = ReadOptions(source_options.zero_rule)  # --zero-format is about the checkpoint alone
    try:
        base = open_checkpoint(folder, options, policy, workers)
        faults = policy.apply([*base.audit.faults, *scan(base.audit, workers).faults])
    except CheckpointError as error:
        raise _faulty_base(folder, error.faults[0]) from None
    for fault in faults:
        if fault.is_error and not fault.config_only:
            raise _faulty_base(folder, fault)
    return base.streamed


def _faulty_base(folder: Folder, fault: Fault) -> CannotRunError:
    place = ": ".join(filter(None, (fault.file, fault.tensor)))
    message = f"The base {folder.title} has a fault of its own ({fault.rule.name}, {place}): {fault.message}"
    return CannotRunError(message, fill_in("`gptqkit validate SRC` lists its faults.", folder), fault.file)
