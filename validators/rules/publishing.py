"""The checks that only publishing needs: which files would be sent, and whether each should be."""

import re
from collections.abc import Iterator, Mapping

from gptqkit.formats.faults import Fault
from gptqkit.formats.model import Model
from gptqkit.formats.rule import Rule, Topic
from gptqkit.formats.sources.folder import File
from gptqkit.formats.sources.suffixes import PICKLE_SUFFIXES
from gptqkit.validators.rules.leaks import check_leaks
from gptqkit.validators.rules.model_card import CARD, check_card
from gptqkit.validators.rules.tokenizer import TOKENIZER_FILES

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
UPLOAD_MISMATCH = Rule(
    "upload-mismatch",
    "error",
    Topic.PUBLISHING,
    explanation="The repository holds older files that would mix with these, or its copy differs after the push.",
    fix="Upload again, with --delete-stale if older files are in the way.",
)

MAX_FILE_BYTES = 50 * 10**9
_TIKTOKEN_SUFFIXES = (".tiktoken", "tiktoken.model")
_ANY_PICKLE_SUFFIXES = (*PICKLE_SUFFIXES, ".pkl", ".pickle")
_CLUTTER = re.compile(
    r"""
    \.(log|tmp|bak|swp|orig|pyc)$ | ~$
    | (^|/)(nohup\.out | quant_log\.csv | wandb/ | runs/ | logs?/ | events\.out\.)
    """,
    re.VERBOSE,
)


def publishable(files: Mapping[str, File]) -> dict[str, File]:
    """The files that an upload sends. Hidden ones are tools' own, and never leave the machine."""
    return {name: file for name, file in files.items() if name == ".gitattributes" or not _is_hidden(name)}


def _is_hidden(name: str) -> bool:
    return any(part.startswith(".") for part in name.split("/"))


def check_publishing(model: Model) -> Iterator[Fault]:
    """Check that an upload would have a card and a tokenizer, and nothing that should stay behind."""
    files = publishable(model.folder.files)
    yield from check_card(files.get(CARD))
    if not any(name in TOKENIZER_FILES or name.endswith(_TIKTOKEN_SUFFIXES) for name in files):
        yield Fault(TOKENIZER_MISSING, "There is no tokenizer.json, tokenizer.model or vocabulary file.")
    for name, file in files.items():
        yield from _check_name_and_size(name, file.size)
        yield from check_leaks(model, name, file)


def _check_name_and_size(name: str, size: int) -> Iterator[Fault]:
    if size > MAX_FILE_BYTES:
        yield Fault(SHARD_OVERSIZED, f"The file has {size / 1e9:,.1f} GB.", name, data={"bytes": size})
    if name.endswith(_ANY_PICKLE_SUFFIXES):
        yield Fault(PUBLISH_PICKLE, "The file is a pickle.", name)
    elif _CLUTTER.search(name):
        yield Fault(PUBLISH_CLUTTER, "The file looks like a log or a leftover.", name)
