"""Predict the kernel that our plugin gives a layer. Where the plugin asks vLLM, this asks formats/kernels/linear.py."""

from gptqkit.formats.architectures import roles
from gptqkit.formats.kernels import plugin
from gptqkit.formats.kernels.gpu import Gpu
from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.kernels.linear import MARLIN_GROUP_SIZES, RankLayer, choose_kernel, runs_on
from gptqkit.formats.layouts.codec import Codec
from gptqkit.validators.engines.vllm.layer import VllmLayer

_FOLLOWED_IN_FUSED_LAYER = ("q_proj", "k_proj", "gate_proj", "q_a_proj", "in_proj_qkv", "in_proj_b")


def plugin_kernel(layer: VllmLayer, float16: bool) -> Kernel | None:
    """The kernel for a layer of a checkpoint that the plugin claims."""
    codec = layer.profile.layout.codec(layer.name, layer.spec)
    if layer.is_expert:
        return _expert_kernel(layer, codec)
    # The plugin sorts the rows, so no kernel sees act-order.
    share = layer.on_rank._replace(spec=layer.spec._replace(act_order=False), float16=float16)
    gpu = layer.profile.target.gpu
    own = plugin.OWN_KERNELS.get(codec)
    if own and _can_slice(layer, own) and _runs_own_layout(own.kernel, share, gpu):
        return own.kernel
    return _kernel_once_unpacked(share, gpu)


def _can_slice(layer: VllmLayer, own: plugin.OwnKernel) -> bool:
    """Whether a rank's share can be cut from the packed tensors, and joined with the rest of its fused layer."""
    spec = layer.spec
    if layer.profile.cuts_group(layer.name, spec):
        return False
    if layer.rank_inputs != spec.inputs and layer.on_rank.inputs % own.input_step:
        return False
    ends_fused_layer = layer.rank_outputs == spec.outputs and roles.leaf(layer.name) not in _FOLLOWED_IN_FUSED_LAYER
    return ends_fused_layer or layer.rank_outputs % own.output_step(spec.bits) == 0


def _runs_own_layout(kernel: Kernel, share: RankLayer, gpu: Gpu) -> bool:
    """Whether a kernel runs here, on a layer that its own layout could hold."""
    if kernel is Kernel.EXLLAMA:
        return share.float16 and share.spec.bits >= 4 and plugin.exllama_reads(share.spec, share.inputs)
    return runs_on(kernel, share.spec, gpu)


def _kernel_once_unpacked(share: RankLayer, gpu: Gpu) -> Kernel | None:
    """vLLM's choice once the layer is plain and in order, with its groups split and its codes widened to suit."""
    group_size = plugin.split_group_size(share.spec, share.inputs)
    if group_size is None or not plugin.fills_words(share.spec.bits, share.inputs, share.outputs):
        return None
    spec = share.spec._replace(group_size=group_size)
    if plugin.needs_exllama(spec):
        readable = plugin.exllama_reads(spec._replace(inputs=share.inputs), share.inputs) and not spec.zero_at_floor
        return Kernel.EXLLAMA if share.float16 and readable else None
    for coding in plugin.codings(spec):
        if kernel := choose_kernel(share._replace(spec=coding), gpu):
            return kernel
    return None


def _expert_kernel(layer: VllmLayer, codec: Codec) -> Kernel | None:
    spec = layer.spec
    if plugin.expert_coding(spec).zero_past_top:
        return None
    stored_for_triton = plugin.kernel_for(codec) is Kernel.TRITON_MOE
    if plugin.tries_marlin_experts(spec, stored_for_triton) and _marlin_takes_experts(layer):
        return Kernel.MARLIN_MOE
    if plugin.triton_expert_group_size(spec.group_size, layer.hidden_size, layer.expert_channels, stored_for_triton):
        return Kernel.TRITON_MOE
    return None


def _marlin_takes_experts(layer: VllmLayer) -> bool:
    runs_here = runs_on(Kernel.MARLIN, layer.spec, layer.profile.target.gpu)
    return runs_here and layer.spec.group_size in MARLIN_GROUP_SIZES and layer.fits_marlin_experts
