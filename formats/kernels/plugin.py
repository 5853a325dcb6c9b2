"""How our vLLM plugin brings a layer to a kernel. serving/ acts on these choices, and its profile predicts by them.

A layer in a kernel's own layout is sliced as it is, where that kernel runs. Any other is unpacked and sorted, its
groups are split and its codes widened to suit, and vLLM chooses the kernel.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gptqkit.formats.architectures import roles
from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.kernels.linear import marlin_takes_zeros
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts import exllama, marlin, rocm
from gptqkit.formats.layouts.codec import Codec
from gptqkit.formats.quantization_config import QuantizationConfig
from gptqkit.formats.transforms import widened_spec

# Modules

# vLLM reorders these modules' outputs as it loads them, in a way that is right only for a dense weight.
_DENSE_ONLY = {"bloom": "query_key_value", "llama4": "qkv_proj", "llama4_text": "qkv_proj"}
_PRODUCERS_WITH_ONE_READING = ("gptqmodel", "auto-round")


def must_stay_dense(model_type: str, fused_module: str) -> bool:
    """Whether vLLM would reorder this fused module's outputs wrongly if it were packed."""
    return roles.leaf(fused_module) == _DENSE_ONLY.get(model_type) and not fused_module.startswith("vision")


def reads_all_ones_zeros(quantization: QuantizationConfig) -> bool:
    """Whether the config says what a v1 zero point of all ones means. The plugin takes no flag to say so."""
    return quantization.producer.name in _PRODUCERS_WITH_ONE_READING


# Layers in a kernel's own layout


class OwnKernel(NamedTuple):
    """The kernel that reads a codec's bytes, and the multiples of inputs and outputs at which they come apart."""

    kernel: Kernel
    input_step: int
    tile_outputs: int | None = None  # None: whole words of zero points

    def output_step(self, bits: int) -> int:
        if self.tile_outputs:
            return self.tile_outputs
        return math.lcm(32, bits) // bits


_MARLIN = OwnKernel(Kernel.MARLIN, input_step=16, tile_outputs=64)
_MARLIN_EXPERTS = _MARLIN._replace(kernel=Kernel.MARLIN_MOE)
OWN_KERNELS: dict[Codec, OwnKernel] = {
    marlin.LINEAR: _MARLIN,
    marlin.ORIGINAL: _MARLIN,
    marlin.EXPERT_FEEDER: _MARLIN_EXPERTS,
    marlin.EXPERT_DOWN: _MARLIN_EXPERTS,
    exllama.CODEC: OwnKernel(Kernel.EXLLAMA, input_step=32),
    rocm.TRITON: OwnKernel(Kernel.TRITON_W4A16, input_step=8),
    rocm.MOE: OwnKernel(Kernel.TRITON_MOE, input_step=8),
    rocm.RDNA3: OwnKernel(Kernel.RDNA3, input_step=32),
    rocm.HYBRID: OwnKernel(Kernel.RDNA_HYBRID, input_step=32),
}


def kernel_for(codec: Codec | None) -> Kernel | None:
    """The kernel that reads this codec's bytes, if the plugin knows one."""
    if codec is None or codec not in OWN_KERNELS:
        return None
    return OWN_KERNELS[codec].kernel


def exllama_reads(spec: Spec, rank_inputs: int) -> bool:
    """Whether the exllama kernel finds the groups in a rank's rows. It never checks for itself."""
    return rank_inputs % OWN_KERNELS[exllama.CODEC].input_step == 0 and exllama.vllm_reads_groups(spec)


# Unpacked layers

_USUAL_GROUP_SIZES = (128, 64, 32)
_WIDTHS = (4, 8)


def rank_group_size(spec: Spec, rank_inputs: int) -> int:
    """A module's group size as one rank sees it: -1 where the rank has part of its only group."""
    if spec.groups == 1 and rank_inputs % spec.group_size:
        return -1
    return spec.group_size


def split_group_size(spec: Spec, rank_inputs: int) -> int | None:
    """The group size to which a rank's share of a linear layer is split, or None if no kernel takes any."""
    if rank_group_size(spec, rank_inputs) == -1:
        return -1
    size = _usual_group_size(spec.group_size, rank_inputs)
    if size is None and spec.groups == 1:
        return -1
    return size


def _usual_group_size(group_size: int, inputs: int) -> int | None:
    """The largest usual size that divides both the stored groups and these inputs."""
    common = inputs if group_size == -1 else math.gcd(group_size, inputs)
    return next((size for size in _USUAL_GROUP_SIZES if common % size == 0), None)


def fills_words(bits: int, rank_inputs: int, rank_outputs: int) -> bool:
    """Whether a rank's codes and zero points fill whole words. Fewer than 4 bits count as 4."""
    per_word = 32 // max(bits, min(_WIDTHS))
    return rank_inputs % 8 == 0 and rank_outputs % per_word == 0


def needs_exllama(spec: Spec) -> bool:
    """Eight bits cannot be widened, and only the exllama kernel takes their zero points."""
    return spec.bits == max(_WIDTHS) and not spec.symmetric


def codings(spec: Spec) -> Iterator[Spec]:
    """The forms in which a layer is offered to vLLM's kernels, narrowest first. Widening makes it symmetric."""
    for bits in _WIDTHS:
        if bits > spec.bits:
            yield widened_spec(spec, bits)
        elif bits == spec.bits and not spec.zero_past_top:
            yield spec


# Experts


def expert_coding(spec: Spec) -> Spec:
    """The form in which experts reach their kernel: as stored, or widened to the narrowest that any takes."""
    if spec.bits < min(_WIDTHS):
        return widened_spec(spec, min(_WIDTHS))
    return spec


def tries_marlin_experts(spec: Spec, stored_for_triton: bool) -> bool:
    """Whether Marlin's expert kernel is tried. Triton's takes experts stored for it, and those that Marlin will not."""
    return not stored_for_triton and marlin_takes_zeros(expert_coding(spec))


def triton_expert_group_size(group_size: int, hidden: int, rank_channels: int, stored_for_triton: bool) -> int | None:
    """The one group size that Triton's expert kernel gets for all projections, or None if none fits."""
    common = math.gcd(hidden, rank_channels)
    if stored_for_triton and common % group_size == 0:
        return group_size
    return _usual_group_size(group_size, common)
