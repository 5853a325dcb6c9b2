"""vLLM's linear kernels: find one for a rank's share of a layer, and give it its tensors."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.kernels.linear import MPLinearLayerConfig, choose_mp_linear_kernel
from vllm.model_executor.kernels.linear.mixed_precision.exllama import ExllamaLinearKernel
from vllm.model_executor.kernels.linear.mixed_precision.marlin import MarlinLinearKernel
from vllm.model_executor.kernels.linear.mixed_precision.rdna3_w4a16 import RDNA3W4A16LinearKernel
from vllm.model_executor.kernels.linear.mixed_precision.rdna_hybrid_w4a16 import RDNAHybridW4A16LinearKernel
from vllm.model_executor.kernels.linear.mixed_precision.triton_w4a16 import TritonW4A16LinearKernel
from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_permute_bias
from vllm.model_executor.parameter import GroupQuantScaleParameter, PackedvLLMParameter
from vllm.scalar_type import scalar_types

from gptqkit.formats.dtypes import Array
from gptqkit.formats.kernels import plugin
from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.layer import Layer, Spec
from gptqkit.formats.layouts import gptq
from gptqkit.formats.layouts.codec import KernelCodec
from gptqkit.serving.receiver import TensorReceiver

Install: TypeAlias = Callable[[Any], None]  # finishes a layer, once its bias has arrived too
PARAMETER_NAMES = {"codes": "qweight", "scales": "scales", "zeros": "qzeros"}
_CLASSES: dict[Kernel | None, Any] = {
    Kernel.MARLIN: MarlinLinearKernel,
    Kernel.EXLLAMA: ExllamaLinearKernel,
    Kernel.TRITON_W4A16: TritonW4A16LinearKernel,
    Kernel.RDNA3: RDNA3W4A16LinearKernel,
    Kernel.RDNA_HYBRID: RDNAHybridW4A16LinearKernel,
}


class KernelFinder:
    """Asks vLLM for kernels for one layer, whose inputs and outputs over all ranks are `full_shape`."""

    def __init__(self, full_shape: tuple[int, int], dtype: Any) -> None:
        self._full_shape = full_shape
        self._dtype = dtype
        wishes = get_current_vllm_config().kernel_config
        self._user_chose = wishes.linear_backend != "auto" or bool(wishes.linear_backend_per_quant)

    def own(self, codec: KernelCodec, spec: Spec) -> Any:
        """The kernel that reads this codec's bytes, or None if it cannot run a rank's share here."""
        kernel = plugin.kernel_for(codec)
        kernel_class = _CLASSES.get(kernel)
        if kernel_class is None or kernel_class.__name__ in envs.VLLM_DISABLED_KERNELS:
            return None
        if kernel is Kernel.EXLLAMA:
            if not plugin.exllama_reads(spec, spec.inputs):
                return None
            # It takes the group size from the shapes, but its Python side refuses -1.
            if spec.groups == 1:
                spec = spec._replace(group_size=spec.inputs)
        # Exllama always reads its zero points, and takes its type for the width alone.
        config = self._config(spec, biased_type=spec.symmetric or kernel is Kernel.EXLLAMA)
        if not _can_run(kernel_class, config):
            return None
        if self._user_chose and type(self.chosen(spec)) is not kernel_class:
            return None
        return kernel_class(config, *PARAMETER_NAMES.values())

    def chosen(self, spec: Spec) -> Any:
        """vLLM's choice for a rank's unpacked share, or None."""
        config = self._config(spec, biased_type=spec.symmetric)
        try:
            kernel_class = choose_mp_linear_kernel(config)
        except ValueError:
            return None
        return kernel_class(config, *PARAMETER_NAMES.values())

    def _config(self, spec: Spec, biased_type: bool) -> Any:
        """The layer in vLLM's terms. A biased type, such as uint4b8, has the midpoint as its zero point."""
        bias = f"b{spec.midpoint}" if biased_type else ""
        return MPLinearLayerConfig(
            full_weight_shape=self._full_shape,
            partition_weight_shape=(spec.inputs, spec.outputs),
            weight_type=getattr(scalar_types, f"uint{spec.bits}{bias}"),
            act_type=self._dtype,
            group_size=spec.group_size,
            zero_points=not spec.symmetric,
        )


def _can_run(kernel_class: Any, config: Any) -> bool:
    supported, _ = kernel_class.is_supported()
    if not supported:
        return False
    takes_layer, _ = kernel_class.can_implement(config)
    return bool(takes_layer)


def stage_packed(receiver: TensorReceiver, kernel: Any, parts: Mapping[str, Array]) -> Install:
    """Move a kernel's own parts to the device. The result leaves the layer as the kernel's preparation would have."""
    tensors = {PARAMETER_NAMES[part]: receiver.to_tensor(values) for part, values in parts.items()}
    for_marlin = isinstance(kernel, MarlinLinearKernel)
    if for_marlin:
        tensors.setdefault("qzeros", torch.empty(0, dtype=torch.int32, device=receiver.device))

    def install(layer: Any) -> None:
        for name, tensor in tensors.items():
            receiver.install(name, tensor)
        if for_marlin and getattr(layer, "bias", None) is not None:
            receiver.install("bias", marlin_bias(layer.bias.data, tensors["scales"].shape[1]))

    return install


def marlin_bias(bias: Any, padded_outputs: int) -> Any:
    """A bias padded to whole tiles, in Marlin's order."""
    return marlin_permute_bias(torch.nn.functional.pad(bias, (0, padded_outputs - bias.shape[-1])))


def stage_unpacked(receiver: TensorReceiver, kernel: Any, share: Layer, spec: Spec) -> Install:
    """Move a rank's unpacked share to the device. The result has the kernel repack it."""
    parameters = _loader_parameters(receiver, share, spec)

    def install(layer: Any) -> None:
        for part, parameter in parameters.items():
            layer.register_parameter(PARAMETER_NAMES[part], parameter)
        kernel.process_weights_after_loading(layer)

    return install


def _loader_parameters(receiver: TensorReceiver, share: Layer, spec: Spec) -> dict[str, Any]:
    """The parameters that vLLM's kernels expect, by part.

    A symmetric layer is as vLLM's GPTQ loader leaves it. An asymmetric one is as its compressed-tensors loader does:
    transposed, with true zero points.
    """
    stored = gptq.codec_for("v2").pack(share, spec)
    if spec.symmetric:
        parts = {part: stored[part] for part in ("codes", "scales")}
        axes = {"input_dim": 0, "output_dim": 1}
    else:
        parts = {part: stored[part].T for part in PARAMETER_NAMES}
        axes = {"input_dim": 1, "output_dim": 0}
    packed_axes = {"codes": axes["input_dim"], "zeros": axes["output_dim"]}
    parameters = {}
    for part, values in parts.items():
        common = {"data": receiver.to_tensor(values), "weight_loader": None, **axes}
        if part == "scales":
            parameters[part] = GroupQuantScaleParameter(**common)
        else:
            parameters[part] = PackedvLLMParameter(
                packed_dim=packed_axes[part], packed_factor=32 // spec.bits, **common
            )
    return parameters
