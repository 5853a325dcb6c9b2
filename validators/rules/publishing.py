"""The checks that only publishing needs: which files would be sent, and whether each should be."""

from collections.abc import Iterator, Mapping

from gptqkit.formats.faults import Fault
from gptqkit.formats.file_names import is_leftover
from gptqkit.formats.model import Model
from gptqkit.formats.rule import Rule, Topic
from gptqkit.formats.sources.folder import File
from gptqkit.formats.sources.suffixes import PICKLE_SUFFIXES
from gptqkit.validators.rules.leaks import check_leaks
from gptqkit.validators.rules.model_card import CARD, check_card
from gptqkit.validators.rules.processor import check_processor
from gptqkit.validators.rules.tokenizer import TOKENIZER_FILES

TOKENIZER_MISSING = Rule(
    "tokenizer-missing",
    "error",
    Topic.PUBLISHING,
    explanation="There are no tokenizer files, so nobody can serve the upload.",
    fix="Copy the tokenizer's files from the base model.",
    why=(
        "Engines look for the tokenizer in the same repository as the weights, and some quantizers save only the"
        " weights."
    ),
    example="The folder holds config.json and model.safetensors, and `vllm serve` stops because it finds no tokenizer.",
)
SHARD_OVERSIZED = Rule(
    "shard-oversized",
    "error",
    Topic.PUBLISHING,
    explanation="A file is over 50 GB. Such files fail on some mirrors and clients, and are slow to retry.",
    fix="`gptqkit convert SRC DST --to gptq --max-shard-size 4GB` writes the same weights in smaller files.",
    why="A download that breaks off may have to start the file again, and the Hub advises against files of this size.",
    example="A model of 120 billion parameters was saved as one model.safetensors of 65 GB.",
)
PUBLISH_PICKLE = Rule(
    "publish-pickle",
    "warning",
    Topic.PUBLISHING,
    explanation="A pickle would be published. It can run code when loaded, and the Hub marks the repository for it.",
    fix="`gptqkit convert SRC DST --to gptq` writes the same weights as safetensors.",
    why="Whoever loads a pickle must trust its author, so careful users and their scanners refuse the repository.",
    example="Fine-tuning left training_args.bin beside the weights, and the Hub shows a warning next to it.",
)
PUBLISH_CLUTTER = Rule(
    "publish-clutter",
    "warning",
    Topic.PUBLISHING,
    explanation="A log or a leftover of a tool would be published.",
    fix="Remove the file from the folder.",
    why=(
        "No loader reads such files, and they often hold paths, host names or arguments that were not meant to be"
        " shared."
    ),
    example="GPTQModel saves quant_log.csv beside the weights. `convert` leaves it out of its output.",
)
CLUTTER_LEFT_OUT = Rule(
    "clutter-left-out",
    "info",
    Topic.CONVERSION,
    explanation="A log or a leftover of a tool lies in the source, and is not copied.",
    fix="Copy the file by hand if the output should have it.",
    why="No loader reads such files, they describe the source and not the output, and `upload --strict` fails on them.",
    example="GPTQModel saved quant_log.csv beside the weights, and the converted folder does without it.",
)
UPLOAD_MISMATCH = Rule(
    "upload-mismatch",
    "error",
    Topic.PUBLISHING,
    explanation="The repository holds older files that would mix with these, or its copy differs after the push.",
    fix="Upload the folder again.",
    why=(
        "An upload adds files and removes none, so a loader may read an old file in place of a new one. After the"
        " push, each file's size and checksum on the Hub are compared with the local ones."
    ),
    example=(
        "The last release was one model.safetensors and this one has shards, so transformers would go on loading"
        " the old file."
    ),
)

MAX_FILE_BYTES = 50 * 10**9
_TIKTOKEN_SUFFIXES = (".tiktoken", "tiktoken.model")
_ANY_PICKLE_SUFFIXES = (*PICKLE_SUFFIXES, ".pkl", ".pickle")


def publishable(files: Mapping[str, File]) -> dict[str, File]:
    """The files that an upload sends. Hidden ones are tools' own, and never leave the machine."""
    return {name: file for name, file in files.items() if name == ".gitattributes" or not _is_hidden(name)}


def _is_hidden(name: str) -> bool:
    return any(part.startswith(".") for part in name.split("/"))


def check_publishing(model: Model) -> Iterator[Fault]:
    """Check that an upload would have a card, a tokenizer and any processor, and nothing that should stay behind."""
    files = publishable(model.folder.files)
    yield from check_card(files.get(CARD))
    if not any(name in TOKENIZER_FILES or name.endswith(_TIKTOKEN_SUFFIXES) for name in files):
        yield Fault(TOKENIZER_MISSING, "There is no tokenizer.json, tokenizer.model or vocabulary file.")
    yield from check_processor(model, files)
    for name, file in files.items():
        yield from _check_name_and_size(name, file.size, is_the_models=name in model.weight_files)
        yield from check_leaks(model, name, file)


def _check_name_and_size(name: str, size: int, is_the_models: bool) -> Iterator[Fault]:
    # `convert` rewrites only the model's own weights.
    fix = None if is_the_models else "Remove the file from the folder, unless the model needs it."
    if size > MAX_FILE_BYTES:
        message = f"The file holds {size / 1e9:,.1f} GB, which is more than {MAX_FILE_BYTES / 1e9:.0f} GB."
        yield Fault(SHARD_OVERSIZED, message, name, fix=fix, data={"bytes": size})
    if name.endswith(_ANY_PICKLE_SUFFIXES):
        yield Fault(PUBLISH_PICKLE, "The file is a pickle, which can run code when it is loaded.", name, fix=fix)
    elif is_leftover(name):
        yield Fault(PUBLISH_CLUTTER, "The file looks like a log or a tool's leftover.", name)
