"""Open a checkpoint, survey it, and run every check that needs no more. Each command begins here."""

from dataclasses import dataclass, replace
from functools import cached_property

from gptqkit.formats.architectures.blueprint import Blueprint
from gptqkit.formats.architectures.table import blueprint_of
from gptqkit.formats.architectures.unlisted import fallback_blueprint
from gptqkit.formats.architectures.wrapped_decoder import wrapped_blueprint
from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.faults import CheckpointError, Fault
from gptqkit.formats.layouts.reading import ReadOptions
from gptqkit.formats.model import Linear, Model, bound
from gptqkit.formats.reader import open_model
from gptqkit.formats.receipt import read_receipt
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.survey import Survey, survey
from gptqkit.formats.workers import Task, Workers
from gptqkit.validators.engines.summary import ModelSummary
from gptqkit.validators.rules import skipped
from gptqkit.validators.rules.catalogue import CHECKS
from gptqkit.validators.rules.subject import Check, Subject

# Scales, zero points and g_idx are about this fraction of a module's bytes.
_SURVEYED_FRACTION = 32


@dataclass(frozen=True)
class Audit(Subject):
    """A checkpoint whose specs are measured, with what is wrong with it so far. `scan` reads the rest."""

    receipt: Json | None
    faults: tuple[Fault, ...]
    skipped: tuple[str, ...]  # the checks that could not run

    @cached_property
    def summary(self) -> ModelSummary:
        """What engines judge it by, worked out once for the verdicts and for the conversions that they suggest."""
        return ModelSummary(self.model, self.blueprint, self.options.headers_only)


def audit_folder(folder: Folder, options: ReadOptions, workers: Workers, architecture: bool = True) -> Audit:
    """Audit a checkpoint. Raises CheckpointError if it cannot be opened at all.

    Without `architecture`, its tensors are not compared with those that its config calls for.
    """
    model = open_model(folder, options)
    faults = [*folder.notes, *model.faults]
    skips = []

    receipt = None
    try:
        receipt = read_receipt(folder)
    except CheckpointError as error:
        # The checkpoint can be read without its receipt.
        faults += [replace(fault, fatal=False) for fault in error.faults]

    surveys: dict[str, Survey] = {}
    if options.headers_only:
        skips.append(skipped.VALUES)
    else:
        surveys, undecodable = _survey_modules(model, workers)
        faults += undecodable
        model = _with_measured_specs(model, surveys)

    blueprint = None
    try:
        found = _find_blueprint(model) if architecture else None
        if isinstance(found, str):
            skips.append(skipped.architecture(found))
        else:
            blueprint = found
    except CheckpointError as error:
        faults += error.faults

    subject = Subject(model, options, surveys, blueprint, checks_architecture=architecture)
    if standard := subject.standard.blueprint:
        skips += skipped.undescribed_parts(standard)
    for check in CHECKS:
        faults += _run_check(check, subject)
    faults += [skip.as_fault() for skip in skips]
    unchecked = tuple(name for skip in skips for name in skip.checks)
    return Audit(model, options, surveys, blueprint, receipt, tuple(faults), unchecked)


def _survey_modules(model: Model, workers: Workers) -> tuple[dict[str, Survey], list[Fault]]:
    """Each module's survey, and the faults of those whose values cannot be decoded."""

    def survey_one(linear: Linear) -> Survey | tuple[Fault, ...]:
        try:
            return survey(linear.spec, linear.groups())
        except CheckpointError as error:
            return error.faults

    tasks = [
        Task(bound(survey_one, linear), linear.spec.packed_bytes // _SURVEYED_FRACTION)
        for linear in model.linears.values()
    ]
    surveys = {}
    faults: list[Fault] = []
    for name, result in zip(model.linears, workers.run(tasks, "surveying"), strict=True):
        if isinstance(result, Survey):
            surveys[name] = result
        else:
            faults += result
    return surveys, faults


def _with_measured_specs(model: Model, surveys: dict[str, Survey]) -> Model:
    """The model as its values show it. A module without a survey is unreadable."""
    linears = {name: model.linears[name].measured(found.spec, found.order.digest) for name, found in surveys.items()}
    unreadable = model.unreadable | (model.linears.keys() - surveys.keys())
    return replace(model, linears=linears, unreadable=unreadable)


def _find_blueprint(model: Model) -> Blueprint | str:
    """The tensors that the config calls for, or the reason why they are not known."""
    found = blueprint_of(model) or fallback_blueprint(model)
    if isinstance(found, Blueprint):
        return found
    dense = [name.removesuffix(".weight") for name in model.tensors]
    return wrapped_blueprint(model.config, {*model.linears, *model.unreadable, *dense}) or found


def _run_check(check: Check, subject: Subject) -> list[Fault]:
    """The check's faults, with any that stopped it."""
    faults: list[Fault] = []
    try:
        faults.extend(check(subject))
    except CheckpointError as error:
        faults.extend(error.faults)
    return faults
