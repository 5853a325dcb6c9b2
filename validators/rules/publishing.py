"""The checks that only publishing needs."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from gptqkit.formats.containers.weight_files import PICKLE_SUFFIXES, WEIGHT_SUFFIXES
from gptqkit.formats.faults import Fault
from gptqkit.formats.model import Model
from gptqkit.formats.rule import Rule, Topic
from gptqkit.formats.sources.folder import File, LocalFile

CARD_MISSING = Rule(
    "card-missing",
    "error",
    Topic.PUBLISHING,
    explanation="There is no README.md with valid metadata, so the Hub cannot say what the model is.",
    fix="Write a README.md that starts with YAML metadata between two `---` lines.",
)
LICENSE_MISSING = Rule(
    "license-missing",
    "error",
    Topic.PUBLISHING,
    explanation="The model card names no licence. A quantized model carries that of its base.",
    fix="Add `license:` to the metadata of README.md.",
)
BASE_MODEL_MISSING = Rule(
    "base-model-missing",
    "warning",
    Topic.PUBLISHING,
    explanation="The model card names no base model, so the Hub will not list this among its quantizations.",
    fix="Add `base_model: ORG/NAME` to the metadata of README.md.",
)
TOKENIZER_MISSING = Rule(
    "tokenizer-missing",
    "error",
    Topic.PUBLISHING,
    explanation="There are no tokenizer files, so nobody can serve the upload.",
    fix="Copy them from the base model.",
)
SHARD_OVERSIZED = Rule(
    "shard-oversized",
    "error",
    Topic.PUBLISHING,
    explanation="A file is over 50 GB. Such files fail on some mirrors and clients, and are slow to retry.",
    fix="Convert with --max-shard-size 4GB.",
)
PUBLISH_PICKLE = Rule(
    "publish-pickle",
    "warning",
    Topic.PUBLISHING,
    explanation="A pickle would be published. It can run code when loaded, and the Hub marks the repository for it.",
    fix="Remove it. For weights, `gptqkit convert SRC DST --to gptq` writes safetensors.",
)
PUBLISH_CLUTTER = Rule(
    "publish-clutter",
    "warning",
    Topic.PUBLISHING,
    explanation="A log or a leftover of a tool would be published.",
    fix="Remove it from the folder.",
)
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
UPLOAD_MISMATCH = Rule(
    "upload-mismatch",
    "error",
    Topic.PUBLISHING,
    explanation="After the push, the Hub's files are not the local ones, or older weights remain beside them.",
    fix="Upload again. Delete the files that do not belong on the repository's page.",
)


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
        yield Fault(TOKENIZER_MISSING, "There is no tokenizer.json, tokenizer.model or vocabulary file.")
    for name, file in files.items():
        if file.size > MAX_FILE_BYTES:
            yield Fault(SHARD_OVERSIZED, f"The file has {file.size / 1e9:,.1f} GB.", name)
        if name.endswith((*PICKLE_SUFFIXES, ".pkl", ".pickle")):
            yield Fault(PUBLISH_PICKLE, "The file is a pickle.", name)
        elif _CLUTTER.search(name):
            yield Fault(PUBLISH_CLUTTER, "The file looks like a log or a leftover.", name)
        if _leaves_checkpoint(model, file):
            yield Fault(SECRET_EXPOSED, "It is a link to a file outside the folder, which would be published.", name)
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
            yield Fault(SECRET_EXPOSED, f"The file holds what looks like {kind}.", name)
    # A vocabulary learned from code is full of paths that are nobody's.
    if name not in _VOCABULARIES and (path := re.search(_LOCAL_PATH, text)):
        yield Fault(LOCAL_PATH, f"The file holds the path {path[0].decode()[:24]}...", name)


def _check_card(card: File | None) -> Iterator[Fault]:
    metadata = _metadata(card) if card else "There is no model card."
    if isinstance(metadata, str):
        yield Fault(CARD_MISSING, metadata, CARD)
        return
    if not metadata.get("license"):
        yield Fault(LICENSE_MISSING, "The metadata has no `license`.", CARD)
    if not metadata.get("base_model"):
        yield Fault(BASE_MODEL_MISSING, "The metadata has no `base_model`.", CARD)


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
