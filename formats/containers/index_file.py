"""The index of a sharded checkpoint, which says in which file each tensor lies."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from gptqkit.formats.containers.json_file import dump, read_object
from gptqkit.formats.containers.rules import INDEX_STALE
from gptqkit.formats.faults import CheckpointError, Fault
from gptqkit.formats.sources.folder import File
from gptqkit.formats.tensor import Tensor

SAFETENSORS_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Index:
    """An index file's name, and its `weight_map`: each tensor's file."""

    name: str
    weight_map: dict[str, str]

    @cached_property
    def files(self) -> list[str]:
        return sorted(set(self.weight_map.values()))


def read_index(file: File) -> Index:
    """Parse an index. Raises CheckpointError if it is of no use."""
    weight_map = read_object(file, INDEX_STALE).get("weight_map")
    if not isinstance(weight_map, dict) or set(map(type, weight_map.values())) - {str}:
        message = "The index has no valid weight_map."
        raise CheckpointError(Fault(INDEX_STALE, message, file.name, config_only=True, cause="no weight_map"))
    index = Index(file.name, weight_map)
    if not any(shard.startswith("./") for shard in index.files):
        return index
    return Index(file.name, {tensor: shard.removeprefix("./") for tensor, shard in weight_map.items()})


def dump_index(weight_map: dict[str, str], tensor_bytes: int) -> bytes:
    """The content of an index, for tensors of this total size."""
    return dump({"metadata": {"total_size": tensor_bytes}, "weight_map": weight_map})


def compare_with_index(index: Index, tensors: Mapping[str, Tensor]) -> Iterator[Fault]:
    """A fault for each tensor that the index gets wrong."""
    lost = 0
    for name, listed_in in index.weight_map.items():
        tensor = tensors.get(name)
        if tensor is None:
            lost += 1
            message = f"The index places this tensor in {listed_in}, but no shard holds it."
            fix = "Fetch the shards again. If the model has no such tensor, remove its line from the index."
            yield Fault(INDEX_STALE, message, index.name, name, fix, cause="tensor lost", data={"listed_in": listed_in})
        elif tensor.file != listed_in:
            message = f"The index places this tensor in {listed_in}, but it is in {tensor.file}."
            data = {"listed_in": listed_in, "found_in": tensor.file}
            yield Fault(INDEX_STALE, message, index.name, name, config_only=True, cause="tensor moved", data=data)
    if len(index.weight_map) - lost == len(tensors):
        return  # it lists them all
    for name, tensor in tensors.items():
        if name not in index.weight_map:
            message = f"The index omits this tensor of {tensor.file}."
            data = {"found_in": tensor.file}
            yield Fault(INDEX_STALE, message, index.name, name, config_only=True, cause="tensor omitted", data=data)
