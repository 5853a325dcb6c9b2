"""Take a layer's tensors from vLLM's loader whole, and hand the finished ones back as parameters.

vLLM's own parameters slice as they load, which cannot work before the rows are sorted or on padded tiles.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from vllm.logger import init_logger

from gptqkit.formats.dtypes import Array
from gptqkit.serving.checkpoint import Checkpoint

logger = init_logger("vllm.gptqkit")


class _Placeholder(torch.nn.Parameter):  # type: ignore[misc]
    """Some models, such as Falcon, rearrange a tensor along its parameter's `output_dim`, if that has one."""

    suffix: str
    refusal: Callable[[], Exception]

    @property
    def output_dim(self) -> int | None:
        if self.suffix in ("qweight", "scales", "qzeros"):
            return 1
        if self.suffix == "g_idx" or self.suffix.endswith("_perm"):
            return None
        raise self.refusal()


class Inbox:
    """Empty parameters under the stored names. `receive` gets a suffix, a tensor and the loader's arguments."""

    def __init__(self, checkpoint: Checkpoint, layer: Any, prefix: str, dtype: Any) -> None:
        self._checkpoint, self._layer, self.dtype = checkpoint, layer, dtype
        cause = "vLLM rearranges this model's tensors as it loads them, which a kernel's layout does not survive."
        self._refusal = partial(checkpoint.refusal, prefix, cause, "--for vllm+gptqkit")
        self._names: list[str] = []
        self.device = torch.empty(0).device  # vLLM builds the model with its device as the default

    def open(self, suffixes: Mapping[str, str], receive: Callable[..., Any], prefix: str = "") -> None:
        def loader_for(suffix: str) -> Callable[..., Any]:
            return lambda param, loaded_weight, *args, **kwargs: receive(suffix, loaded_weight, *args, **kwargs)

        for suffix, part in suffixes.items():
            # vLLM warns about a tensor whose dtype is not its parameter's.
            words = torch.int8 if suffix == "hybrid_qweight" else torch.int32
            empty = torch.empty(0, dtype=self.dtype if part in ("scales", "bias") else words)
            parameter = _Placeholder(empty, requires_grad=False)
            parameter.weight_loader, parameter.suffix, parameter.refusal = loader_for(suffix), suffix, self._refusal
            self._layer.register_parameter(prefix + suffix, parameter)
            self._names.append(prefix + suffix)

    def close(self) -> None:
        while self._names:
            delattr(self._layer, self._names.pop())

    def array(self, name: str, tensor: Any) -> Array:
        """A copy, since some loaders reuse their buffers. Floats are cast to the model's dtype, as vLLM would."""
        if not tensor.is_floating_point():
            return np.asarray(tensor.to("cpu", copy=True).contiguous().numpy())
        if not tensor.isfinite().all():
            raise self._checkpoint.damaged(name, "It holds a value that is not finite.")
        cast = tensor.to("cpu", self.dtype, copy=True).contiguous()
        vanished = not name.endswith(".bias") and cast.count_nonzero().item() != tensor.count_nonzero().item()
        if vanished or not cast.isfinite().all():
            raise self._checkpoint.damaged(name, f"Its values do not fit {self.dtype}: serve with `--dtype bfloat16`.")
        return np.asarray(cast.view(torch.float16).numpy())

    def tensor(self, values: Array) -> Any:
        """The inverse of `array`, on the model's device."""
        values = np.ascontiguousarray(values)
        tensor = torch.from_numpy(values.view(np.int32) if values.dtype == np.uint32 else values)
        return (tensor.view(self.dtype) if tensor.is_floating_point() else tensor).to(self.device)

    def install(self, name: str, tensor: Any) -> None:
        self._layer.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))


def log_unpacking(reason: str) -> None:
    logger.info_once(f"gptqkit: unpacking layers to plain GPTQ at load, for vLLM to choose a kernel: {reason}.")


def log_widening(before: int, after: int) -> None:
    logger.info_once(f"gptqkit: widening {before}-bit layers exactly to {after} bits at load, to suit the kernel.")
