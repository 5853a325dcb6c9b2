"""What SGLang refuses or misreads in one layer, by the kernel that it gets."""

import math
from collections.abc import Iterator

from gptqkit.formats.dtypes import BFLOAT16
from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.kernels.linear import MARLIN_TILE_INPUTS, MARLIN_TILE_OUTPUTS
from gptqkit.formats.kernels.reasons import SpecCheck, joined
from gptqkit.formats.layouts.awq import AWQ
from gptqkit.formats.layouts.compressed_tensors import COMPRESSED_TENSORS
from gptqkit.formats.layouts.exllama import kernel_finds_groups
from gptqkit.formats.layouts.gptq import GPTQ, GPTQ_V2
from gptqkit.formats.rule import Rule
from gptqkit.validators.engines.objections import (
    Objection,
    check_exllama_overflow,
    check_unwrapped_zeros,
    check_words,
    has_all_ones_zeros,
    misread_zero_format,
    refused,
    refused_for,
    unknown,
    wrong,
)
from gptqkit.validators.engines.rules import (
    ACT_ORDER_UNSUPPORTED,
    ENGINE_CANNOT_LOAD,
    ENGINE_DEFECT,
    SCHEME_UNSUPPORTED,
    TP_MISALIGNED,
)
from gptqkit.validators.engines.sglang.layer import SglangLayer

_AWQ_CAPABILITY = 75
_EXLLAMA_ROWS = 32  # the kernel reads so many at a time
_TRITON_EXPERT_GROUP = 32  # the smallest to which the kernel splits groups


def check_layer(layer: SglangLayer) -> Iterator[Objection]:
    """Follow a layer through the engine, as far as it gets."""
    yield from check_words(layer.spec)
    kernel = layer.kernel
    if kernel is None:
        yield _no_kernel(layer)
        return
    yield from list(_check_split(layer)) or _CHECKS[kernel](layer)
    if layer.needs_float16 or layer.profile.model.dtype != BFLOAT16:
        yield from layer.profile.check_float16(layer.spec)


def _no_kernel(layer: SglangLayer) -> Objection:
    reasons = layer.marlin_refusals
    if layer.is_fused_expert and layer.profile.layout is AWQ:
        reason = f"SGLang loads AWQ experts only with the Marlin kernel, for which {joined(reasons)}"
        return refused(SCHEME_UNSUPPORTED, reason, "awq/awq.py", limit=reasons[0].limit)
    reason = f"SGLang's only kernel for the layer is Marlin, for which {joined(reasons)}"
    source = "compressed_tensors.py" if layer.profile.layout is COMPRESSED_TENSORS else "gptq/gptq.py"
    return refused(SCHEME_UNSUPPORTED, reason, source, limit=reasons[0].limit)


def _check_split(layer: SglangLayer) -> Iterator[Objection]:
    """Require that a rank's share is whole packed words."""
    step = math.lcm(32, layer.spec.bits) // layer.spec.bits
    for side, size in (("inputs", layer.rank_inputs), ("outputs", layer.rank_outputs)):
        if size % step:
            share = f"{size:g} {side}{layer.profile.target.on_each_rank}"
            reason = f"a layer has {share}, and SGLang needs a multiple of {step} to fill whole packed words"
            yield refused(_size_rule(layer), reason, "linear.py")


def _size_rule(layer: SglangLayer) -> Rule:
    """The rule for a size that does not fit. With several ranks, another number of them may help."""
    return TP_MISALIGNED if layer.profile.target.tp > 1 else SCHEME_UNSUPPORTED


def _check_whole_groups(layer: SglangLayer, source: str) -> Iterator[Objection]:
    if partial := layer.profile.refuse_partial_group(layer.name, layer.spec, source):
        yield partial


# Linear layers


def _check_marlin(layer: SglangLayer) -> Iterator[Objection]:
    source = "marlin_utils.py"
    if partial := layer.profile.refuse_partial_group(layer.name, layer.spec, source):
        yield partial
    elif not layer.fits_marlin_tiles:
        share = f"{layer.rank_inputs:g} x {layer.fused_rank_outputs:g}{layer.profile.target.on_each_rank}"
        tile = f"{MARLIN_TILE_INPUTS} x {MARLIN_TILE_OUTPUTS}"
        reason = f"SGLang's Marlin kernel needs whole tiles of {tile}, but a layer is {share}"
        yield refused(_size_rule(layer), reason, source)


def _check_awq(layer: SglangLayer) -> Iterator[Objection]:
    source = "awq_linear.py"
    gpu = layer.profile.target.gpu
    if not gpu.rocm and gpu.capability < _AWQ_CAPABILITY:
        yield refused(ENGINE_CANNOT_LOAD, f"SGLang has no AWQ kernel for {gpu.name}", "awq/awq.py")
    check = SpecCheck(layer.spec).bits(4)
    if gpu.rocm and layer.spec.groups > 1:
        check.group_size(32, 64, 128)
    check.stated_groups()
    yield from refused_for(check.reasons, "SGLang's plain AWQ kernel", source)
    yield from _check_whole_groups(layer, source)


def _check_triton(layer: SglangLayer) -> Iterator[Objection]:
    source = "gptq_triton_kernels.py"
    spec = layer.spec
    profile = layer.profile
    if spec.act_order:
        yield refused(ACT_ORDER_UNSUPPORTED, "SGLang has no act-order (`desc_act`) on ROCm", source)
    check = SpecCheck(spec).bits(4).group_size(-1, 32, 64, 128, 256)
    yield from refused_for(check.reasons, "SGLang's ROCm kernel", source)
    yield from _check_whole_groups(layer, "gptq_linear.py")
    yield from _check_zero_format(layer, source)
    if profile.layout is GPTQ and has_all_ones_zeros(spec) and profile.model.zero_rule != "wrap":
        reason = "SGLang reads an all-ones zero point as 0, which is not how the checkpoint's producer wrote them"
        yield wrong(SCHEME_UNSUPPORTED, reason, source)


def _check_zero_format(layer: SglangLayer, source: str) -> Iterator[Objection]:
    """For a kernel that tells v2 zero points from v1 by `checkpoint_format` alone."""
    profile = layer.profile
    if profile.layout is not profile.model.layout:
        return  # a plan writes a true label
    declared_v2 = profile.summary.written_settings.get("checkpoint_format") == "gptq_v2"
    if declared_v2 != (profile.layout is GPTQ_V2):
        yield misread_zero_format("SGLang, going by `checkpoint_format`,", source, stored_v2=not declared_v2)


def _check_exllama(layer: SglangLayer) -> Iterator[Objection]:
    source = "gptq.py"
    spec = layer.spec
    profile = layer.profile
    if profile.target.gpu.rocm:
        yield unknown("gptqkit does not know whether SGLang's exllama kernel is built for ROCm", source)
    yield from _check_whole_groups(layer, source)
    if layer.rank_inputs % _EXLLAMA_ROWS or (spec.groups > 1 and not kernel_finds_groups(spec.group_size)):
        reason = f"SGLang's exllama kernel misreads {layer.rank_inputs:g} inputs with group size {spec.group_size}"
        yield wrong(SCHEME_UNSUPPORTED, reason, "q_gemm.cu")
    if profile.layout is GPTQ_V2:
        yield misread_zero_format("SGLang", source, stored_v2=True)
    else:
        yield from check_unwrapped_zeros(spec, "q_gemm.cu")
    yield from check_exllama_overflow(spec, profile.exllama_tokens)


# Experts


def _check_marlin_expert(layer: SglangLayer) -> Iterator[Objection]:
    spec = layer.spec
    channels = layer.expert_channels
    experts = f"experts of {layer.expert_sizes} with group size {spec.group_size}"
    if not layer.fits_marlin_experts:
        reason = f"SGLang's Marlin kernel needs whole tiles and groups, which {experts} are not"
        yield refused(_size_rule(layer), reason, "gptq_moe.py")
    elif channels == spec.group_size < layer.hidden_size and layer.profile.layout is not COMPRESSED_TENSORS:
        reason = f"SGLang permutes the scales wrongly for {experts}"
        yield wrong(ENGINE_DEFECT, reason, "gptq_kernels.py, awq_kernels.py")
    if layer.profile.layout.is_gptq and layer.features.missizes_expert_scales:
        yield from _check_split_expert_scales(layer)


def _check_split_expert_scales(layer: SglangLayer) -> Iterator[Objection]:
    """For releases that give a rank all of down_proj's scales where it needs its share, and the reverse."""
    if layer.rank_inputs != layer.spec.inputs and layer.spec.group_size != -1:
        reason = "SGLang 0.5 gives the scales the wrong size when ranks split a GPTQ expert, and fails or misreads"
        yield refused(TP_MISALIGNED, reason, "gptq_moe.py")


def _check_triton_expert(layer: SglangLayer) -> Iterator[Objection]:
    source = "moe_wna16.py"
    spec = layer.spec
    layout = layer.profile.layout
    check = SpecCheck(spec).bits(4, 8).whole_groups()
    check.stated_groups()
    step = min(spec.group_size, _TRITON_EXPERT_GROUP)
    if layout is COMPRESSED_TENSORS:
        # This way to the kernel hands it no zero points, and splits no groups.
        source = "compressed_tensors_wNa16_moe.py"
        check.bits(4).symmetric()
        step = spec.group_size
    yield from refused_for(check.reasons, "SGLang's Triton expert kernel", source)
    if spec.act_order:
        yield refused(ACT_ORDER_UNSUPPORTED, "SGLang's Triton expert kernel has no act-order", source)
    if step > 0 and layer.expert_channels % step:
        reason = f"the experts are {layer.expert_sizes}, and SGLang needs their channels to be a multiple of {step}"
        yield refused(_size_rule(layer), reason, source)
    if layout is GPTQ_V2 and not spec.symmetric:
        yield wrong(SCHEME_UNSUPPORTED, "SGLang reads the experts' v2 zero points as v1", source)
    elif layout is GPTQ:
        yield from check_unwrapped_zeros(spec, source)


_CHECKS = {
    Kernel.MARLIN: _check_marlin,
    Kernel.AWQ: _check_awq,
    Kernel.TRITON_GPTQ: _check_triton,
    Kernel.EXLLAMA: _check_exllama,
    Kernel.MARLIN_MOE: _check_marlin_expert,
    Kernel.TRITON_MOE: _check_triton_expert,
}
