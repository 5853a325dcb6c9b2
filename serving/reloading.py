"""Refuse to load weights into a layer a second time. Its kernel was chosen for, and is bound to, the first ones."""

from typing import Any, NoReturn

import torch
from vllm.model_executor.model_loader.reload.types import WeightReloadValidator

from gptqkit.serving.compatibility import DO_WITHOUT_PLUGIN, LoadError


def refuse_reload(*_: Any, **__: Any) -> NoReturn:
    """Stand in for any of vLLM's loading functions, on a layer that is finished."""
    raise LoadError(
        "gptqkit: the plugin cannot reload weights into a running model. Restart vLLM on the new weights."
        f" {DO_WITHOUT_PLUGIN}"
    )


class _ReloadGuard(torch.nn.Module, WeightReloadValidator):  # type: ignore[misc]
    """vLLM's `reload_weights` asks every such module before it writes anything."""

    def validate_weight_reload(self) -> None:
        refuse_reload()


def forbid_reloading(layer: Any) -> None:
    """Close every way in which vLLM would write stored tensors over a finished layer's."""
    layer.add_module("reload_guard", _ReloadGuard())
    layer.load_weights = refuse_reload
    for parameter in layer.parameters(recurse=False):
        parameter.weight_loader = refuse_reload
