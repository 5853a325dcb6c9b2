"""Take a layer's tensors from vLLM's loader whole, and hand the finished ones back as parameters.

vLLM's own parameters slice as they load, which cannot work before the rows are sorted or on padded tiles.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from gptqkit.formats.dtypes import Array
from gptqkit.formats.layouts import rocm
from gptqkit.serving.errors import FOR_PLUGIN, Errors
from gptqkit.serving.reloading import refuse_reload


class _Placeholder(torch.nn.Parameter):  # type: ignore[misc]
    """An empty parameter under a stored tensor's name, whose `weight_loader` is ours."""

    suffix: str
    refusal: Callable[[], Exception]

    @property
    def output_dim(self) -> int | None:
        """The axis along which some models, such as Falcon, rearrange a tensor as they load it."""
        if self.suffix in ("qweight", "scales", "qzeros"):
            return 1
        if self.suffix == "g_idx" or self.suffix.endswith("_perm"):
            return None
        raise self.refusal()


class TensorReceiver:
    """Stands between vLLM's loader and one layer, and converts between torch's tensors and our arrays."""

    def __init__(self, errors: Errors, layer: Any, prefix: str, dtype: Any) -> None:
        self.dtype = dtype
        self.device = torch.empty(0).device  # vLLM builds the model with its device as the default
        self._errors = errors
        self._layer = layer
        self._placeholders: list[str] = []
        cause = "vLLM rearranges this model's tensors as it loads them, which a kernel's layout does not survive."
        self._refusal = partial(errors.refusal, prefix, cause, FOR_PLUGIN)

    def expect(self, parts_by_suffix: Mapping[str, str], receive: Callable[..., Any], prefix: str = "") -> None:
        """Give the layer placeholders. `receive` then gets each suffix, its tensor and the loader's arguments."""

        def loader_for(suffix: str) -> Callable[..., Any]:
            def load(param: Any, loaded_weight: Any, *args: Any, **kwargs: Any) -> Any:
                if not self._placeholders:  # a weight update has put back the ones that `close` took off
                    refuse_reload()
                return receive(suffix, loaded_weight, *args, **kwargs)

            return load

        for suffix, part in parts_by_suffix.items():
            placeholder = _Placeholder(torch.empty(0, dtype=self._stored_dtype(suffix, part)), requires_grad=False)
            placeholder.weight_loader = loader_for(suffix)
            placeholder.suffix = suffix
            placeholder.refusal = self._refusal
            self._layer.register_parameter(prefix + suffix, placeholder)
            self._placeholders.append(prefix + suffix)

    def _stored_dtype(self, suffix: str, part: str) -> Any:
        """The dtype to give a placeholder. vLLM warns about a tensor that has another than its parameter."""
        if part in ("scales", "bias"):
            return self.dtype
        return torch.int8 if suffix == rocm.HYBRID.suffixes["codes"] else torch.int32

    def close(self) -> None:
        """Take the placeholders off the layer."""
        while self._placeholders:
            delattr(self._layer, self._placeholders.pop())

    def to_array(self, name: str, tensor: Any) -> Array:
        """Copy a tensor, since some loaders reuse their buffers. Floats are cast to the model's dtype, as in vLLM."""
        if not tensor.is_floating_point():
            return np.asarray(tensor.to("cpu", copy=True).contiguous().numpy())
        if not tensor.isfinite().all():
            raise self._errors.damaged(name, "The tensor holds a value that is not finite.")
        cast = tensor.to("cpu", self.dtype, copy=True).contiguous()
        # A scale that rounds to zero wipes out its group. A bias that does is harmless.
        vanished = not name.endswith(".bias") and cast.count_nonzero().item() != tensor.count_nonzero().item()
        if vanished or not cast.isfinite().all():
            raise self._errors.damaged(name, f"The values do not fit {self.dtype}: serve with `--dtype bfloat16`.")
        # NumPy has no bfloat16, so either type travels as the bits of a float16.
        return np.asarray(cast.view(torch.float16).numpy())

    def to_tensor(self, values: Array) -> Any:
        """The inverse of `to_array`, on the model's device."""
        values = np.ascontiguousarray(values)
        if values.dtype == np.uint32:
            values = values.view(np.int32)
        tensor = torch.from_numpy(values)
        if tensor.is_floating_point():
            tensor = tensor.view(self.dtype)
        return tensor.to(self.device)

    def install(self, name: str, tensor: Any) -> None:
        """Make a finished tensor a parameter of the layer."""
        self._layer.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
