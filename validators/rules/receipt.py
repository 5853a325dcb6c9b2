"""Check a converted folder against its receipt. These run with the scan, since checksums read every byte."""

from functools import partial

from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.faults import Fault
from gptqkit.formats.model import Model
from gptqkit.formats.receipt import RECEIPT, RECEIPT_MISMATCH, sha256_of
from gptqkit.formats.sources.folder import File
from gptqkit.formats.sources.suffixes import WEIGHT_SUFFIXES
from gptqkit.formats.workers import Task

# Publishers edit these after converting, and they play no part in serving.
_PROSE = (".md", ".gitattributes", "LICENSE", "NOTICE")


def check_listing(model: Model, receipt: Json | None) -> list[Fault]:
    """Compare the layout and the files' names and sizes with the receipt's."""
    if receipt is None:
        return []
    faults = []
    files = model.folder.files
    if receipt["layout"] != model.layout.name:
        message = f"The receipt says that the layout is {receipt['layout'][:40]!r}, but it is {model.layout.name}."
        faults.append(Fault(RECEIPT_MISMATCH, message, RECEIPT, cause="layout"))
    for name in files:
        holds_weights = name in model.weight_files or name.endswith(WEIGHT_SUFFIXES)
        if holds_weights and name not in receipt["files"]:
            faults.append(Fault(RECEIPT_MISMATCH, "This weights file is not in the receipt.", name, cause="unlisted"))
    for name, entry in _binding_entries(receipt).items():
        if name not in files:
            faults.append(Fault(RECEIPT_MISMATCH, "The receipt lists this file, and it is gone.", name, cause="gone"))
        elif files[name].size != entry.get("size"):
            faults.append(Fault(RECEIPT_MISMATCH, "The file's size is not the one in the receipt.", name, cause="size"))
    return faults


def checksum_tasks(model: Model, receipt: Json | None) -> list[Task[list[Fault]]]:
    """A task for each listed file of the right size, which compares its sha256 with the receipt's."""
    if receipt is None:
        return []
    tasks = []
    for name, entry in _binding_entries(receipt).items():
        file = model.folder.files.get(name)
        if file is not None and file.size == entry.get("size"):
            tasks.append(Task(partial(_check_sha256, file, entry.get("sha256")), file.size))
    return tasks


def _binding_entries(receipt: Json) -> dict[str, Json]:
    return {name: entry for name, entry in receipt["files"].items() if not name.endswith(_PROSE)}


def _check_sha256(file: File, recorded: object) -> list[Fault]:
    if sha256_of(file) == recorded:
        return []
    return [Fault(RECEIPT_MISMATCH, "The file's sha256 is not the one in the receipt.", file.name, cause="sha256")]
