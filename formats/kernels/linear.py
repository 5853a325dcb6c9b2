"""What each of vLLM's mixed-precision kernels takes, and its choice among them."""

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
_HOPPER = 90
_AMPERE_AND_ADA = range(80, _HOPPER)
_HUMMING_CAPABILITY = 75


class KernelSet(NamedTuple):
    """The kernels of one release, best first, and those of their limits that have changed. The defaults are 0.35's."""

    on_cuda: tuple[Kernel, ...] = (Kernel.MACHETE, Kernel.MARLIN, Kernel.EXLLAMA, Kernel.TRITON_W4A16)
    on_rocm: tuple[Kernel, ...] = (Kernel.RDNA3, Kernel.RDNA_HYBRID, Kernel.TRITON_W4A16, Kernel.EXLLAMA)
    knows_platforms: bool = True  # else any GPU that reports a high enough capability gets Machete or Marlin
    machete_group_sizes: tuple[int, ...] = (-1, 64, 128)
    machete_zeros: bool = True
    marlin_capability: int = MARLIN_CAPABILITY
    marlin_zero_bits: tuple[int, ...] = (4,)  # the widths at which it takes zero points
    triton_bits: tuple[int, ...] = (4, 8)
    triton_group_sizes: tuple[int, ...] = (-1, 16, 32, 64, 128, 256)
    conch_checks_order: bool = True
    conch_checks_groups: bool = True
    humming_zeros: bool = True


# Without Conch and Humming, which are packages of their own. Our plugin counts on neither.
BUILT_IN = KernelSet()


class RankLayer(NamedTuple):
    """One rank's share of a fused layer, as a kernel is asked about it."""

    spec: Spec  # of a whole stored module
    inputs: int
    outputs: int
    float16: bool  # the engine computes in float16
    pads_tiles: bool  # the engine pads a layer to Marlin's tiles


@lru_cache(maxsize=4096)
def choose_kernel(layer: RankLayer, gpu: Gpu, kernels: KernelSet = BUILT_IN) -> Kernel | None:
    """The first kernel that is offered on this GPU and takes the layer."""
    for kernel in kernels.on_rocm if gpu.rocm else kernels.on_cuda:
        is_offered = runs_on(kernel, layer.spec, gpu, kernels) or _is_offered_in_error(kernel, gpu, kernels)
        if is_offered and not _LAYER_REFUSALS[kernel](layer, kernels):
            return kernel
    return None


def refusals(kernel: Kernel, layer: RankLayer, gpu: Gpu, kernels: KernelSet = BUILT_IN) -> list[Reason]:
    """Every reason why a mixed-precision kernel declines the layer on this GPU."""
    runs_here = runs_on(kernel, layer.spec, gpu, kernels)
    check = SpecCheck(layer.spec).require(runs_here, f"the kernel does not run such a layer on {gpu.name}")
    return check.reasons + _LAYER_REFUSALS[kernel](layer, kernels)


def runs_on(kernel: Kernel, spec: Spec, gpu: Gpu, kernels: KernelSet = BUILT_IN) -> bool:
    """Whether this GPU has a mixed-precision kernel, for such a layer."""
    match kernel:
        case Kernel.MACHETE:
            return gpu.capability == _HOPPER
        case Kernel.MARLIN:
            return gpu.capability >= kernels.marlin_capability
        case Kernel.ALLSPARK:
            return gpu.capability in _AMPERE_AND_ADA
        case Kernel.HUMMING:
            return gpu.capability >= _HUMMING_CAPABILITY
        case Kernel.CONCH:
            return gpu.rocm  # only the ROCm build requires its package
        case Kernel.RDNA3:
            return gpu.name == "gfx1100"
        case Kernel.RDNA_HYBRID:
            return gpu.name.startswith(("gfx11", "gfx12")) and gpu.name != "gfx1250"
        case Kernel.TRITON_W4A16:
            return gpu.rocm or (spec.bits == 4 and spec.group_size != 16)
        case _:
            return True


def _is_offered_in_error(kernel: Kernel, gpu: Gpu, kernels: KernelSet) -> bool:
    """Whether the GPU's reported capability gets it a kernel that was not built for it. ROCm reports 90 or more."""
    if kernels.knows_platforms:
        return False
    if kernel is Kernel.MACHETE:
        return gpu.rocm or gpu.capability > _HOPPER
    return kernel is Kernel.MARLIN and gpu.rocm


def marlin_takes_zeros(spec: Spec) -> bool:
    """Marlin, and the Triton kernel likewise, has zero points only at 4 bits."""
    return spec.symmetric or spec.bits == 4


def _machete(layer: RankLayer, kernels: KernelSet) -> list[Reason]:
    check = SpecCheck(layer.spec).bits(4, 8).group_size(*kernels.machete_group_sizes)
    if not kernels.machete_zeros:
        check.symmetric()
    return [*check.reasons, *_multiples(layer, inputs=64, outputs=128), *_order_is_whole(layer)]


def _marlin(layer: RankLayer, kernels: KernelSet) -> list[Reason]:
    spec = layer.spec
    reasons = SpecCheck(spec).bits(4, 8).group_size(*MARLIN_GROUP_SIZES).reasons
    reasons += _zeros_at(spec, kernels.marlin_zero_bits)
    if spec.group_size < spec.inputs:
        reasons += _whole_groups_on_rank(layer)
    # Padding would disturb the order of the rows.
    if spec.act_order or not layer.pads_tiles:
        reasons += _multiples(layer, inputs=MARLIN_TILE_INPUTS, outputs=MARLIN_TILE_OUTPUTS)
    return reasons


def _allspark(layer: RankLayer, _: KernelSet) -> list[Reason]:
    check = SpecCheck(layer.spec).bits(8).symmetric().group_size(-1).in_order()
    return check.reasons + _multiples(layer, inputs=16, outputs=16)


def _conch(layer: RankLayer, kernels: KernelSet) -> list[Reason]:
    check = SpecCheck(layer.spec).bits(4, 8).group_size(-1, 128)
    if kernels.conch_checks_order:
        check.in_order()
    if kernels.conch_checks_groups:
        return check.reasons + _whole_groups_on_rank(layer)
    return check.reasons


def _humming(layer: RankLayer, kernels: KernelSet) -> list[Reason]:
    """It looks at neither the sizes nor the groups."""
    check = SpecCheck(layer.spec).in_order()
    if not kernels.humming_zeros:
        check.symmetric()
    return check.reasons


def _rdna3(layer: RankLayer, _: KernelSet) -> list[Reason]:
    check = SpecCheck(layer.spec).bits(4).symmetric()
    return [*check.reasons, *_stated_groups(layer.spec), *_multiples(layer, outputs=8), *_order_is_whole(layer)]


def _rdna_hybrid(layer: RankLayer, _: KernelSet) -> list[Reason]:
    check = SpecCheck(layer.spec).bits(4).group_size(32, 64, 128).in_order()
    return check.reasons + _whole_groups_on_rank(layer)


def _exllama(layer: RankLayer, _: KernelSet) -> list[Reason]:
    spec = layer.spec
    check = SpecCheck(spec).bits(4, 8).symmetric()
    check.require(layer.float16, "the model must run in float16", Limit.SCALE_DTYPE)
    whole_words = _multiples(layer, outputs=32 // spec.bits)
    return [*check.reasons, *_stated_groups(spec), *whole_words, *_order_is_whole(layer)]


def _triton(layer: RankLayer, kernels: KernelSet) -> list[Reason]:
    spec = layer.spec
    check = SpecCheck(spec).bits(*kernels.triton_bits).in_order()
    if spec.group_size != spec.inputs:
        check.group_size(*kernels.triton_group_sizes)
    whole_words = _multiples(layer, outputs=32 // spec.bits)
    return [*check.reasons, *_zeros_at(spec, (4,)), *_whole_groups_on_rank(layer), *whole_words]


_LAYER_REFUSALS: dict[Kernel, Callable[[RankLayer, KernelSet], list[Reason]]] = {
    Kernel.MACHETE: _machete,
    Kernel.MARLIN: _marlin,
    Kernel.ALLSPARK: _allspark,
    Kernel.CONCH: _conch,
    Kernel.HUMMING: _humming,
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


def _zeros_at(spec: Spec, widths: tuple[int, ...]) -> list[Reason]:
    """Require a symmetric layer, unless it has one of the widths at which the kernel takes zero points."""
    text = f"the zero points must be symmetric at {spec.bits} bits, not asymmetric"
    return SpecCheck(spec).require(spec.symmetric or spec.bits in widths, text, Limit.ASYMMETRIC).reasons


def _stated_groups(spec: Spec) -> list[Reason]:
    """Require a group size other than -1, which divides the whole module's inputs."""
    if spec.group_size == -1:
        return SpecCheck(spec).stated_groups().reasons
    if spec.short_last_group:
        return [Reason(Limit.SHORT_LAST_GROUP, f"{spec.inputs} inputs are not whole groups of {spec.group_size}")]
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
        return [Reason(Limit.ACT_ORDER, "rows in act-order must not be split across ranks")]
    return []
