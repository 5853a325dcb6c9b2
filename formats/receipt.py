"""`gptqkit.json`: what a conversion did, what it proved, and each file's sha256."""

import hashlib
from collections.abc import Iterable

import numpy as np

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
    why=(
        "Each conversion leaves a receipt, gptqkit.json, with what was proved and a checksum of each file. The proof"
        " holds for those bytes only. Once a file differs, the receipt no longer vouches for the folder."
    ),
    example=(
        "One bit of model.safetensors flips while the folder is copied to a server. The file still loads, but its"
        " sha256 is no longer the receipt's."
    ),
)

RECEIPT = "gptqkit.json"
FORMAT_VERSION = 1
_REQUIRED_TYPES = {"layout": str, "rewrites": list, "compared": dict, "files": dict}
_SHOWN_CHARACTERS = 20

# Receipts on disk hold fingerprints, so these three cannot change.
_FINGERPRINTED_FILES = 256
_FINGERPRINTED_BYTES = 64 << 10  # from the start of each
_FINGERPRINT_DIGITS = 32

_HASH_CHUNK_BYTES = 1 << 20


def read_receipt(folder: Folder) -> Json | None:
    """The folder's receipt, if it has one. Raises CheckpointError if it is malformed, or of a later format."""
    if RECEIPT not in folder.files:
        return None
    receipt = read_object(folder.files[RECEIPT], RECEIPT_MISMATCH)

    version = receipt.get("format_version")
    if version != FORMAT_VERSION:
        message = f"`format_version` is {str(version)[:_SHOWN_CHARACTERS]}; this release reads {FORMAT_VERSION}."
        raise unreadable(RECEIPT_MISMATCH, message, RECEIPT, fix="Upgrade gptqkit.", cause="format_version")
    for key, required_type in _REQUIRED_TYPES.items():
        if not isinstance(receipt.get(key), required_type):
            raise unreadable(RECEIPT_MISMATCH, f"`{key}` is missing or malformed.", RECEIPT, cause=f"malformed {key}")
    entries = [*receipt["rewrites"], *receipt["files"].values()]
    if not all(isinstance(entry, dict) for entry in entries):
        message = "An entry of `rewrites` or `files` is malformed."
        raise unreadable(RECEIPT_MISMATCH, message, RECEIPT, cause="malformed entry")
    return receipt


def fingerprint(folder: Folder, weight_files: Iterable[str]) -> str:
    """A digest that tells a receipt's source from other checkpoints without reading it all. It is not a checksum."""
    digest = hashlib.sha256()
    for name in sorted(weight_files)[:_FINGERPRINTED_FILES]:
        file = folder.files[name]
        digest.update(f"{name} {file.size}".encode(errors="replace"))
        digest.update(file.read(0, _FINGERPRINTED_BYTES))
    return digest.hexdigest()[:_FINGERPRINT_DIGITS]


def sha256_of(file: File) -> str:
    """The sha256 of a whole file, in hex."""
    digest = hashlib.sha256()
    add_to_digest(digest, file, 0, file.size)
    return digest.hexdigest()


def add_to_digest(digest: "hashlib._Hash", file: File, start: int, stop: int) -> None:
    """Hash the file's bytes from `start` up to `stop`."""
    buffer = np.empty(min(stop - start, _HASH_CHUNK_BYTES), np.uint8).data
    for offset in range(start, stop, _HASH_CHUNK_BYTES):
        chunk = buffer[: stop - offset]
        file.read_into(offset, chunk)
        digest.update(chunk)
