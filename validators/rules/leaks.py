"""Look for what must not be published: secrets, this machine's paths, and files from outside the checkpoint."""

import re
from collections.abc import Iterator
from pathlib import Path

from gptqkit.formats.faults import Fault
from gptqkit.formats.model import Model
from gptqkit.formats.rule import Rule, Topic
from gptqkit.formats.sources.folder import File, LocalFile
from gptqkit.formats.sources.suffixes import WEIGHT_SUFFIXES
from gptqkit.validators.rules.tokenizer import TOKENIZER_FILES

SECRET_EXPOSED = Rule(
    "secret-exposed",
    "error",
    Topic.PUBLISHING,
    explanation=(
        "A file holds what looks like an access token or a private key, or links to a file outside the checkpoint."
    ),
    fix="Remove it. If a token was ever shared, revoke it.",
)
LOCAL_PATH = Rule(
    "local-path",
    "warning",
    Topic.PUBLISHING,
    explanation="A file holds a path of the machine that made it.",
    fix="Replace the path with the model's Hub id, or remove it.",
)

# A vocabulary learned from code is full of paths that are nobody's.
_VOCABULARIES = (*TOKENIZER_FILES, "merges.txt")
_SECRETS = {
    "a Hugging Face token": rb"\b(?:hf|api_org)_[A-Za-z0-9]{30,}",
    "a GitHub token": rb"\b(?:gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{40,})",
    "an API key": rb"\bsk-(?:proj-|ant-)?[A-Za-z0-9_-]{32,}",
    "an AWS key": rb"\bAKIA[0-9A-Z]{16}\b",
    "a private key": rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----",
}
_MACHINE_PATH = (
    rb"(?<![\w./-])"  # not the middle of a URL or of a relative path
    rb"(?:/(?:home|Users|root|mnt|scratch|workspace|data|tmp)/|[A-Z]:\\{1,2}Users\\)"
    rb"[\w.@\\/-]{2,80}"
)
_SHOWN_CHARACTERS = 24
_CHUNK_BYTES = 4 << 20
# Chunks overlap, so that a secret which lies across two is still seen whole.
_OVERLAP_BYTES = 1 << 10


def check_leaks(model: Model, name: str, file: File) -> Iterator[Fault]:
    """Search one file that would be published. Of a weights file, only the metadata is text."""
    if name in model.weight_files:
        metadata = repr(model.weight_files[name]).encode(errors="replace")
        yield from _search(name, metadata)
    elif _links_outside(model, file):
        message = "It is a link to a file outside the folder, which would be published."
        yield Fault(SECRET_EXPOSED, message, name, cause="link")
    elif not name.endswith(WEIGHT_SUFFIXES):
        faults: list[Fault] = []
        for offset in range(0, file.size, _CHUNK_BYTES):
            faults += _search(name, bytes(file.read(offset, _CHUNK_BYTES + _OVERLAP_BYTES)))
        yield from dict.fromkeys(faults)  # each one once


def _links_outside(model: Model, file: File) -> bool:
    if not isinstance(file, LocalFile) or not file.path.is_symlink():
        return False
    root = (model.folder.path or file.path.parent).resolve()
    target = file.path.resolve()
    return not target.is_relative_to(root) and not _is_blob_of_snapshot(target, root)


def _is_blob_of_snapshot(target: Path, root: Path) -> bool:
    """In the Hub's cache, every file of CACHE/REPOSITORY/snapshots/COMMIT links to a blob under CACHE."""
    if root.parent.name != "snapshots":
        return False
    cache = root.parent.parent.parent
    return "blobs" in target.parts and target.is_relative_to(cache)


def _search(name: str, text: bytes) -> Iterator[Fault]:
    """Find secrets and paths in some of a file's bytes. A fault never quotes a secret."""
    for secret, pattern in _SECRETS.items():
        if re.search(pattern, text):
            yield Fault(SECRET_EXPOSED, f"The file holds what looks like {secret}.", name, cause=secret)
    if name in _VOCABULARIES:
        return
    if match := re.search(_MACHINE_PATH, text):
        path = match[0].decode()[:_SHOWN_CHARACTERS]
        yield Fault(LOCAL_PATH, f"The file holds the path {path}...", name, data={"path": path})
