"""Gather a checkpoint's tensors from all its weights files."""

from collections.abc import Collection
from dataclasses import dataclass, field

from gptqkit.formats import limits
from gptqkit.formats.containers.file_choice import choose_files
from gptqkit.formats.containers.index_file import compare_with_index
from gptqkit.formats.containers.pickle_file import read_pickle
from gptqkit.formats.containers.rules import DUPLICATE_TENSOR
from gptqkit.formats.containers.safetensors_file import Contents, read_header
from gptqkit.formats.dtypes import same_bits
from gptqkit.formats.faults import LIMIT_EXCEEDED, CheckpointError, Fault, unreadable
from gptqkit.formats.sources.folder import File, Folder
from gptqkit.formats.sources.suffixes import PICKLE_SUFFIXES
from gptqkit.formats.tensor import Tensor

# Old TGI checkpoints store their quantization settings as tensors. This gives each one's setting.
SETTING_TENSORS = {"gptq_bits": "bits", "gptq_groupsize": "group_size", "gptq_sym": "sym"}


@dataclass(frozen=True)
class StoredWeights:
    """What a checkpoint's weights files hold. No tensor's values are read yet."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    setting_tensors: dict[str, Tensor] = field(default_factory=dict)  # those of SETTING_TENSORS, which are no weights
    metadata: dict[str, dict[str, str]] = field(default_factory=dict)  # for each file read; a pickle's is empty
    faults: list[Fault] = field(default_factory=list)
    complete: bool = True  # every file of the model is there, and could be read


def read_weights(
    folder: Folder, base_name: str | None, headers_only: bool, beside: Collection[str] = ()
) -> StoredWeights:
    """List the tensors of every weights file. `base_name` is the config's `model_file_base_name`.

    The files in `beside` are read too, and the index is not expected to list their tensors.
    """
    choice = choose_files(folder, base_name, beside)
    faults = list(choice.faults)
    complete = choice.complete
    tensors: dict[str, Tensor] = {}
    metadata = {}
    for name in (*choice.names, *beside):
        try:
            contents = read_contents(folder.files[name])
        except CheckpointError as error:
            faults += error.faults
            complete = False
            continue
        metadata[name] = contents.metadata
        for repeated in sorted(contents.tensors.keys() & tensors.keys()):
            faults.append(_duplicate(repeated, tensors[repeated], contents.tensors[repeated], headers_only))
        tensors.update(contents.tensors)
        if len(tensors) > limits.TENSORS:
            message = f"The checkpoint has over {limits.TENSORS:,} tensors."
            raise unreadable(LIMIT_EXCEEDED, message, name, cause="too many tensors")

    # With a file unread, every tensor in it would seem lost.
    if choice.index is not None and complete:
        listed = choice.index.weight_map
        indexed = tensors
        if beside:
            indexed = {name: tensor for name, tensor in tensors.items() if tensor.file not in beside or name in listed}
        faults += compare_with_index(choice.index, indexed)
    setting_tensors = {name: tensors.pop(name) for name in SETTING_TENSORS if name in tensors}
    return StoredWeights(tensors, setting_tensors, metadata, faults, complete)


def read_contents(file: File) -> Contents:
    """List the tensors of one weights file, in either container."""
    if file.name.endswith(PICKLE_SUFFIXES):
        return Contents(read_pickle(file), metadata={})
    return read_header(file)


def _duplicate(name: str, first: Tensor, second: Tensor, headers_only: bool) -> Fault:
    """The fault of a name that two files hold. It has one reading only if both hold the same values."""
    same = False
    if headers_only:
        cause = "values not compared"
        detail = ""
    elif _same_values(first, second):
        same = True
        cause = "same values"
        detail = ", with the same values"
    else:
        cause = "different values"
        detail = ", with different values"
    message = f"The tensor is also in {first.file}{detail}."
    data = {"other_file": first.file}
    return Fault(DUPLICATE_TENSOR, message, second.file, name, fatal=not same, config_only=same, cause=cause, data=data)


def _same_values(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    return all(same_bits(left, right) for left, right in zip(first.blocks(), second.blocks(), strict=True))
