"""What vLLM refuses or misreads in one layer: first by its settings and its sizes, then by the kernel that it gets."""

import math
from collections.abc import Iterator

from gptqkit.formats.dtypes import BFLOAT16
from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.kernels.linear import (
    EXLLAMA_CAPABILITY,
    MARLIN_CAPABILITY,
    MARLIN_GROUP_SIZES,
    MARLIN_TILE_INPUTS,
    MARLIN_TILE_OUTPUTS,
)
from gptqkit.formats.kernels.reasons import Limit, Reason, SpecCheck
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.awq import AWQ
from gptqkit.formats.layouts.base import QuantMethod
from gptqkit.formats.layouts.compressed_tensors import COMPRESSED_TENSORS
from gptqkit.formats.layouts.exllama import kernel_finds_groups
from gptqkit.formats.layouts.gptq import GPTQ, GPTQ_V2
from gptqkit.formats.rule import Rule
from gptqkit.validators.engines.objections import (
    Objection,
    caution,
    check_exllama_overflow,
    check_unwrapped_zeros,
    check_words,
    refused,
    refused_for,
    wrong,
)
from gptqkit.validators.engines.rules import (
    ACT_ORDER_UNSUPPORTED,
    ENGINE_CANNOT_LOAD,
    ENGINE_DEFECT,
    ENGINE_SUSPECT,
    SCHEME_UNSUPPORTED,
    TP_MISALIGNED,
)
from gptqkit.validators.engines.vllm.layer import VllmLayer

_KERNELS = "mixed_precision/"
_ORIGINAL_MARLIN_CAPABILITY = 80
_EXLLAMA_ROWS = 32  # the kernel reads so many at a time
_TRITON_EXPERT_GROUP = 32  # the smallest to which the kernel splits groups


def check_layer(layer: VllmLayer) -> Iterator[Objection]:
    """Follow a layer through the engine, as far as it gets."""
    yield from check_words(layer.spec)
    before_any_kernel = list(_check_settings(layer)) or list(_check_split(layer))
    if before_any_kernel:
        yield from before_any_kernel
    elif layer.is_expert:
        yield from _check_expert(layer)
    elif layer.profile.layout.method is QuantMethod.MARLIN:
        yield from _check_original_marlin(layer)
    elif layer.goes_to_gptq_method:
        yield from _check_gptq_method(layer)
    else:
        yield from _check_chosen_kernel(layer)


# Before any kernel


def _check_settings(layer: VllmLayer) -> Iterator[Objection]:
    """What it refuses on reading the config."""
    if layer.spec.act_order and not layer.features.act_order:
        yield refused(ACT_ORDER_UNSUPPORTED, "it dropped act-order (`desc_act`) in 0.30", "PR 54809")
    yield from refused_for(_scheme_refusals(layer), "it does not take this layer", "auto_gptq.py")
    gpu = layer.profile.target.gpu
    needed = EXLLAMA_CAPABILITY if layer.goes_to_gptq_method else MARLIN_CAPABILITY
    if not gpu.rocm and gpu.capability < needed:
        yield refused(ENGINE_CANNOT_LOAD, f"it has no kernel for this layout on {gpu.name}", "marlin_utils.py")


def _scheme_refusals(layer: VllmLayer) -> list[Reason]:
    """Why the layout's quantization method declines these bits, groups or zero points."""
    spec = layer.spec
    layout = layer.profile.layout
    check = SpecCheck(spec)
    if layout.is_gptq and not layer.features.gptq_method:
        check.bits(4, 8).symmetric().group_size(*MARLIN_GROUP_SIZES)
    elif layout is AWQ and layer.profile.target.gpu.rocm and spec.groups > 1 and not layer.is_expert:
        check.group_size(32, 64, 128)
    elif layout is COMPRESSED_TENSORS:
        check.bits(4, 8)
        if not layer.features.compressed_tensors_zeros:
            check.symmetric()
    return check.reasons


def _check_split(layer: VllmLayer) -> Iterator[Objection]:
    """Require that a rank's share is whole packed words."""
    step = math.lcm(32, layer.spec.bits) // layer.spec.bits
    for side, size in (("inputs", layer.rank_inputs), ("outputs", layer.rank_outputs)):
        if size % step:
            yield refused(_size_rule(layer), f"a rank's {size:g} {side} do not fill whole packed words", "linear.py")


def _size_rule(layer: VllmLayer) -> Rule:
    """The rule for a size that does not fit. With several ranks, another number of them may help."""
    return TP_MISALIGNED if layer.profile.target.tp > 1 else SCHEME_UNSUPPORTED


# Marlin's `B` and `s`


def _check_original_marlin(layer: VllmLayer) -> Iterator[Objection]:
    spec = layer.spec
    inputs = layer.rank_inputs
    outputs = layer.rank_outputs
    # The kernel would take a rank's single group for the whole layer's, whose scales have another order.
    one_group_left = inputs == spec.group_size and inputs != spec.inputs
    if layer.profile.target.gpu.capability < _ORIGINAL_MARLIN_CAPABILITY or spec.group_size not in (-1, 128):
        yield refused(ENGINE_CANNOT_LOAD, "`B` and `s` need sm80 or later, and group size -1 or 128", "marlin.py")
    elif inputs % MARLIN_TILE_INPUTS or outputs % MARLIN_TILE_OUTPUTS or one_group_left:
        reason = f"a rank's {inputs:g} x {outputs:g} cannot be cut from Marlin's tiles"
        yield refused(TP_MISALIGNED, reason, "marlin.py")
    yield from layer.profile.check_float16(spec)


# The separate `gptq` method, on the exllama kernel


def _check_gptq_method(layer: VllmLayer) -> Iterator[Objection]:
    profile = layer.profile
    spec = layer.spec
    if partial := profile.refuse_partial_group(layer.name, spec, "gptq.py"):
        yield partial._replace(reason=f'{partial.reason} ("input size is not aligned")')
    else:
        yield from _check_exllama_groups(layer.rank_inputs, spec)
    if spec.act_order and layer.rank_inputs != spec.inputs and profile.target.gpu.rocm and spec.bits in (4, 8):
        reason = "on ROCm, its kernel for an act-order layer split across ranks truncates partial sums"
        yield wrong(ACT_ORDER_UNSUPPORTED, reason, "q_gemm.cu, issue 7374")
    yield from _check_zero_format(layer)
    yield from profile.check_float16(spec)
    yield from check_exllama_overflow(spec, profile.exllama_tokens)


def _check_zero_format(layer: VllmLayer) -> Iterator[Objection]:
    """Require that it reads the zero points as they are stored, v1 or v2."""
    profile = layer.profile
    stored_v2 = profile.layout is GPTQ_V2
    declared_v2 = stored_v2  # as in any config that a plan writes
    if profile.layout is profile.model.layout:
        declared_v2 = profile.model.quantization.format == "gptq_v2"
    read_as_v2 = declared_v2 and layer.features.honours_v2
    if stored_v2 != read_as_v2:
        reading = "v2" if read_as_v2 else "v1"
        reason = f"it reads these zero points as {reading}, so every weight is one step off"
        yield wrong(SCHEME_UNSUPPORTED, reason, "gptq.py")
    elif not stored_v2:
        yield from check_unwrapped_zeros(layer.spec, "q_gemm.cu")


def _check_exllama_groups(inputs: float, spec: Spec) -> Iterator[Objection]:
    if inputs % _EXLLAMA_ROWS or (spec.groups > 1 and not kernel_finds_groups(spec.group_size)):
        reason = f"its exllama kernel misreads groups of {spec.group_size} in {inputs:g} inputs"
        yield wrong(SCHEME_UNSUPPORTED, reason, "q_gemm.cu")


# The mixed-precision kernels


def _check_chosen_kernel(layer: VllmLayer) -> Iterator[Objection]:
    profile = layer.profile
    spec = layer.spec
    kernel = profile.kernel(layer.name, spec)
    if partial := profile.refuse_partial_group(layer.name, spec, _KERNELS):
        if kernel and profile.layout.is_gptq and spec.group_size < spec.inputs and not spec.act_order:
            yield wrong(partial.rule, f"{partial.reason}, and its {kernel.value} kernel does not notice", _KERNELS)
        else:
            yield partial
    elif kernel is None:
        yield _no_kernel(layer)
    elif kernel is Kernel.EXLLAMA:
        yield from _check_exllama_groups(layer.on_rank.inputs, spec)
        yield from check_exllama_overflow(spec, profile.exllama_tokens)
    elif kernel is Kernel.RDNA_HYBRID and profile.layout.is_gptq and layer.features.hands_hybrid_kernel_zeros:
        reason = "it hands this kernel GPTQ's unused `qzeros`, in a shape that the kernel's source rejects"
        yield caution(ENGINE_SUSPECT, reason, "rdna_hybrid_w4a16.py")
    if not spec.scales_fit_fp16 and profile.model.dtype != BFLOAT16:
        yield from profile.check_float16(spec)


def _no_kernel(layer: VllmLayer) -> Objection:
    spec = layer.spec
    share = layer.on_rank
    gpu = layer.profile.target.gpu
    if spec.act_order and share.inputs != spec.inputs and gpu.rocm:
        return refused(ACT_ORDER_UNSUPPORTED, "no ROCm kernel takes an act-order layer split across ranks", _KERNELS)
    form = f"{share.inputs} x {share.outputs}, {spec.bits} bits, group size {spec.group_size}"
    return refused(_size_rule(layer), f"no kernel on {gpu.name} takes a layer of {form}", _KERNELS)


# Experts


def _check_expert(layer: VllmLayer) -> Iterator[Objection]:
    kernel = layer.kernel
    if kernel is Kernel.MARLIN_MOE:
        yield from _check_marlin_expert(layer)
    elif kernel is Kernel.TRITON_MOE:
        yield from _check_triton_expert(layer)
    elif kernel is Kernel.EXLLAMA:
        yield from _check_gptq_method(layer)
    else:
        yield refused(SCHEME_UNSUPPORTED, "it has no kernel for these experts", "gptq_marlin.py")


def _check_marlin_expert(layer: VllmLayer) -> Iterator[Objection]:
    channels = layer.expert_channels
    if channels == layer.spec.group_size and channels < layer.hidden_size:
        reason = f"with {channels} expert channels a rank, equal to the group size, it permutes the scales wrongly"
        yield wrong(ENGINE_DEFECT, reason, "int_wna16.py, PR 50196")


def _check_triton_expert(layer: VllmLayer) -> Iterator[Objection]:
    source = "moe_wna16.py"
    spec = layer.spec
    layout = layer.profile.layout
    channels = layer.expert_channels
    check = SpecCheck(spec).bits(4, 8).whole_groups()
    check.require(spec.group_size != -1, "its group size is -1", Limit.GROUP_SIZE)
    yield from refused_for(check.reasons, "its Triton expert kernel fails here", source)
    if spec.act_order:
        yield refused(ACT_ORDER_UNSUPPORTED, "its Triton expert kernel has no act-order", source)
    if spec.group_size > 0 and channels % min(spec.group_size, _TRITON_EXPERT_GROUP):
        reason = f"a rank's {channels} expert channels are no multiple of {_TRITON_EXPERT_GROUP}"
        yield refused(TP_MISALIGNED, reason, source)
    if layout is GPTQ_V2 and not spec.symmetric:
        yield wrong(SCHEME_UNSUPPORTED, "it reads the experts' zero points as v1", source)
    elif layout is GPTQ:
        yield from check_unwrapped_zeros(spec, source)
