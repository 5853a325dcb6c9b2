"""The checks that only publishing needs."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from gptqkit.formats.containers.weight_files import PICKLE_SUFFIXES, WEIGHT_SUFFIXES
from gptqkit.formats.faults import Fault
from gptqkit.formats.model import Model
from gptqkit.formats.sources.folder import File, LocalFile

CARD = "README.md"
MAX_FILE_BYTES = 50 * 10**9
_CARD_BYTES = 1 << 20
_CHUNK, _OVERLAP = 1 << 22, 1 << 10
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json")
_VOCABULARIES = (*_TOKENIZERS, "merges.txt")
_CLUTTER = re.compile(
    r"\.(log|tmp|bak|swp|orig|pyc)$|~$|(^|/)(nohup\.out|quant_log\.csv|wandb/|runs/|logs?/|events\.out\.)"
)
_SECRETS = {
    "a Hugging Face token": rb"\b(?:hf|api_org)_[A-Za-z0-9]{30,}",
    "a GitHub token": rb"\b(?:gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{40,})",
    "an API key": rb"\bsk-(?:proj-|ant-)?[A-Za-z0-9_-]{32,}",
    "an AWS key": rb"\bAKIA[0-9A-Z]{16}\b",
    "a private key": rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----",
}
_LOCAL_PATH = (
    rb"(?<![\w./-])(?:/(?:home|Users|root|mnt|scratch|workspace|data|tmp)/|[A-Z]:\\{1,2}Users\\)[\w.@\\/-]{2,80}"
)


def publishable(files: Mapping[str, File]) -> dict[str, File]:
    """Hidden files are tools' own, and never leave the machine."""
    return {name: file for name, file in files.items() if name == ".gitattributes" or "/." not in f"/{name}"}


def check_publishing(model: Model) -> Iterator[Fault]:
    files = publishable(model.folder.files)
    yield from _check_card(files.get(CARD))
    if not any(name in _TOKENIZERS or name.endswith((".tiktoken", "tiktoken.model")) for name in files):
        yield Fault("tokenizer-missing", "There is no tokenizer.json, tokenizer.model or vocabulary file.")
    for name, file in files.items():
        if file.size > MAX_FILE_BYTES:
            yield Fault("shard-oversized", f"The file has {file.size / 1e9:,.1f} GB.", name)
        if name.endswith((*PICKLE_SUFFIXES, ".pkl", ".pickle")):
            yield Fault("publish-pickle", "The file is a pickle.", name)
        elif _CLUTTER.search(name):
            yield Fault("publish-clutter", "The file looks like a log or a leftover.", name)
        if _leaves_checkpoint(model, file):
            yield Fault("secret-exposed", "It is a link to a file outside the folder, which would be published.", name)
        elif name in model.weight_files:
            yield from _check_text(name, repr(model.weight_files[name]).encode(errors="replace"))
        elif not name.endswith(WEIGHT_SUFFIXES):
            chunks = (bytes(file.read(offset, _CHUNK + _OVERLAP)) for offset in range(0, file.size, _CHUNK))
            yield from dict.fromkeys(fault for chunk in chunks for fault in _check_text(name, chunk))


def _leaves_checkpoint(model: Model, file: File) -> bool:
    if not isinstance(file, LocalFile) or not file.path.is_symlink() or file.name in model.weight_files:
        return False
    root, target = (model.folder.path or file.path.parent).resolve(), file.path.resolve()
    in_hub_cache = (
        root.parent.name == "snapshots" and "blobs" in target.parts and target.is_relative_to(root.parents[2])
    )
    return not (target.is_relative_to(root) or in_hub_cache)


def _check_text(name: str, text: bytes) -> Iterator[Fault]:
    for kind, pattern in _SECRETS.items():
        if re.search(pattern, text):
            yield Fault("secret-exposed", f"The file holds what looks like {kind}.", name)
    # A vocabulary learned from code is full of paths that are nobody's.
    if name not in _VOCABULARIES and (path := re.search(_LOCAL_PATH, text)):
        yield Fault("local-path", f"The file holds the path {path[0].decode()[:24]}...", name)


def _check_card(card: File | None) -> Iterator[Fault]:
    metadata = _metadata(card) if card else "There is no model card."
    if isinstance(metadata, str):
        yield Fault("card-missing", metadata, CARD)
        return
    if not metadata.get("license"):
        yield Fault("license-missing", "The metadata has no `license`.", CARD)
    if not metadata.get("base_model"):
        yield Fault("base-model-missing", "The metadata has no `base_model`.", CARD)


def _metadata(card: File) -> dict[str, Any] | str:
    """The card's YAML, or what is wrong with it."""
    import yaml

    text = card.read(0, _CARD_BYTES).decode("utf-8-sig", errors="replace").replace("\r\n", "\n").lstrip()
    block, closed, _ = text[3:].partition("\n---")
    if not text.startswith("---") or not closed:
        return "The model card does not start with a block of metadata."
    try:
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(block, yaml.SafeLoader)):
            return "The model card's metadata uses YAML aliases."
        metadata = yaml.safe_load(block)
    except (yaml.YAMLError, RecursionError, ValueError):
        return "The model card's metadata is not valid YAML."
    return metadata if isinstance(metadata, dict) else "The model card's metadata is not a mapping."
