"""Say what each file of a checkpoint is. `convert` copies by this, and `verify` compares by it."""

import re
from collections.abc import Mapping
from enum import Enum, auto
from pathlib import PurePosixPath

from gptqkit.formats.config import CONFIG
from gptqkit.formats.config_files import QUANTIZATION_FILES
from gptqkit.formats.containers.pickle_file import read_pickle
from gptqkit.formats.containers.safetensors_file import read_header
from gptqkit.formats.faults import CheckpointError
from gptqkit.formats.model import Model
from gptqkit.formats.receipt import RECEIPT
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
    DOCUMENT = auto()  # a card, a licence, a log, a picture
    OTHER_COPY = auto()  # of the model's weights
    TRAINING_STATE = auto()
    HIDDEN = auto()
    TOOL_FILE = auto()


INDEX_SUFFIX = ".index.json"
TEMPLATE_FOLDER = "additional_chat_templates/"
_WORKSPACE_FOLDER = "triton_models/"
# recipe.yaml is llm-compressor's.
_FORM_FILES = (CONFIG, *QUANTIZATION_FILES, RECEIPT, "recipe.yaml", f"{_WORKSPACE_FOLDER}weights/config.yaml")
_GENERATION_FILES = ("generation_config.json", "chat_template.jinja", "chat_template.json")
_TOKENIZER_FILE = re.compile(
    r"""
    (tokenizer | tokenizer_config | special_tokens_map | added_tokens | vocab | tekken)\.json
    | (vocab | merges)\.txt | [^/]+\.(model | tiktoken | spm) | tokenizer\.model\.v\w+
    """,
    re.VERBOSE,
)
# Loaders look for the model under these names, so such a file can only be a copy of it.
_MODEL_FILE = re.compile(r"(model|pytorch_model|consolidated|gptq_model-\w+-+\w+)([.-]\d+(-of-\d+)?)?\.\w+")
_TOOL_FILE = re.compile(r"\.(DS_Store|git|gitignore|gitkeep|gitmodules|gitattributes|msc|mv|mdl|_.*)|Thumbs\.db")
_LOG_FOLDERS = ("logs/", "runs/", "wandb/")
_DOCUMENT = re.compile(
    r"""
    .*\.(md | rst | pdf | html | docx | ipynb | bib | cff | log | png | jpe?g | gif | svg | webp | mp4)
    | (readme | licen[cs]e | notice | copying | authors | citation | changelog | use_policy | notes) [^.]* (\.txt)?
    | .*[_-]licen[cs]e(\.txt)? | events\.out\..* | nohup\.out | trainer_state\.json
    | (.*[_.-])? (logs? | results? | evals? | metrics | report | expected) ([_.-].*)? \.(jsonl? | csv | tsv | txt)
    """,
    re.VERBOSE | re.IGNORECASE,
)


def classify_files(model: Model) -> dict[str, FileKind]:
    """The kind of every file in the model's folder."""
    return {name: kind_of(name, model) for name in model.folder.files}


def kind_of(name: str, model: Model) -> FileKind:
    """The kind of the file that has this name in the model's folder, or would have."""
    base_name = name.rpartition("/")[2]
    if name in model.weight_files:
        return FileKind.WEIGHTS
    if name in _FORM_FILES:
        return FileKind.FORM
    if name == ".gitattributes":
        return FileKind.DOCUMENT  # a clone of the output needs it for LFS
    if _TOOL_FILE.fullmatch(base_name):
        return FileKind.TOOL_FILE
    if base_name.startswith("."):
        return FileKind.HIDDEN
    if is_training_state(name):
        return FileKind.TRAINING_STATE
    if name.startswith(_WORKSPACE_FOLDER):
        return FileKind.OTHER_COPY
    if holds_weights(name):
        return _kind_of_weights(name, model)
    if name.endswith(INDEX_SUFFIX) and holds_weights(name.removesuffix(INDEX_SUFFIX)):
        return _kind_of_index(name, model)
    return _kind_of_side_file(name, base_name)


def is_tokenizer_file(name: str) -> bool:
    return _TOKENIZER_FILE.fullmatch(name) is not None


def tensors_in(file: File) -> Mapping[str, Tensor] | None:
    """The tensors of a file that is not one of the model's own, or None if it cannot be read as weights."""
    try:
        if file.name.endswith(PICKLE_SUFFIXES):
            # A pickle cannot be read by range.
            return read_pickle(file) if isinstance(file, LocalFile) else None
        return read_header(file).tensors
    except CheckpointError:
        return None


def _kind_of_side_file(name: str, base_name: str) -> FileKind:
    if is_tokenizer_file(name):
        return FileKind.TOKENIZER
    if name in _GENERATION_FILES or (name.startswith(TEMPLATE_FOLDER) and name.endswith(".jinja")):
        return FileKind.GENERATION
    if name.startswith(_LOG_FOLDERS) or is_in_an_export(name) or _DOCUMENT.fullmatch(base_name):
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
