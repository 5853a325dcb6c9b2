"""`gptqkit.json`: what a conversion did, what it proved, and each file's sha256."""

import hashlib
from collections.abc import Iterable

from gptqkit.formats.containers.json_file import Json, read_object
from gptqkit.formats.faults import unreadable
from gptqkit.formats.rule import InEngines, Rule, Topic
from gptqkit.formats.sources.folder import File, Folder

RECEIPT_MISMATCH = Rule(
    "receipt-mismatch",
    "error",
    Topic.FILES,
    explanation="gptqkit.json does not describe the folder: a file differs from its sha256, or a claim is untrue.",
    fix="Convert again from the source. If you changed the folder on purpose, delete gptqkit.json.",
    in_engines=InEngines.NO_EFFECT,
)


RECEIPT = "gptqkit.json"
FORMAT_VERSION = 1
_SHAPE = {"layout": str, "rewrites": list, "compared": dict, "files": dict}


def read_receipt(folder: Folder) -> Json | None:
    if RECEIPT not in folder.files:
        return None
    receipt = read_object(folder.files[RECEIPT], RECEIPT_MISMATCH)
    if receipt.get("format_version") != FORMAT_VERSION:
        message = f"`format_version` is {str(receipt.get('format_version'))[:20]}; this release reads {FORMAT_VERSION}."
        raise unreadable(RECEIPT_MISMATCH, message, RECEIPT, fix="Upgrade gptqkit.")
    for key, kind in _SHAPE.items():
        if not isinstance(receipt.get(key), kind):
            raise unreadable(RECEIPT_MISMATCH, f"`{key}` is missing or malformed.", RECEIPT)
    if not all(isinstance(entry, dict) for entry in (*receipt["rewrites"], *receipt["files"].values())):
        raise unreadable(RECEIPT_MISMATCH, "An entry of `rewrites` or `files` is malformed.", RECEIPT)
    return receipt


def fingerprint(folder: Folder, weight_files: Iterable[str]) -> str:
    """Tells a receipt's source from other checkpoints without reading it all. It is not a checksum."""
    digest = hashlib.sha256()
    for name in sorted(weight_files)[:256]:
        file = folder.files[name]
        digest.update(f"{name} {file.size}".encode(errors="replace") + file.read(0, 1 << 16))
    return digest.hexdigest()[:32]


def sha256_of(file: File) -> str:
    digest, buffer = hashlib.sha256(), memoryview(bytearray(min(file.size, 1 << 22)))
    for offset in range(0, file.size, len(buffer) or 1):
        chunk = buffer[: file.size - offset]
        file.read_into(offset, chunk)
        digest.update(chunk)
    return digest.hexdigest()
