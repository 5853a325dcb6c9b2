"""A block of experts: choose its kernel, and give each expert its inputs in its own order."""

import copy
import math
from typing import Any

from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig, AutoGPTQMoEMethod
from vllm.model_executor.layers.quantization.moe_wna16 import MoeWNA16Config, MoeWNA16Method
from vllm.model_executor.layers.quantization.utils.marlin_utils import check_moe_marlin_supports_layer
from vllm.platforms import current_platform

from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.dtypes import FLOAT16
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts import gptq, marlin, rocm
from gptqkit.formats.layouts.codec import Codec
from gptqkit.serving import plain
from gptqkit.serving.checkpoint import Checkpoint
from gptqkit.serving.kernels import marlin_bias
from gptqkit.serving.stack import Stack, tp_flag

LAYERS = RoutedExperts
_MARLIN_BACKENDS = (WNA16MoEBackend.MARLIN, WNA16MoEBackend.BATCHED_MARLIN)


def method_for(checkpoint: Checkpoint, layer: Any, prefix: str) -> Any:
    """The stored layout's own kernel where it can run; otherwise Marlin's, and failing that Triton's."""
    moe, first = layer.moe_config, f"{prefix}.0.{layer.ckpt_gate_proj_name}"
    if checkpoint.stored_name(first) is None:
        return UnquantizedFusedMoEMethod(moe)
    codec, stored_bits, size, symmetric = checkpoint.declared(first)
    scheme = Spec(max(stored_bits, 4), 0, 0, size, FLOAT16, symmetric or stored_bits < 4)
    for_triton = codec is rocm.MOE and current_platform.is_cuda_alike() and moe.moe_backend in ("auto", "triton")
    fits_marlin = (scheme.symmetric or scheme.bits == 4) and check_moe_marlin_supports_layer(layer, size, True)
    method: Any = _gptq_method(scheme, moe) if fits_marlin and not for_triton else None
    codecs: tuple[Codec, Codec]
    if method:
        backend, as_stored = method.wna16_moe_backend, gptq.codec_for("plain")
        codecs = (marlin.EXPERT_FEEDER, marlin.EXPERT_DOWN) if backend in _MARLIN_BACKENDS else (as_stored, as_stored)
    else:
        common = math.gcd(moe.hidden_dim, moe.intermediate_size_per_partition)
        fitted = size if for_triton and common % size == 0 else plain.kernel_group_size(size, common)
        if fitted is None:
            shape = f"{moe.hidden_dim} x {moe.intermediate_size_per_partition}"
            cause = f"No expert kernel takes a rank's {shape} in groups of {size}."
            raise checkpoint.refusal(prefix, cause, f"--for vllm+gptqkit{tp_flag(layer)}", "--to dense")
        scheme, codecs = scheme._replace(group_size=fitted), (rocm.MOE, rocm.MOE)
        method = TritonExperts(MoeWNA16Config.from_config(_settings(scheme)), moe)
        backend = method.wna16_backend
    method.stack = Stack(checkpoint, layer, prefix, scheme, codecs, _obstacle_to_act_order(moe, backend))
    return method


def _settings(scheme: Spec) -> Json:
    sizes = {"bits": scheme.bits, "group_size": scheme.group_size}
    return {"quant_method": "gptq", **sizes, "sym": scheme.symmetric, "desc_act": False}


def _gptq_method(scheme: Spec, moe: Any) -> "GptqExperts | None":
    config = AutoGPTQConfig.from_config(_settings(scheme) | {"sym": True})
    config.is_sym = scheme.symmetric  # its constructor refuses what Marlin's expert kernel takes
    asked = copy.copy(moe)
    # Other backends may rank ahead of Marlin, but need a repack, and get no zero points or act-order from us.
    if moe.moe_backend == "auto" and current_platform.is_cuda():
        asked.moe_backend = "marlin"
    try:
        method = GptqExperts(config, asked)
    except (ValueError, NotImplementedError):
        return None
    method.moe = moe  # the layer goes on changing its own
    return method if scheme.symmetric or method.wna16_moe_backend in _MARLIN_BACKENDS else None


def _obstacle_to_act_order(moe: Any, backend: Any) -> str | None:
    if moe.is_lora_enabled:  # it calls the kernel without passing through `apply`
        return "with LoRA enabled"
    if moe.moe_parallel_config.use_all2all_kernels:  # their buffers hold one row a token
        return "where ranks exchange tokens, as with data and expert parallelism together"
    return None if backend in (WNA16MoEBackend.MARLIN, WNA16MoEBackend.TRITON) else f"with the {backend.name} backend"


class _OrderedInputs:
    """A kernel gives a token's one row to all its experts, so act-order needs a row for each, routed to that alone."""

    stack: Stack

    def keep_input_orders(self, layer: Any) -> None:
        layer.register_buffer("input_orders", self.stack.input_orders(), persistent=False)

    def apply(self, layer: Any, x: Any, topk_weights: Any, topk_ids: Any, *args: Any, **kwargs: Any) -> Any:
        kernel = super().apply  # type: ignore[misc]
        if layer.input_orders is None:
            return kernel(layer, x, topk_weights, topk_ids, *args, **kwargs)
        orders = layer.input_orders[topk_ids.long()]
        rows = x.unsqueeze(1).expand(orders.shape).gather(2, orders).flatten(0, 1)
        outputs = kernel(layer, rows, topk_weights.reshape(-1, 1), topk_ids.reshape(-1, 1), *args, **kwargs)
        return outputs.unflatten(0, topk_ids.shape).sum(1)


class GptqExperts(_OrderedInputs, AutoGPTQMoEMethod):  # type: ignore[misc]
    def create_weights(self, layer: Any, params_dtype: Any, **sizes: Any) -> None:
        self._sizes = sizes | {"params_dtype": params_dtype}
        self.stack.open(params_dtype)

    def process_weights_after_loading(self, layer: Any) -> None:
        weights, biases = self.stack.weights(), self.stack.biases()
        self.keep_input_orders(layer)
        if self.wna16_moe_backend not in _MARLIN_BACKENDS:
            super().create_weights(layer, **self._sizes)
            layer._loaded_expert_biases.update(biases)
            for name, tensor in (weights | {name: bias.flatten(1) for name, bias in biases.items()}).items():
                getattr(layer, name).data = tensor
            super().process_weights_after_loading(layer)
            return
        for name, bias in biases.items():
            outputs = weights[name.replace("bias", "scales")].shape[2] // bias.shape[1]
            weights[name] = marlin_bias(bias, outputs).flatten(1)
        for name, tensor in weights.items():
            self.stack.inbox.install(name, tensor)
        layer.w13_weight, layer.w2_weight = layer.w13_qweight, layer.w2_qweight
        self._setup_kernel(layer)


class TritonExperts(_OrderedInputs, MoeWNA16Method):  # type: ignore[misc]
    def create_weights(self, layer: Any, params_dtype: Any, **_: Any) -> None:
        layer.group_size = self.quant_config.group_size
        self.stack.open(params_dtype)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.stack.refuse_biases()
        for name, tensor in self.stack.weights().items():
            self.stack.inbox.install(name, tensor)
        self.keep_input_orders(layer)
        super().process_weights_after_loading(layer)
