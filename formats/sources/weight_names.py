"""Tell from names alone which weights files play no part in the model, so that they need not be downloaded."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from gptqkit.formats.sources.suffixes import PICKLE_SUFFIXES, SAFETENSORS_SUFFIX, WEIGHT_SUFFIXES

# How the names begin of the files that training leaves beside a model.
_TRAINING_STATE = ("training_args", "optimizer", "scheduler", "rng_state", "scaler")
# The same, with those of adapters and hidden files.
NOT_THE_MODEL = (*_TRAINING_STATE, "adapter_model", ".")
_TRAINING_FOLDER = re.compile(r"(checkpoint-|global_step)\d+|last-checkpoint")
# Publishers put the same model here, for another runtime.
_EXPORT_FOLDERS = frozenset({"original", "onnx", "openvino", "coreml", "metal", "gguf", "triton_models"})
_TORCH_SUFFIXES = (SAFETENSORS_SUFFIX, *PICKLE_SUFFIXES)
_ANY_SUFFIXES = (*WEIGHT_SUFFIXES, ".onnx_data", ".onnx.data", ".tflite", ".ot", ".ggml", ".llamafile", ".nemo")


def holds_weights(name: str) -> bool:
    return name.endswith(_ANY_SUFFIXES)


def is_unused_weights(name: str, names: Collection[str]) -> bool:
    """Whether a file, among these, holds weights that no loader of the model reads."""
    return holds_weights(name) and (is_training_state(name) or is_another_format(name, names))


def is_training_state(name: str) -> bool:
    """Whether a file is only for resuming training."""
    path = PurePosixPath(name)
    if any(_TRAINING_FOLDER.fullmatch(folder) for folder in path.parent.parts):
        return True
    return holds_weights(name) and path.name.startswith(_TRAINING_STATE)


def is_in_an_export(name: str) -> bool:
    """Whether a file lies in a folder that holds the model for another runtime."""
    return not _EXPORT_FOLDERS.isdisjoint(PurePosixPath(name).parent.parts)


def is_another_format(name: str, names: Collection[str]) -> bool:
    """Whether a weights file repeats, in another format, what other files of the checkpoint hold."""
    if is_in_an_export(name) or not name.endswith(_TORCH_SUFFIXES):
        return True
    path = PurePosixPath(name)
    if path.suffix in PICKLE_SUFFIXES and str(path.with_suffix(SAFETENSORS_SUFFIX)) in names:
        return True
    if path.suffix in PICKLE_SUFFIXES and path.name.startswith("pytorch_model"):
        return any(not other.startswith(NOT_THE_MODEL) for other in _safetensors_beside(path, names))
    # Mistral publishes its own form of the weights beside that of transformers.
    if path.name.startswith("consolidated"):
        return any(other.startswith("model") for other in _safetensors_beside(path, names))
    return False


def _safetensors_beside(path: PurePosixPath, names: Collection[str]) -> list[str]:
    """The base names of the safetensors files in the same folder."""
    others = [PurePosixPath(name) for name in names if name.endswith(SAFETENSORS_SUFFIX)]
    return [other.name for other in others if other.parent == path.parent]
