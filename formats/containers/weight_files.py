"""Decide which files hold the weights, and gather their tensors."""

import re
from dataclasses import dataclass, field

from gptqkit.formats import limits
from gptqkit.formats.containers.json_file import read_object
from gptqkit.formats.containers.pickle_file import read_pickle
from gptqkit.formats.containers.rules import DUPLICATE_TENSOR, FILE_STRAY, INDEX_STALE, SHARD_MISSING
from gptqkit.formats.containers.safetensors_file import read_header
from gptqkit.formats.dtypes import same_bits
from gptqkit.formats.faults import LIMIT_EXCEEDED, CheckpointError, Fault, unreadable
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.tensor import Tensor

PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".onnx", ".h5", ".msgpack", *PICKLE_SUFFIXES)
_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d{1,6})-of-(?P<total>\d{1,6})(?P<suffix>\.\w+)")
_NOT_WEIGHTS = ("training_args", "optimizer", "scheduler", "rng_state", "scaler", "adapter_model", ".")


@dataclass
class Weights:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    metadata: dict[str, dict[str, str]] = field(default_factory=dict)  # by file; a pickle's is empty
    index: str | None = None
    faults: list[Fault] = field(default_factory=list)
    complete: bool = True


def read_weights(folder: Folder, base_name: str | None, headers_only: bool) -> Weights:
    """`base_name` is the config's `model_file_base_name`."""
    weights = Weights()
    names, weight_map = _choose_files(folder, base_name, weights)
    for name in names:
        try:
            file = folder.files[name]
            tensors, metadata = (read_pickle(file), {}) if name.endswith(PICKLE_SUFFIXES) else read_header(file)
        except CheckpointError as error:
            weights.faults += error.faults
            weights.complete = False
            continue
        weights.metadata[name] = metadata
        for repeated in sorted(tensors.keys() & weights.tensors.keys()):
            weights.faults.append(_duplicate(repeated, weights.tensors[repeated], tensors[repeated], headers_only))
        weights.tensors.update(tensors)
        if len(weights.tensors) > limits.TENSORS:
            raise unreadable(LIMIT_EXCEEDED, f"The checkpoint has over {limits.TENSORS:,} tensors.", name)
    if weight_map is not None and weights.complete:
        _compare_with_index(weights, weight_map)
    return weights


def _choose_files(folder: Folder, base_name: str | None, weights: Weights) -> tuple[list[str], dict[str, str] | None]:
    if folder.chosen and not folder.chosen.endswith(".json"):
        return _whole_set(folder, [folder.chosen], weights), None
    present = [name for name in folder.files if "/" not in name and not name.startswith(_NOT_WEIGHTS)]
    safetensors = [name for name in present if name.endswith(".safetensors")]
    candidates = safetensors or [name for name in present if name.endswith(PICKLE_SUFFIXES)]
    endings = (".safetensors.index.json",) if safetensors else (".index.json",)
    indexes = sorted((name for name in present if name.endswith(endings)), key=lambda name: "model" not in name)
    weight_map = _read_index(folder, indexes[0], weights) if indexes else None
    listed = sorted(set((weight_map or {}).values()))
    found = [name for name in listed if name in folder.files]
    if found or (listed and not candidates):
        weights.index = indexes[0]
        chosen = _whole_set(folder, listed, weights)
        # transformers prefers this name to the index, so its tensors cannot be passed over.
        chosen += [name for name in candidates if name == "model.safetensors" and name not in chosen]
    else:
        if weight_map is not None:
            message = f"The index names {len(listed)} file(s), none of which exists; it is left from another model."
            weights.faults.append(Fault(INDEX_STALE, message, indexes[0], config_only=True))
        weight_map = None
        named = [name for name in candidates if base_name and name.startswith((f"{base_name}.", f"{base_name}-0"))]
        usual = [name for name in candidates if not name.startswith("consolidated")]
        chosen = _whole_set(folder, named or usual or candidates, weights)
    if not chosen and weights.complete:
        raise unreadable(SHARD_MISSING, "There is no .safetensors, .bin or .pt weights file.", fix=_NO_WEIGHTS_FIX)
    weights.faults += [
        Fault(FILE_STRAY, "This weights file is not part of the model, and was not read.", name)
        for name in candidates
        if name not in chosen
    ]
    return chosen, weight_map


_NO_WEIGHTS_FIX = "Give the folder that holds the weights, or finish the download."


def _whole_set(folder: Folder, names: list[str], weights: Weights) -> list[str]:
    """These files and their numbered siblings, less the absent ones, which are faults."""
    wanted = set(names)
    series = {
        (match["stem"], len(match["number"]), match["total"], match["suffix"])
        for match in map(_SHARD.fullmatch, names)
        if match
    }
    for stem, digits, total, suffix in series:
        first = 0 if f"{stem}-{0:0{digits}}-of-{total}{suffix}" in folder.files else 1
        siblings = {f"{stem}-{number:0{digits}}-of-{total}{suffix}" for number in range(first, first + int(total))}
        # Some producers miscount their shards; with an index, only the index says what is missing.
        wanted |= siblings & folder.files.keys() if weights.index else siblings
    for name in sorted(wanted - folder.files.keys())[:1000]:
        outside = name.startswith(("/", "\\")) or ".." in name.split("/")
        message = "The index points outside the checkpoint." if outside else "This shard of the model is missing."
        weights.faults.append(Fault(SHARD_MISSING, message, name, fatal=True))
        weights.complete = False
    return sorted(wanted & folder.files.keys())


def _read_index(folder: Folder, name: str, weights: Weights) -> dict[str, str] | None:
    try:
        weight_map = read_object(folder.files[name], INDEX_STALE).get("weight_map")
    except CheckpointError as error:
        weights.faults += error.faults
        return None
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        weights.faults.append(Fault(INDEX_STALE, "The index has no valid weight_map.", name, config_only=True))
        return None
    return {tensor: file.removeprefix("./") for tensor, file in weight_map.items()}


def _duplicate(name: str, first: Tensor, second: Tensor, headers_only: bool) -> Fault:
    same = (
        not headers_only
        and first.shape == second.shape
        and all(same_bits(left, right) for left, right in zip(first.blocks(), second.blocks(), strict=True))
    )
    detail = "" if headers_only else (", with the same values" if same else ", with different values")
    message = f"The tensor is also in {first.file}{detail}."
    return Fault(DUPLICATE_TENSOR, message, second.file, name, fatal=not same, config_only=same)


def _compare_with_index(weights: Weights, weight_map: dict[str, str]) -> None:
    for name, file in weight_map.items():
        tensor = weights.tensors.get(name)
        if tensor is None:
            message = f"The index places this tensor in {file}, but no shard holds it."
            weights.faults.append(Fault(INDEX_STALE, message, weights.index, name))
        elif tensor.file != file:
            message = f"The index places this tensor in {file}, but it is in {tensor.file}."
            weights.faults.append(Fault(INDEX_STALE, message, weights.index, name, config_only=True))
    weights.faults += [
        Fault(INDEX_STALE, f"The index omits this tensor of {tensor.file}.", weights.index, name, config_only=True)
        for name, tensor in weights.tensors.items()
        if name not in weight_map
    ]
