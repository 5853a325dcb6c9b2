"""Compare the files beside the weights."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from gptqkit.formats import limits
from gptqkit.formats.containers.json_file import Json, read_value
from gptqkit.formats.dtypes import same_bits
from gptqkit.formats.faults import CheckpointError, Fault
from gptqkit.formats.file_kinds import FileKind, classify_files, kind_of, tensors_in
from gptqkit.formats.file_names import is_tokenizer_file
from gptqkit.formats.model import Model
from gptqkit.formats.sources.folder import File, Unlisted
from gptqkit.formats.tensor import Tensor
from gptqkit.formats.tokenizer.stored import (
    ADDED_TOKENS,
    SPECIAL_TOKENS_MAP,
    TOKENIZER_CONFIG,
    StoredTokenizer,
    read_text,
)
from gptqkit.formats.workers import Task, Workers
from gptqkit.validators.proof.carried_adapter import compare_carried, moves_between
from gptqkit.validators.proof.generation import compare_generation_defaults, compare_templates
from gptqkit.validators.proof.statements import differences
from gptqkit.validators.proof.tokenizer import TokenizerPair, compare_tokenizers, unreadable_changes
from gptqkit.validators.rules.side_files import FILE_DIFFERS, FILE_UNSETTLED, adapter_misfits

_NOT_COMPARED = (
    *(FileKind.WEIGHTS, FileKind.FORM, FileKind.INDEX),  # the rest of the proof reads these
    *(FileKind.DOCUMENT, FileKind.OTHER_COPY, FileKind.TRAINING_STATE, FileKind.HIDDEN, FileKind.TOOL_FILE),
)
_WEIGHTS = (FileKind.ADAPTER, FileKind.EXTRA_WEIGHTS, FileKind.CLASHING_WEIGHTS)
# No loader looks in a hidden folder, and to name one file is to leave the folders beside it out.
_OUT_OF_PLAY = (Unlisted.HIDDEN_FOLDER, Unlisted.BESIDE_ONE_FILE)
_BOOKKEEPING = frozenset(
    {
        *("transformers_version", "peft_version", "__version__", "_name_or_path", "_commit_hash", "processor_class"),
        *("base_model_name_or_path", "revision", "inference_mode"),
    }
)
# PEFT saves these from sets, in any order.
_UNORDERED = ("target_modules", "exclude_modules", "modules_to_save")
_CHUNK_BYTES = 4 << 20


def compare_side_files(left: Model, right: Model, workers: Workers) -> list[Fault]:
    """Compare every file that may bear on what the two models do. Files with the same bytes are only read."""
    left_kinds = classify_files(left)
    right_kinds = classify_files(right)
    kinds = {name: kind for name, kind in (*left_kinds.items(), *right_kinds.items()) if kind not in _NOT_COMPARED}
    carried = compare_carried(left, right, workers)
    kinds = {name: kind for name, kind in kinds.items() if name not in carried.files}
    same = _identical_files(left, right, kinds, workers)
    changed = {name: kind for name, kind in kinds.items() if name not in same}

    faults = [*carried.faults, *_unread_entries(left), *_unread_entries(right)]
    faults += _unless_unreadable(partial(_compare_text_handling, left, right, changed))
    # Bare weights say nothing about generation.
    if not left.config.is_empty and not right.config.is_empty:
        faults += _unless_unreadable(partial(compare_generation_defaults, left, right, changed))
    for name, kind in changed.items():
        if kind not in (FileKind.TOKENIZER, FileKind.GENERATION):
            faults += _unless_unreadable(partial(_compare_file, name, kind, left, right))
    shared_kinds = {name: kinds[name] for name in sorted(same)}
    faults += adapter_misfits(right.folder, shared_kinds, moves_between(left, right))
    return faults


def _identical_files(left: Model, right: Model, names: Iterable[str], workers: Workers) -> set[str]:
    tasks = {}
    for name in names:
        left_file = left.folder.files.get(name)
        right_file = right.folder.files.get(name)
        if left_file and right_file and left_file.size == right_file.size:
            tasks[name] = Task(partial(same_bytes, left_file, right_file), left_file.size)
    results = workers.run(tasks.values(), "comparing files")
    return {name for name, same in zip(tasks, results, strict=True) if same}


def same_bytes(left: File, right: File) -> bool:
    """Whether two files of one size hold the same bytes."""
    offsets = range(0, left.size, _CHUNK_BYTES)
    return all(left.read(offset, _CHUNK_BYTES) == right.read(offset, _CHUNK_BYTES) for offset in offsets)


def _unless_unreadable(compare: Callable[[], Iterable[Fault]]) -> list[Fault]:
    """A comparison's faults. A file that cannot be parsed leaves it unsettled."""
    try:
        return list(compare())
    except CheckpointError as error:
        return [_unreadable(fault) for fault in error.faults]


def _unreadable(fault: Fault) -> Fault:
    message = f"The file cannot be compared. {fault.message}"
    return replace(fault, rule=FILE_UNSETTLED, message=message, fatal=False, cause="unreadable")


def _unread_entries(model: Model) -> Iterator[Fault]:
    """A fault for each link or special file that stands where a loader may look."""
    for name, why in model.folder.unlisted.items():
        if why not in _OUT_OF_PLAY and kind_of(name, model) not in _NOT_COMPARED:
            message = f"The file was not compared: in {model.folder.title} it is {why.value}."
            yield Fault(FILE_UNSETTLED, message, name, cause="not read")


def _compare_text_handling(left: Model, right: Model, changed: dict[str, FileKind]) -> Iterator[Fault]:
    """Compare the tokenizers and the chat templates, which share a file."""
    left_tokenizer = StoredTokenizer(left.folder)
    right_tokenizer = StoredTokenizer(right.folder)
    tokenizer_files = [name for name, kind in changed.items() if kind is FileKind.TOKENIZER]
    if has_vocabulary(left) != has_vocabulary(right):
        yield from (_one_sided(name, left, right) for name in tokenizer_files if _is_one_sided(name, left, right))
    elif tokenizer_files:
        pair = TokenizerPair(left_tokenizer, right_tokenizer, tokenizer_files)
        if broken := list(unreadable_changes(pair)):
            yield from broken
            return
        yield from compare_tokenizers(pair)
    if TOKENIZER_CONFIG in changed or FileKind.GENERATION in changed.values():
        yield from compare_templates(left_tokenizer, right_tokenizer)


def has_vocabulary(model: Model) -> bool:
    """Whether any tokenizer file does more than add to a vocabulary."""
    names = model.folder.files.keys() - {TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP, ADDED_TOKENS}
    return any(is_tokenizer_file(name) for name in names)


def _is_one_sided(name: str, left: Model, right: Model) -> bool:
    return name not in left.folder.files or name not in right.folder.files


def _one_sided(name: str, left: Model, right: Model) -> Fault:
    holder = left if name in left.folder.files else right
    return Fault(FILE_UNSETTLED, f"Only {holder.folder.title} has this file.", name, cause="one side only")


def _compare_file(name: str, kind: FileKind, left: Model, right: Model) -> Iterator[Fault]:
    """Compare a file whose bytes are not the same on both sides."""
    if _is_one_sided(name, left, right):
        yield _one_sided(name, left, right)
        return
    left_file = left.folder.files[name]
    right_file = right.folder.files[name]
    if kind in _WEIGHTS:
        if not _same_weights(left_file, right_file):
            yield Fault(FILE_DIFFERS, "The two files hold different weights.", name, cause="weights")
    elif kind is FileKind.SETTINGS:
        yield from _compare_settings(left_file, right_file)
    elif same_content(left_file, right_file):
        return
    elif kind is FileKind.CODE and (_names_code(left) or _names_code(right)):
        yield Fault(FILE_DIFFERS, "The remote code differs.", name, cause="code")
    else:
        yield Fault(FILE_UNSETTLED, "The file differs, and gptqkit does not know what reads it.", name, cause="differs")


def _same_weights(left: File, right: File) -> bool:
    """Whether two files hold the same tensors, in any order and with any metadata."""
    left_tensors = tensors_in(left)
    right_tensors = tensors_in(right)
    if left_tensors is None or right_tensors is None or left_tensors.keys() != right_tensors.keys():
        return False
    return all(_same_tensor(tensor, right_tensors[name]) for name, tensor in left_tensors.items())


def _same_tensor(left: Tensor, right: Tensor) -> bool:
    if left.shape != right.shape or left.dtype != right.dtype:
        return False
    return all(same_bits(*blocks) for blocks in zip(left.blocks(), right.blocks(), strict=True))


def _compare_settings(left: File, right: File) -> Iterator[Fault]:
    """Two values for a setting are an error. One that a single side states may be the default."""
    left_settings = flat_settings(read_value(left))
    right_settings = flat_settings(read_value(right))
    for difference in differences({left.name: left_settings}, {right.name: right_settings}):
        yield difference.as_fault(FILE_UNSETTLED if difference.is_one_sided else FILE_DIFFERS)


def flat_settings(content: Any, prefix: str = "") -> Json:
    """A config's settings under flat keys, such as `size.height`, without its bookkeeping."""
    if not isinstance(content, dict):
        return {prefix.removesuffix(".") or "content": content}
    flat: Json = {}
    for key, value in content.items():
        if key in _UNORDERED and isinstance(value, list):
            flat[prefix + key] = sorted(value, key=str)
        elif key not in _BOOKKEEPING:
            flat |= flat_settings(value, f"{prefix}{key}.")
    return flat


def same_content(left: File, right: File) -> bool:
    """Whether two files differ only as saving them again would make them."""
    if max(left.size, right.size) > limits.JSON_BYTES:
        return False
    if left.name.endswith(".json"):
        return bool(read_value(left) == read_value(right))
    if b"\0" in left.read(0, _CHUNK_BYTES):
        return False  # it is no text
    return read_text(left).rstrip("\n") == read_text(right).rstrip("\n")


def _names_code(model: Model) -> bool:
    """Whether a config asks loaders to run the checkpoint's own code."""
    for name, file in model.folder.files.items():
        if name.endswith("config.json") and b'"auto_map"' in file.read(0, limits.JSON_BYTES):
            return True
    # A sentence-transformers model names the code of its stages here.
    return "modules.json" in model.folder.files
