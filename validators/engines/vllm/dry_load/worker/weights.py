"""Let vLLM's loader read weights files that hold nothing but a header."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from safetensors.torch import _TYPES
from vllm.model_executor.model_loader import default_loader, weight_utils
from vllm.transformers_utils.utils import parse_safetensors_file_metadata

from .ledger import Ledger

# How the names end of the tensors that hold codes and scales.
PACKED = ("qweight", "scales", "weight_packed", "weight_scale")


class HollowWeights:
    """Hands out each tensor on the meta device. vLLM still decides which files it reads."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._packed_sizes: dict[str, int] = {}

    def install(self) -> None:
        default_loader.safetensors_weights_iterator = self._tensors_in
        default_loader.pt_weights_iterator = self._tensors_in
        # It opens a file itself only to list the names.
        weight_utils.safe_open = lambda path, **options: nullcontext(parse_safetensors_file_metadata(path))

    def partly_read(self, ranks: int) -> list[str]:
        """The packed tensors that all the ranks together would not read to the end."""
        names = []
        for name, size in self._packed_sizes.items():
            if name not in self._ledger.lost and 0 < self._ledger.read[name] * ranks < size:
                names.append(name)
        return names

    def _tensors_in(self, paths: list[str], *arguments: Any, **options: Any) -> Iterator[tuple[str, Any]]:
        for path in sorted(paths):
            for name, entry in parse_safetensors_file_metadata(path).items():
                tensor = torch.empty(entry["shape"], dtype=_TYPES[entry["dtype"]], device="meta")
                if name.endswith(PACKED):
                    self._packed_sizes[name] = tensor.numel()
                    self._ledger.follow(name, tensor)
                yield name, tensor
