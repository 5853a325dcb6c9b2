"""Check a converted folder against its receipt."""

from functools import partial

from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.containers.weight_files import WEIGHT_SUFFIXES
from gptqkit.formats.faults import Fault
from gptqkit.formats.model import Model
from gptqkit.formats.receipt import RECEIPT, sha256_of
from gptqkit.formats.sources.folder import File
from gptqkit.formats.workers import Task

# Publishers edit these after converting, and they play no part in serving.
_PROSE = (".md", ".gitattributes", "LICENSE", "NOTICE")


def receipt_checks(model: Model, receipt: Json, faults: list[Fault]) -> list[Task]:
    """Adds the faults that need no reading, and returns the tasks that hash the files."""
    if receipt["layout"] != model.layout:
        message = f"The receipt says that the layout is {receipt['layout'][:40]!r}, but it is {model.layout}."
        faults.append(Fault("receipt-mismatch", message, RECEIPT))
    faults += [
        Fault("receipt-mismatch", "This weights file is not in the receipt.", name)
        for name in model.folder.files
        if name not in receipt["files"] and (name in model.weight_files or name.endswith(WEIGHT_SUFFIXES))
    ]

    def compare(file: File, recorded: object) -> None:
        if sha256_of(file) != recorded:
            faults.append(Fault("receipt-mismatch", "The file's sha256 is not the one in the receipt.", file.name))

    tasks = []
    for name, entry in receipt["files"].items():
        file = model.folder.files.get(name)
        if name.endswith(_PROSE):
            continue
        if file is None:
            faults.append(Fault("receipt-mismatch", "The receipt lists this file, and it is gone.", name))
        elif file.size != entry.get("size"):
            faults.append(Fault("receipt-mismatch", "The file's size is not the one in the receipt.", name))
        else:
            tasks.append(Task(partial(compare, file, entry.get("sha256")), file.size))
    return tasks
