"""What each of vLLM's mixed-precision kernels takes, and its choice among them. Read in 0.29 and 0.35."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from gptqkit.formats.kernels.gpu import Gpu
from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.kernels.reasons import Limit, Reason, SpecCheck
from gptqkit.formats.layer import Spec

MARLIN_GROUP_SIZES = (-1, 32, 64, 128)
MARLIN_CAPABILITY = 75
MARLIN_TILE_INPUTS = 128
MARLIN_TILE_OUTPUTS = 64
EXLLAMA_CAPABILITY = 60
_MACHETE_CAPABILITY = 90

# Best first.
_ON_CUDA = (Kernel.MACHETE, Kernel.MARLIN, Kernel.EXLLAMA, Kernel.TRITON_W4A16)
_ON_ROCM = (Kernel.RDNA3, Kernel.RDNA_HYBRID, Kernel.TRITON_W4A16, Kernel.EXLLAMA)


class RankLayer(NamedTuple):
    """One rank's share of a fused layer, as a kernel is asked about it."""

    spec: Spec  # of a whole stored module
    inputs: int
    outputs: int
    float16: bool  # the engine computes in float16
    pads_tiles: bool  # the engine pads a layer to Marlin's tiles


@lru_cache(maxsize=4096)
def choose_kernel(layer: RankLayer, gpu: Gpu) -> Kernel | None:
    """The first kernel that runs on this GPU and takes the layer."""
    for kernel in _ON_ROCM if gpu.rocm else _ON_CUDA:
        if not refusals(kernel, layer, gpu):
            return kernel
    return None


def refusals(kernel: Kernel, layer: RankLayer, gpu: Gpu) -> list[Reason]:
    """Every reason why a mixed-precision kernel declines the layer on this GPU."""
    check = SpecCheck(layer.spec).require(runs_on(kernel, layer.spec, gpu), f"the kernel does not run it on {gpu.name}")
    return check.reasons + _LAYER_REFUSALS[kernel](layer)


def runs_on(kernel: Kernel, spec: Spec, gpu: Gpu) -> bool:
    """Whether this GPU has a mixed-precision kernel, for such a layer."""
    match kernel:
        case Kernel.MACHETE:
            return gpu.capability == _MACHETE_CAPABILITY
        case Kernel.MARLIN:
            return gpu.capability >= MARLIN_CAPABILITY
        case Kernel.RDNA3:
            return gpu.name == "gfx1100"
        case Kernel.RDNA_HYBRID:
            return gpu.name.startswith(("gfx11", "gfx12")) and gpu.name != "gfx1250"
        case Kernel.TRITON_W4A16:
            return gpu.rocm or (spec.bits == 4 and spec.group_size != 16)
        case _:
            return True


def marlin_takes_zeros(spec: Spec) -> bool:
    """Marlin, and the Triton kernel likewise, has zero points only at 4 bits."""
    return spec.symmetric or spec.bits == 4


def _machete(layer: RankLayer) -> list[Reason]:
    check = SpecCheck(layer.spec).group_size(-1, 64, 128)
    return [*check.reasons, *_multiples(layer, inputs=64, outputs=128), *_order_is_whole(layer)]


def _marlin(layer: RankLayer) -> list[Reason]:
    spec = layer.spec
    reasons = SpecCheck(spec).group_size(*MARLIN_GROUP_SIZES).reasons + _zeros_at_four_bits(spec)
    if spec.group_size < spec.inputs:
        reasons += _whole_groups_on_rank(layer)
    # Padding would disturb the order of the rows.
    if spec.act_order or not layer.pads_tiles:
        reasons += _multiples(layer, inputs=MARLIN_TILE_INPUTS, outputs=MARLIN_TILE_OUTPUTS)
    return reasons


def _rdna3(layer: RankLayer) -> list[Reason]:
    check = SpecCheck(layer.spec).bits(4).symmetric()
    return [*check.reasons, *_stated_groups(layer.spec), *_multiples(layer, outputs=8), *_order_is_whole(layer)]


def _rdna_hybrid(layer: RankLayer) -> list[Reason]:
    check = SpecCheck(layer.spec).bits(4).group_size(32, 64, 128).in_order()
    return check.reasons + _whole_groups_on_rank(layer)


def _exllama(layer: RankLayer) -> list[Reason]:
    spec = layer.spec
    check = SpecCheck(spec).symmetric().require(layer.float16, "the model is not in float16", Limit.SCALE_DTYPE)
    whole_words = _multiples(layer, outputs=32 // spec.bits)
    return [*check.reasons, *_stated_groups(spec), *whole_words, *_order_is_whole(layer)]


def _triton(layer: RankLayer) -> list[Reason]:
    spec = layer.spec
    check = SpecCheck(spec).in_order()
    if spec.group_size != spec.inputs:
        check.group_size(-1, 16, 32, 64, 128, 256)
    whole_words = _multiples(layer, outputs=32 // spec.bits)
    return [*check.reasons, *_zeros_at_four_bits(spec), *_whole_groups_on_rank(layer), *whole_words]


_LAYER_REFUSALS: dict[Kernel, Callable[[RankLayer], list[Reason]]] = {
    Kernel.MACHETE: _machete,
    Kernel.MARLIN: _marlin,
    Kernel.RDNA3: _rdna3,
    Kernel.RDNA_HYBRID: _rdna_hybrid,
    Kernel.EXLLAMA: _exllama,
    Kernel.TRITON_W4A16: _triton,
}


# Requirements that several kernels have


def _multiples(layer: RankLayer, inputs: int = 1, outputs: int = 1) -> list[Reason]:
    """Require that the rank's sizes are multiples of these."""
    on_rank = layer.spec._replace(inputs=layer.inputs, outputs=layer.outputs)
    return SpecCheck(on_rank).multiples(inputs, outputs).reasons


def _zeros_at_four_bits(spec: Spec) -> list[Reason]:
    text = "it is asymmetric, and the kernel has zero points only at 4 bits"
    return SpecCheck(spec).require(marlin_takes_zeros(spec), text, Limit.ASYMMETRIC).reasons


def _stated_groups(spec: Spec) -> list[Reason]:
    """Require a group size other than -1, which divides the whole module's inputs."""
    if spec.group_size == -1:
        return [Reason(Limit.GROUP_SIZE, "its group size is -1")]
    if spec.short_last_group:
        return [Reason(Limit.SHORT_LAST_GROUP, f"its {spec.inputs} inputs are not whole groups of {spec.group_size}")]
    return []


def _whole_groups_on_rank(layer: RankLayer) -> list[Reason]:
    size = layer.spec.group_size
    if size == -1 or layer.inputs % size == 0:
        return []
    limit = Limit.SHORT_LAST_GROUP if layer.inputs == layer.spec.inputs else Limit.CUT_BY_RANKS
    return [Reason(limit, f"a rank's {layer.inputs} inputs are not whole groups of {size}")]


def _order_is_whole(layer: RankLayer) -> list[Reason]:
    """Require that one rank has all the inputs of an act-order layer."""
    if layer.spec.act_order and layer.inputs != layer.spec.inputs:
        return [Reason(Limit.ACT_ORDER, "its rows are in act-order, and split across ranks")]
    return []
