"""vLLM's linear kernels: find one for a shard, and give it its tensors."""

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
from gptqkit.formats.layer import Layer, Spec
from gptqkit.formats.layouts import exllama, gptq, marlin, rocm
from gptqkit.formats.layouts.codec import KernelCodec
from gptqkit.serving.inbox import Inbox

Install: TypeAlias = Callable[[Any], None]  # finishes a layer, once its bias has arrived too
NAMES = {"codes": "qweight", "scales": "scales", "zeros": "qzeros"}
_OWN_KERNELS: dict[KernelCodec, Any] = {
    marlin.LINEAR: MarlinLinearKernel,
    marlin.ORIGINAL: MarlinLinearKernel,
    exllama.CODEC: ExllamaLinearKernel,
    rocm.TRITON: TritonW4A16LinearKernel,
    rocm.RDNA3: RDNA3W4A16LinearKernel,
    rocm.HYBRID: RDNAHybridW4A16LinearKernel,
}


class Kernels:
    """For one layer, whose inputs and outputs over all ranks are `full_shape`."""

    def __init__(self, full_shape: tuple[int, int], dtype: Any) -> None:
        self._full_shape, self._dtype = full_shape, dtype
        wishes = get_current_vllm_config().kernel_config
        self._user_chose = wishes.linear_backend != "auto" or bool(wishes.linear_backend_per_quant)

    def _config(self, spec: Spec, biased_type: bool) -> Any:
        return MPLinearLayerConfig(
            full_weight_shape=self._full_shape,
            partition_weight_shape=(spec.inputs, spec.outputs),
            weight_type=getattr(scalar_types, f"uint{spec.bits}" + (f"b{spec.midpoint}" if biased_type else "")),
            act_type=self._dtype,
            group_size=spec.group_size,
            zero_points=not spec.symmetric,
        )

    def own(self, codec: KernelCodec, spec: Spec) -> Any:
        """The kernel that reads this codec's bytes, or None if it cannot run the shard here."""
        kind = _OWN_KERNELS.get(codec)
        if kind is ExllamaLinearKernel:
            if spec.inputs % 32 or not exllama.vllm_reads_groups(spec):
                return None
            # It takes the group size from the shapes, but its Python side refuses -1.
            spec = spec._replace(group_size=spec.inputs) if spec.groups == 1 else spec
        # Exllama always reads its zero points, and takes its type for the width alone.
        config = self._config(spec, biased_type=spec.symmetric or kind is ExllamaLinearKernel)
        if kind is None or kind.__name__ in envs.VLLM_DISABLED_KERNELS:
            return None
        if not (kind.is_supported()[0] and kind.can_implement(config)[0]):
            return None
        if self._user_chose and type(self.chosen(spec)) is not kind:
            return None
        return kind(config, *NAMES.values())

    def chosen(self, spec: Spec) -> Any:
        """vLLM's choice for a plain shard, or None."""
        config = self._config(spec, biased_type=spec.symmetric)
        try:
            kind = choose_mp_linear_kernel(config)
        except ValueError:
            return None
        return kind(config, *NAMES.values())


def stage_packed(inbox: Inbox, kernel: Any, parts: Mapping[str, Array]) -> Install:
    """Move the parts to the device. The result leaves the layer as the kernel's own preparation would have."""
    tensors = {NAMES[part]: inbox.tensor(values) for part, values in parts.items()}
    for_marlin = isinstance(kernel, MarlinLinearKernel)
    if for_marlin:
        tensors.setdefault("qzeros", torch.empty(0, dtype=torch.int32, device=inbox.device))

    def install(layer: Any) -> None:
        for name, tensor in tensors.items():
            inbox.install(name, tensor)
        if for_marlin and getattr(layer, "bias", None) is not None:
            inbox.install("bias", marlin_bias(layer.bias.data, tensors["scales"].shape[1]))

    return install


def marlin_bias(bias: Any, padded_outputs: int) -> Any:
    return marlin_permute_bias(torch.nn.functional.pad(bias, (0, padded_outputs - bias.shape[-1])))


def stage_plain(inbox: Inbox, kernel: Any, shard: Layer, spec: Spec) -> Install:
    """Move the shard to the device. The result has the kernel repack it.

    vLLM's kernels expect a symmetric layer as its GPTQ loader leaves it, and an asymmetric one as its
    compressed-tensors loader does: transposed, with true zero points.
    """
    parts = gptq.codec_for("v2").pack(shard, spec)
    inputs, outputs = (0, 1) if spec.symmetric else (1, 0)
    parameters = {}
    for part in ("codes", "scales") if spec.symmetric else NAMES:
        data = inbox.tensor(parts[part] if spec.symmetric else parts[part].T)
        common = {"data": data, "input_dim": inputs, "output_dim": outputs, "weight_loader": None}
        if part == "scales":
            parameters[part] = GroupQuantScaleParameter(**common)
        else:
            along = inputs if part == "codes" else outputs
            parameters[part] = PackedvLLMParameter(packed_dim=along, packed_factor=32 // spec.bits, **common)

    def install(layer: Any) -> None:
        for part, parameter in parameters.items():
            layer.register_parameter(NAMES[part], parameter)
        kernel.process_weights_after_loading(layer)

    return install
