"""In `verify`: account for the adapter that a conversion put in its output, which is no part of the model."""

from collections.abc import Collection
from typing import NamedTuple

from gptqkit.formats.adapters.files import CARRIED_FOLDER
from gptqkit.formats.adapters.history import Step, kinds_of, recorded_steps
from gptqkit.formats.adapters.reader import open_adapter
from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.faults import CheckpointError, Fault
from gptqkit.formats.model import Model
from gptqkit.formats.receipt import read_receipt
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.workers import Workers
from gptqkit.validators.proof.adapter import prove_adapter

_PREFIX = f"{CARRIED_FOLDER}/"


class Accounted(NamedTuple):
    """The files that need no comparison as files, and what is wrong with them."""

    files: Collection[str] = ()
    faults: Collection[Fault] = ()


def compare_carried(left: Model, right: Model, workers: Workers) -> Accounted:
    """Compare the two sides' adapters, each on its own model, if a receipt says that either was carried.

    One that only a conversion's output has is left to the checksums in its receipt.
    """
    if not (_receipt(left).get("adapter") or _receipt(right).get("adapter")):
        return Accounted()
    folders = [_subfolder(model.folder) for model in (left, right)]
    files = {_PREFIX + name for folder in folders for name in folder.files}
    if not all(folder.files for folder in folders):
        holder = left if folders[0].files else right
        return Accounted(files & _receipt(holder).get("files", {}).keys())
    try:
        adapters = [open_adapter(folder) for folder in folders]
    except CheckpointError:
        return Accounted()
    _, faults = prove_adapter(left, right, adapters[0], adapters[1], workers)
    return Accounted(files, faults)


def moves_between(left: Model, right: Model) -> list[str]:
    """The kinds of move that the hidden channels of only one side have undergone."""
    return kinds_of(set(_history(left)) ^ set(_history(right)))


def _subfolder(folder: Folder) -> Folder:
    files = {name.removeprefix(_PREFIX): file for name, file in folder.files.items() if name.startswith(_PREFIX)}
    return Folder(f"{folder.title}/{CARRIED_FOLDER}", files)


def _receipt(model: Model) -> Json:
    """The model's receipt, or nothing. The audit reports one that is malformed."""
    try:
        return read_receipt(model.folder) or {}
    except CheckpointError:
        return {}


def _history(model: Model) -> tuple[Step, ...]:
    try:
        return recorded_steps(_receipt(model) or None)
    except CheckpointError:
        return ()
