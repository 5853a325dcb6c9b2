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
    fix="Remove the secret from the file. If the file was ever shared, revoke the secret too.",
    why=(
        "A repository keeps its history, so a secret stays readable after a later commit removes it. A link is"
        " published with the content of its target."
    ),
    example="A script that ran the quantization lies in the folder, and its first line exports HF_TOKEN.",
)
LOCAL_PATH = Rule(
    "local-path",
    "warning",
    Topic.PUBLISHING,
    explanation="A file holds a path of the machine that made it.",
    fix="Remove the path from the file, or put the Hub id of the model that it names in its place.",
    why="A path gives away user and project names, and a loader that follows it fails on every other machine.",
    example="`_name_or_path` in config.json names the folder in which its author kept the base model.",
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
        message = "The file is a link, and its target outside the folder would be published."
        fix = "Remove the link, or put a copy of its target in its place if that is meant to be published."
        yield Fault(SECRET_EXPOSED, message, name, fix=fix, cause="link")
    elif not name.endswith(WEIGHT_SUFFIXES):
        yield from dict.fromkeys(leaks_in(name, file))  # each one once


def leaks_in(name: str, file: File) -> Iterator[Fault]:
    """Find secrets and paths in a file's content, reading no further than the caller asks."""
    for offset in range(0, file.size, _CHUNK_BYTES):
        yield from _search(name, bytes(file.read(offset, _CHUNK_BYTES + _OVERLAP_BYTES)))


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
        yield Fault(LOCAL_PATH, f"The file holds a local path that begins with {path}.", name, data={"path": path})
