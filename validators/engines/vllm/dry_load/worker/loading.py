"""Build one model with vLLM's own code, and run its own loader on it. This changes the process for good."""

from typing import Any

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

from .ledger import Ledger, storage_of
from .messages import Answer
from .stand_ins import pose_as_gpu, pose_as_last_rank
from .weights import PACKED, HollowWeights

# Other parameters, such as a cache's scales or a symmetric layer's zero points, may rightly keep their defaults.
_MUST_BE_FILLED = ("weight", *PACKED)
_EXPERT_BACKENDS = ("wna16_moe_backend", "wna16_backend")


class Loading:
    """One model on the meta device: the one that the config serves, or its draft model."""

    def __init__(self, config: Any, model_config: Any, gpu: str) -> None:
        self._config = config
        self._model_config = model_config
        self._ranks = config.parallel_config.tensor_parallel_size
        self._ledger = Ledger()
        self._weights = HollowWeights(self._ledger)
        self._weights.install()
        pose_as_gpu(gpu)
        pose_as_last_rank(self._ranks)

    def build(self) -> Any:
        """Make the model's layers, each with the kernel that it would have."""
        # This holds the method against the GPU, which was not known when the config was made.
        VllmConfig.get_quantization_config(self._model_config, self._config.load_config)
        with set_default_torch_dtype(self._model_config.dtype), torch.device("meta"), Ledger():
            return initialize_model(self._config, model_config=self._model_config)

    def load(self, model: Any) -> Answer:
        """Run the loader, and see what it left undone."""
        # Views keep the storages alive, even if the loader puts others in their place.
        before = {name: parameter.data for name, parameter in model.named_parameters()}
        for module in model.modules():
            if isinstance(module, VocabParallelEmbedding):
                self._ledger.unevenly_cut.update(map(storage_of, module.parameters()))
        loader = get_model_loader(self._config.load_config)
        with set_current_vllm_config(self._config), set_default_torch_dtype(self._model_config.dtype), self._ledger:
            loader.load_weights(model, self._model_config)
        return Answer(
            unfilled=self._unfilled(model, before),
            partly_read=self._weights.partly_read(self._ranks),
            kernels=_kernels(model),
            float_type=str(self._model_config.dtype).removeprefix("torch."),
        )

    def _unfilled(self, model: Any, before: dict[str, Any]) -> list[str]:
        names = []
        for name, parameter in model.named_parameters():
            storage = storage_of(parameter)
            was_replaced = name not in before or storage_of(before[name]) != storage
            if name.endswith(_MUST_BE_FILLED) and not was_replaced:  # noqa: SIM102
                if self._ledger.written[storage] < parameter.numel():
                    names.append(name)
        return names


def _kernels(model: Any) -> list[str]:
    """The kernels of the packed layers, in the order of their first layers."""
    names = []
    for module in model.modules():
        if any(name.endswith(PACKED) for name, _ in module.named_parameters(recurse=False)):
            names.append(_kernel_of(module))
    return list(dict.fromkeys(names))


def _kernel_of(layer: Any) -> str:
    """The class of a linear layer's kernel, the backend of a block of experts, or else the class of its method."""
    method = getattr(layer, "scheme", None) or getattr(layer, "quant_method", layer)
    while inner := _inner_method(method):
        method = inner
    if kernel := getattr(method, "kernel", None):
        return type(kernel).__name__
    for attribute in _EXPERT_BACKENDS:
        if backend := getattr(method, attribute, None):
            return f"{backend.name} MoE"
    return type(method).__name__


def _inner_method(method: Any) -> Any:
    """The method to which this one hands its layer on, if it does."""
    for held in vars(method).values():
        if hasattr(held, "create_weights") and not isinstance(held, type):
            return held
    return None
