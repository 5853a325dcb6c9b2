"""A block of experts: choose its kernel, and give each expert its inputs in its own order."""

import copy
from typing import Any

from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig, AutoGPTQMoEMethod
from vllm.model_executor.layers.quantization.moe_wna16 import MoeWNA16Config, MoeWNA16Method
from vllm.model_executor.layers.quantization.utils.marlin_utils import check_moe_marlin_supports_layer
from vllm.platforms import current_platform

from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.dtypes import FLOAT16
from gptqkit.formats.kernels import plugin
from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts import gptq, marlin, rocm
from gptqkit.serving.checkpoint import Checkpoint
from gptqkit.serving.errors import FOR_PLUGIN, TO_DENSE, tp_flag
from gptqkit.serving.expert_share import ExpertForm
from gptqkit.serving.kernels import marlin_bias
from gptqkit.serving.reloading import forbid_reloading
from gptqkit.serving.stack import Stack

LAYERS = RoutedExperts
_MARLIN_BACKENDS = (WNA16MoEBackend.MARLIN, WNA16MoEBackend.BATCHED_MARLIN)


def method_for(checkpoint: Checkpoint, layer: Any, prefix: str) -> Any:
    """The method for a block: the stored layout's own kernel where it can run, else Marlin's, else Triton's."""
    moe = layer.moe_config
    first_expert = f"{prefix}.0.{layer.ckpt_gate_proj_name}"
    if checkpoint.stored_name(first_expert) is None:
        return UnquantizedFusedMoEMethod(moe)
    settings = checkpoint.settings_of(first_expert)
    # The sizes differ among the projections, and are filled in for each.
    declared = Spec(settings.bits, 0, 0, settings.group_size, FLOAT16, settings.symmetric)
    coding = plugin.expert_coding(declared)
    triton_runs = current_platform.is_cuda_alike() and moe.moe_backend in ("auto", "triton")
    stored_for_triton = triton_runs and plugin.kernel_for(settings.codec) is Kernel.TRITON_MOE
    if plugin.tries_marlin_experts(coding, stored_for_triton):
        method = _marlin_method(checkpoint, layer, prefix, coding)
        if method is not None:
            return method
    return _triton_method(checkpoint, layer, prefix, coding, stored_for_triton)


def _marlin_method(checkpoint: Checkpoint, layer: Any, prefix: str, coding: Spec) -> "GptqExperts | None":
    """vLLM's method for Marlin's expert kernel and the backends that stand in for it. None if it declines."""
    if not check_moe_marlin_supports_layer(layer, coding.group_size, True):
        return None
    method = _gptq_experts(coding, layer.moe_config)
    if method is None:
        return None
    backend = method.wna16_moe_backend
    if backend in _MARLIN_BACKENDS:
        form = ExpertForm(coding, marlin.EXPERT_FEEDER, marlin.EXPERT_DOWN)
    elif coding.symmetric:  # the other backends repack plain GPTQ for themselves, and get no zero points from us
        form = ExpertForm(coding, gptq.codec_for("plain"), gptq.codec_for("plain"))
    else:
        return None
    method.stack = Stack(checkpoint, layer, prefix, form, _obstacle_to_act_order(layer.moe_config, backend))
    return method


def _gptq_experts(coding: Spec, moe: Any) -> "GptqExperts | None":
    """Have vLLM choose a backend for these experts. None if it has none."""
    config = AutoGPTQConfig.from_config(_settings(coding) | {"sym": True})
    config.is_sym = coding.symmetric  # its constructor refuses what Marlin's expert kernel takes
    asked = copy.copy(moe)
    # Other backends may rank ahead of Marlin, but need a repack, and get no zero points or act-order from us.
    if moe.moe_backend == "auto" and current_platform.is_cuda():
        asked.moe_backend = "marlin"
    try:
        method = GptqExperts(config, asked)
    except (ValueError, NotImplementedError):
        return None
    method.moe = moe  # the layer goes on changing its own
    return method


def _triton_method(
    checkpoint: Checkpoint, layer: Any, prefix: str, coding: Spec, stored_for_triton: bool
) -> "TritonExperts":
    """vLLM's method for the Triton expert kernel, with the groups split to suit a rank's sizes."""
    moe = layer.moe_config
    channels = moe.intermediate_size_per_partition
    group_size = plugin.triton_expert_group_size(coding.group_size, moe.hidden_dim, channels, stored_for_triton)
    if group_size is None:
        cause = f"No expert kernel takes a rank's {moe.hidden_dim} x {channels} in groups of {coding.group_size}."
        raise checkpoint.errors.refusal(prefix, cause, FOR_PLUGIN + tp_flag(moe.tp_size), TO_DENSE)
    form = ExpertForm(coding._replace(group_size=group_size), rocm.MOE, rocm.MOE)
    method = TritonExperts(MoeWNA16Config.from_config(_settings(form.coding)), moe)
    method.stack = Stack(checkpoint, layer, prefix, form, _obstacle_to_act_order(moe, method.wna16_backend))
    return method


def _settings(coding: Spec) -> Json:
    """The `quantization_config` that vLLM's own methods are given."""
    return {
        "quant_method": "gptq",
        "bits": coding.bits,
        "group_size": coding.group_size,
        "sym": coding.symmetric,
        "desc_act": False,
    }


def _obstacle_to_act_order(moe: Any, backend: Any) -> str | None:
    """Why the experts' inputs cannot be reordered, as the end of a sentence. None if they can."""
    if moe.is_lora_enabled:  # it calls the kernel without passing through `apply`
        return "with LoRA enabled"
    if moe.moe_parallel_config.use_all2all_kernels:  # their buffers hold one row a token
        return "where ranks exchange tokens, as with data and expert parallelism together"
    if backend not in (WNA16MoEBackend.MARLIN, WNA16MoEBackend.TRITON):
        return f"with the {backend.name} backend"
    return None


class _OrderedInputs:
    """Adds act-order to one of vLLM's methods for experts."""

    stack: Stack

    def keep_input_orders(self, layer: Any) -> None:
        layer.register_buffer("input_orders", self.stack.input_orders(), persistent=False)

    def apply(self, layer: Any, x: Any, topk_weights: Any, topk_ids: Any, *args: Any, **kwargs: Any) -> Any:
        """Run the kernel, on each expert's inputs in the order of its rows."""
        kernel = super().apply  # type: ignore[misc]
        if layer.input_orders is None:
            return kernel(layer, x, topk_weights, topk_ids, *args, **kwargs)
        # A kernel gives a token's one row to all its experts. So make a row for each, routed to that expert alone.
        orders = layer.input_orders[topk_ids.long()]  # [tokens, experts of a token, inputs]
        rows = x.unsqueeze(1).expand(orders.shape).gather(2, orders).flatten(0, 1)
        outputs = kernel(layer, rows, topk_weights.reshape(-1, 1), topk_ids.reshape(-1, 1), *args, **kwargs)
        return outputs.unflatten(0, topk_ids.shape).sum(1)


class GptqExperts(_OrderedInputs, AutoGPTQMoEMethod):  # type: ignore[misc]
    """Experts on Marlin, or on another backend of vLLM's GPTQ method."""

    def create_weights(self, layer: Any, params_dtype: Any, **sizes: Any) -> None:
        self._sizes = sizes | {"params_dtype": params_dtype}
        self.stack.open(params_dtype)

    def process_weights_after_loading(self, layer: Any) -> None:
        weights = self.stack.weights()
        biases = self.stack.biases()
        self.keep_input_orders(layer)
        if self.wna16_moe_backend in _MARLIN_BACKENDS:
            self._install_for_marlin(layer, weights, biases)
        else:
            self._hand_to_backend(layer, weights, biases)
        forbid_reloading(layer)

    def _install_for_marlin(self, layer: Any, weights: dict[str, Any], biases: dict[str, Any]) -> None:
        """Leave the layer as vLLM's own repack would have."""
        for name, tensor in weights.items():
            self.stack.receiver.install(name, tensor)
        for name, bias in biases.items():
            projections = bias.shape[1]
            padded_outputs = weights[name.replace("bias", "scales")].shape[2] // projections
            self.stack.receiver.install(name, marlin_bias(bias, padded_outputs).flatten(1))
        layer.w13_weight = layer.w13_qweight
        layer.w2_weight = layer.w2_qweight
        self._setup_kernel(layer)

    def _hand_to_backend(self, layer: Any, weights: dict[str, Any], biases: dict[str, Any]) -> None:
        """Fill vLLM's own parameters as its loader would have, and let it repack them."""
        super().create_weights(layer, **self._sizes)
        layer._loaded_expert_biases.update(biases)
        for name, tensor in weights.items():
            getattr(layer, name).data = tensor
        for name, bias in biases.items():
            getattr(layer, name).data = bias.flatten(1)
        super().process_weights_after_loading(layer)


class TritonExperts(_OrderedInputs, MoeWNA16Method):  # type: ignore[misc]
    """Experts on the Triton kernel."""

    def create_weights(self, layer: Any, params_dtype: Any, **_: Any) -> None:
        layer.group_size = self.quant_config.group_size
        self.stack.open(params_dtype)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.stack.refuse_biases()
        for name, tensor in self.stack.weights().items():
            self.stack.receiver.install(name, tensor)
        self.keep_input_orders(layer)
        super().process_weights_after_loading(layer)
        forbid_reloading(layer)
