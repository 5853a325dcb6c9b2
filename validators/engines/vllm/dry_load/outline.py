"""A checkpoint without its values: all that a dry load needs, whether it is on disk, on the Hub or only planned."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

from gptqkit.formats.containers.index_file import SAFETENSORS_INDEX, read_index
from gptqkit.formats.containers.pickle_file import read_pickle
from gptqkit.formats.containers.safetensors_file import read_header
from gptqkit.formats.dtypes import DType, Shape, safetensors_form
from gptqkit.formats.layouts.base import Encoding
from gptqkit.formats.model import Model
from gptqkit.formats.sources.folder import File, Folder
from gptqkit.formats.sources.suffixes import PICKLE_SUFFIXES, SAFETENSORS_SUFFIX

Forms: TypeAlias = Mapping[str, tuple[DType, Shape]]  # by the tensor's name

_ONE_FILE = "model.safetensors"
_LENGTH_BYTES = 8
# No code is among these, so none of the checkpoint's can be run.
_CONFIGS = (
    *("config.json", "params.json", "generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *("quantize_config.json", "quant_config.json", "quantization_config.json"),
)


@dataclass(frozen=True)
class Outline:
    """The files that vLLM may read. Each weights file, even a pickle, is a safetensors header and nothing more."""

    files: dict[str, bytes]
    tensors: int

    @cached_property
    def digest(self) -> str:
        """Equal for outlines that vLLM cannot tell apart."""
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in self.files.items()}
        return json.dumps(digests, sort_keys=True)

    def write(self, folder: Path) -> None:
        folder.mkdir()
        for name, content in self.files.items():
            (folder / name).write_bytes(content)


def outline_of_stored(model: Model) -> Outline:
    """The outline of a checkpoint that exists. Raises CheckpointError if a weights file cannot be read."""
    folder = model.folder
    documents = _configs_in(folder)
    weights = {}
    for name, file in folder.files.items():
        # vLLM goes by the folder and not by the config, so it may read a file that is no part of the model.
        is_stray = name.endswith(SAFETENSORS_SUFFIX) and not folder.chosen
        if "/" not in name and (name in model.weight_files or is_stray):
            weights[name] = _forms_in(file)
    index = folder.files.get(SAFETENSORS_INDEX)
    if _is_one_series(weights, index):
        # Then the sharding makes no difference, and an output has the outline of its plan.
        weights = {_ONE_FILE: {name: form for forms in weights.values() for name, form in forms.items()}}
    elif index:
        documents[SAFETENSORS_INDEX] = bytes(index.read())
    return _outline(documents, weights)


def outline_of_planned(encoding: Encoding, source: Folder) -> Outline:
    """The outline of an output that is not written yet."""
    documents = {name: content for name, content in _configs_in(source).items() if "quant" not in name}
    documents |= {name: content for name, content in encoding.documents.items() if name in _CONFIGS}
    forms = {name: form for job in encoding.jobs for name, form in job.outline.items()}
    return _outline(documents, {_ONE_FILE: forms})


def _outline(documents: dict[str, bytes], weights: Mapping[str, Forms]) -> Outline:
    headers = {name: _header(forms) for name, forms in weights.items()}
    return Outline(documents | headers, tensors=sum(map(len, weights.values())))


def _configs_in(folder: Folder) -> dict[str, bytes]:
    return {name: bytes(folder.files[name].read()) for name in _CONFIGS if name in folder.files}


def _forms_in(file: File) -> Forms:
    is_pickle = file.name.endswith(PICKLE_SUFFIXES)
    tensors = read_pickle(file) if is_pickle else read_header(file).tensors
    return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}


def _is_one_series(weights: Mapping[str, Forms], index: File | None) -> bool:
    """Whether these are the usual shards, each of which vLLM reads, with no tensor in two of them."""
    if not all(name.startswith("model") and name.endswith(SAFETENSORS_SUFFIX) for name in weights):
        return False
    if index and set(read_index(index).files) != weights.keys():
        return False
    names = [name for forms in weights.values() for name in forms]
    return len(names) == len(set(names))


def _header(forms: Forms) -> bytes:
    entries = {}
    for name in sorted(forms):
        dtype, shape = safetensors_form(*forms[name])
        entries[name] = {"dtype": dtype, "shape": shape}
    text = json.dumps(entries).encode()
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text
