"""Say what each file of a checkpoint is. `convert` copies by this, and `verify` compares by it."""

import re
from collections.abc import Mapping
from enum import Enum, auto
from pathlib import PurePosixPath

from gptqkit.formats import file_names
from gptqkit.formats.containers.pickle_file import read_pickle
from gptqkit.formats.containers.safetensors_file import read_header
from gptqkit.formats.faults import CheckpointError
from gptqkit.formats.file_names import INDEX_SUFFIX, WORKSPACE_FOLDER
from gptqkit.formats.model import Model
from gptqkit.formats.sources.folder import File, LocalFile
from gptqkit.formats.sources.suffixes import PICKLE_SUFFIXES, SAFETENSORS_SUFFIX
from gptqkit.formats.sources.weight_names import holds_weights, is_another_format, is_in_an_export, is_training_state
from gptqkit.formats.tensor import Tensor


class FileKind(Enum):
    """What a file is to the model."""

    # A conversion writes these anew.
    WEIGHTS = auto()
    FORM = auto()  # describes the weights as they are stored: config.json, the quantization files, the receipt
    INDEX = auto()

    # These bear on what the model does, or may.
    TOKENIZER = auto()
    GENERATION = auto()  # chat templates and generation defaults
    ADAPTER = auto()
    EXTRA_WEIGHTS = auto()  # a draft model, a projector, a subfolder's
    CLASHING_WEIGHTS = auto()  # extra weights beside the model's, and in part under the same names
    CODE = auto()
    SETTINGS = auto()  # of a preprocessor, an adapter or a subfolder's module
    UNKNOWN = auto()

    # No loader of the model reads these.
    DOCUMENT = auto()  # a card, a licence, a picture, a log or another leftover
    OTHER_COPY = auto()  # of the model's weights
    TRAINING_STATE = auto()
    HIDDEN = auto()
    TOOL_FILE = auto()


# Loaders look for the model under these names, so such a file can only be a copy of it.
_MODEL_FILE = re.compile(r"(model|pytorch_model|consolidated|gptq_model-\w+-+\w+)([.-]\d+(-of-\d+)?)?\.\w+")


def classify_files(model: Model) -> dict[str, FileKind]:
    """The kind of every file in the model's folder."""
    return {name: kind_of(name, model) for name in model.folder.files}


def kind_of(name: str, model: Model) -> FileKind:
    """The kind of the file that has this name in the model's folder, or would have."""
    if name in model.weight_files:
        return FileKind.WEIGHTS
    if file_names.is_form_file(name):
        return FileKind.FORM
    if name == ".gitattributes":
        return FileKind.DOCUMENT  # a clone of the output needs it for LFS
    if file_names.is_tool_file(name):
        return FileKind.TOOL_FILE
    if file_names.base_name(name).startswith("."):
        return FileKind.HIDDEN
    if is_training_state(name):
        return FileKind.TRAINING_STATE
    if file_names.is_leftover(name):
        return FileKind.DOCUMENT
    if name.startswith(WORKSPACE_FOLDER):
        return FileKind.OTHER_COPY
    if holds_weights(name):
        return _kind_of_weights(name, model)
    if name.endswith(INDEX_SUFFIX) and holds_weights(name.removesuffix(INDEX_SUFFIX)):
        return _kind_of_index(name, model)
    return _kind_of_side_file(name)


def tensors_in(file: File) -> Mapping[str, Tensor] | None:
    """The tensors of a file that is not one of the model's own, or None if it cannot be read as weights."""
    try:
        if file.name.endswith(PICKLE_SUFFIXES):
            # A pickle cannot be read by range.
            return read_pickle(file) if isinstance(file, LocalFile) else None
        return read_header(file).tensors
    except CheckpointError:
        return None


def _kind_of_side_file(name: str) -> FileKind:
    if file_names.is_tokenizer_file(name):
        return FileKind.TOKENIZER
    if file_names.is_generation_file(name):
        return FileKind.GENERATION
    if file_names.is_document(name) or is_in_an_export(name):
        return FileKind.DOCUMENT
    if name.endswith(".py"):
        return FileKind.CODE
    # modules.json lists the stages of a sentence-transformers model.
    if name.endswith("config.json") or name == "modules.json":
        return FileKind.SETTINGS
    return FileKind.UNKNOWN


def _kind_of_weights(name: str, model: Model) -> FileKind:
    """The kind of a weights file that was not read as part of the model."""
    if is_another_format(name, model.folder.files) or _MODEL_FILE.fullmatch(name):
        return FileKind.OTHER_COPY
    if _is_adapter(name, model):
        return FileKind.ADAPTER
    if "/" in name or name not in model.folder.files:
        return FileKind.EXTRA_WEIGHTS

    # Some engines load every weights file at the top, so there it matters what the file holds.
    tensors = tensors_in(model.folder.files[name])
    if tensors is None:
        return FileKind.CLASHING_WEIGHTS if name.endswith(SAFETENSORS_SUFFIX) else FileKind.EXTRA_WEIGHTS
    modules = {_module_of(tensor) for tensor in tensors}
    own_modules = model.linears.keys() | {_module_of(tensor) for tensor in model.tensors}
    if modules.isdisjoint(own_modules):
        return FileKind.EXTRA_WEIGHTS
    if modules <= own_modules:
        return FileKind.OTHER_COPY
    return FileKind.CLASHING_WEIGHTS


def _is_adapter(name: str, model: Model) -> bool:
    """Whether a weights file has PEFT's name for an adapter, or lies in an adapter's own folder."""
    path = PurePosixPath(name)
    if path.name.startswith("adapter"):
        return True
    return "/" in name and str(path.with_name("adapter_config.json")) in model.folder.files


def _module_of(tensor: str) -> str:
    return tensor.rpartition(".")[0] or tensor


def _kind_of_index(name: str, model: Model) -> FileKind:
    """An index goes along if the shards that it lists do."""
    indexed = name.removesuffix(INDEX_SUFFIX)
    if is_another_format(indexed, model.folder.files):
        return FileKind.INDEX
    if "/" in name or _is_adapter(indexed, model):
        return FileKind.SETTINGS
    return FileKind.INDEX
