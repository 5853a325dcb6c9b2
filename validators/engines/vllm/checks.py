"""What vLLM refuses or misreads in one layer: first by its settings and its sizes, then by the kernel that it gets."""

import math
from collections.abc import Iterator
from dataclasses import replace

from gptqkit.formats.architectures import roles
from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.kernels.linear import (
    EXLLAMA_CAPABILITY,
    MARLIN_CAPABILITY,
    MARLIN_GROUP_SIZES,
    MARLIN_TILE_INPUTS,
    MARLIN_TILE_OUTPUTS,
    choose_kernel,
    runs_on,
)
from gptqkit.formats.kernels.reasons import Limit, Reason, SpecCheck, scheme_in_words
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.awq import AWQ
from gptqkit.formats.layouts.base import QuantMethod
from gptqkit.formats.layouts.exllama import kernel_finds_groups
from gptqkit.formats.layouts.gptq import GPTQ_V2
from gptqkit.formats.rule import Rule
from gptqkit.validators.engines.objections import (
    Objection,
    caution,
    check_exllama_overflow,
    check_unwrapped_zeros,
    check_words,
    deciding,
    misread_zero_format,
    refused,
    refused_for,
    unknown,
    wrong,
)
from gptqkit.validators.engines.rules import (
    ACT_ORDER_UNSUPPORTED,
    ENGINE_CANNOT_LOAD,
    ENGINE_SUSPECT,
    SCHEME_UNSUPPORTED,
    TP_MISALIGNED,
)
from gptqkit.validators.engines.vllm.experts import check_expert
from gptqkit.validators.engines.vllm.humming import only_humming
from gptqkit.validators.engines.vllm.layer import USUAL_BITS, VllmLayer
from gptqkit.validators.engines.vllm.misreads import check_permuted_zeros

_KERNELS = "mixed_precision/"
_ORIGINAL_MARLIN_CAPABILITY = 80
_EXLLAMA_ROWS = 32  # the kernel reads so many at a time
_AWQ_CAPABILITY = 75
_AWQ_TILE_OUTPUTS = 64
_AWQ_GROUP_STEP = 32
_REPLICATED_LATENTS = ("q_a_proj", "kv_a_proj_with_mqa")


def check_layer(layer: VllmLayer) -> Iterator[Objection]:
    """Follow a layer through the engine, as far as it gets."""
    if layer.is_lone_expert:
        layer = replace(layer, split="none")
    yield from check_words(layer.spec)
    yield from check_permuted_zeros(layer.profile, layer.name, layer.spec)
    found = list(_follow(layer))
    yield from found
    if not any(objection.stops_serving for objection in found):
        yield from _check_unknown_split(layer)


def _follow(layer: VllmLayer) -> Iterator[Objection]:
    before_any_kernel = list(_check_settings(layer)) or list(_check_split(layer))
    if before_any_kernel:
        yield from before_any_kernel
    elif layer.is_expert and not layer.is_lone_expert:
        yield from check_expert(layer)
    elif layer.profile.layout.method is QuantMethod.MARLIN:
        yield from _check_original_marlin(layer)
    elif layer.goes_to_gptq_method:
        yield from _check_gptq_method(layer)
    else:
        yield from _check_chosen_kernel(layer)


def _check_unknown_split(layer: VllmLayer) -> Iterator[Objection]:
    """Doubt a module of an unlisted family that is sound when whole, if some way of splitting it would not be."""
    profile = layer.profile
    name = layer.name
    if profile.target.tp == 1 or profile.model.config.decoder_family.build or roles.split_of(name) != "none":
        return
    if layer.is_expert or roles.is_head(name) or roles.is_router(name) or roles.leaf(name) in _REPLICATED_LATENTS:
        return
    splits: dict[roles.Split, str] = {"row": "inputs", "column": "outputs"}
    for split, side in splits.items():
        worst = deciding(_follow(replace(layer, split=split)))
        if worst and worst.stops_serving:
            doubt = f"only a dry load shows whether vLLM's ranks split the {side} of {roles.leaf(name)}"
            yield unknown(f"{doubt}; if they do, {worst.reason}", "model code")
            return


# Before any kernel


def _check_settings(layer: VllmLayer) -> Iterator[Objection]:
    """What it refuses on reading the config."""
    if layer.spec.act_order and not layer.features.act_order:
        yield refused(ACT_ORDER_UNSUPPORTED, "vLLM dropped act-order (`desc_act`) in 0.30", "PR 54809")
    method = layer.profile.layout.method.value
    yield from refused_for(_scheme_refusals(layer), f"vLLM's {method} loader", "auto_gptq.py")
    gpu = layer.profile.target.gpu
    needed = _needed_capability(layer)
    if not gpu.rocm and gpu.capability < needed:
        reason = f"vLLM's {method} loader needs a GPU of sm{needed} or later, not {gpu.name}"
        yield refused(ENGINE_CANNOT_LOAD, reason, "get_min_capability")


def _needed_capability(layer: VllmLayer) -> int:
    """The oldest CUDA GPU on which the layer's quantization method starts."""
    if layer.is_compressed_tensors:
        return layer.linear_facts.compressed_tensors_capability
    if layer.profile.layout is AWQ:
        return _AWQ_CAPABILITY
    return EXLLAMA_CAPABILITY if layer.goes_to_gptq_method else MARLIN_CAPABILITY


def _scheme_refusals(layer: VllmLayer) -> list[Reason]:
    """Why the layout's quantization method declines these bits, groups or zero points."""
    spec = layer.spec
    layout = layer.profile.layout
    check = SpecCheck(spec)
    # AutoRound's method leaves these to the method that it picks for them.
    if layer.goes_to_humming_method or (layer.is_auto_round and layer.is_expert):
        return []
    if layout.is_gptq and not layer.goes_to_gptq_method:
        check.bits(*USUAL_BITS).symmetric()
        if layer.kernel is not Kernel.TRITON_MOE:
            check.group_size(*MARLIN_GROUP_SIZES)
    elif layout is AWQ and layer.profile.target.gpu.rocm and spec.groups > 1 and not layer.is_expert:
        check.group_size(32, 64, 128)
    elif layer.is_compressed_tensors:
        facts = layer.linear_facts
        takes_odd_bits = facts.compressed_tensors_odd_bits if spec.symmetric else facts.compressed_tensors_odd_zeros
        if not takes_odd_bits:
            check.bits(*USUAL_BITS)
        if not layer.features.compressed_tensors_zeros:
            check.symmetric()
    return check.reasons


def _check_split(layer: VllmLayer) -> Iterator[Objection]:
    """Require that a rank's share is whole packed words, along each side that the layout packs."""
    spec = layer.spec
    step = math.lcm(32, spec.bits) // spec.bits
    # compressed-tensors fills up a last word, and packs along the outputs only for zero points.
    fills_up = layer.is_compressed_tensors
    inputs_step = 1 if fills_up and layer.rank_inputs == spec.inputs else step
    outputs_step = 1 if fills_up and spec.symmetric else step
    sides = (("inputs", layer.rank_inputs, inputs_step), ("outputs", layer.rank_outputs, outputs_step))
    for side, size, multiple in sides:
        if size % multiple:
            share = f"{size:g} {side}{layer.profile.target.on_each_rank}"
            reason = f"a layer has {share}, and vLLM needs a multiple of {multiple} to fill whole packed words"
            yield refused(_size_rule(layer), reason, "linear.py")


def _partial_group(layer: VllmLayer, source: str) -> Objection | None:
    """The refusal of a layer whose last group is short, or whose groups the ranks cut."""
    spec = layer.spec
    if spec.short_last_group:
        reason = f"a layer's {spec.inputs} inputs are not whole groups of {spec.group_size}"
        return refused(SCHEME_UNSUPPORTED, reason, source, limit=Limit.SHORT_LAST_GROUP)
    # Only GPTQ and compressed-tensors give each rank a copy of the scales of a group size of -1.
    if spec.group_size == -1 and layer.profile.layout is not AWQ:
        return None
    rows = spec.inputs if spec.group_size == -1 else spec.group_size
    if layer.rank_inputs % rows == 0:
        return None
    reason = f"each rank gets {layer.rank_inputs:g} of a layer's {spec.inputs} inputs, which cuts a group of {rows}"
    return refused(TP_MISALIGNED, reason, source, limit=Limit.CUT_BY_RANKS)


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
        found = f"{layer.profile.target.gpu.name} and {spec.group_size}"
        reason = f"Marlin's `B` and `s` need sm80 or later and group size -1 or 128, not {found}"
        yield refused(ENGINE_CANNOT_LOAD, reason, "marlin.py")
    elif inputs % MARLIN_TILE_INPUTS or outputs % MARLIN_TILE_OUTPUTS or one_group_left:
        share = f"{inputs:g} x {outputs:g}{layer.profile.target.on_each_rank}"
        reason = f"a layer of {share} cannot be cut from Marlin's tiles"
        yield refused(TP_MISALIGNED, reason, "marlin.py")
    yield from layer.profile.check_float16(spec)


# The separate `gptq` method, on the exllama kernel


def _check_gptq_method(layer: VllmLayer) -> Iterator[Objection]:
    profile = layer.profile
    spec = layer.spec
    if partial := _partial_group(layer, "gptq.py"):
        yield partial._replace(reason=f'{partial.reason}, so vLLM stops with "input size is not aligned"')
    else:
        yield from _check_exllama_groups(layer.rank_inputs, spec)
    if spec.act_order and layer.rank_inputs != spec.inputs and profile.target.gpu.rocm and spec.bits in (4, 8):
        reason = "vLLM's exllama kernel on ROCm truncates the partial sums of an act-order layer split across ranks"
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
        yield misread_zero_format("vLLM", "gptq.py", stored_v2=stored_v2)
    elif not stored_v2:
        yield from check_unwrapped_zeros(layer.spec, "q_gemm.cu")


def _check_exllama_groups(inputs: float, spec: Spec) -> Iterator[Objection]:
    if inputs % _EXLLAMA_ROWS or (spec.groups > 1 and not kernel_finds_groups(spec.group_size)):
        reason = f"vLLM's exllama kernel misreads a layer of {inputs:g} inputs with group size {spec.group_size}"
        yield wrong(SCHEME_UNSUPPORTED, reason, "q_gemm.cu")


# The mixed-precision kernels


def _check_chosen_kernel(layer: VllmLayer) -> Iterator[Objection]:
    profile = layer.profile
    spec = layer.spec
    kernel = profile.kernel(layer.name, spec) if layer.split is None else layer.kernel
    if partial := _partial_group(layer, _KERNELS):
        yield _unnoticed(partial, kernel) if kernel and _overlooks_partial_group(layer) else partial
    elif kernel is None:
        yield _no_kernel(layer)
    else:
        yield from _check_kernel(layer, kernel)
    if not spec.scales_fit_fp16 and layer.runs_in_float16:
        yield from profile.check_float16(spec)


def _overlooks_partial_group(layer: VllmLayer) -> bool:
    """Whether the layer's method rounds the number of groups down, where the others raise an error."""
    if layer.profile.layout is AWQ:
        return layer.kernel is not Kernel.AWQ
    return layer.profile.layout.is_gptq and not layer.spec.act_order


def _unnoticed(partial: Objection, kernel: Kernel) -> Objection:
    reason = f"{partial.reason}, and vLLM's {kernel.value} kernel does not notice"
    return partial._replace(status="silently wrong", reason=reason)


def _check_kernel(layer: VllmLayer, kernel: Kernel) -> Iterator[Objection]:
    """Judge what the kernel does with a layer that it has accepted."""
    profile = layer.profile
    spec = layer.spec
    gpu = profile.target.gpu
    if kernel is Kernel.AWQ:
        yield from _check_awq_kernel(layer)
    elif not runs_on(kernel, spec, gpu, layer.linear_facts.kernels):
        reason = f"vLLM chooses the {kernel.value} kernel, which is not built for {gpu.name}"
        yield refused(ENGINE_CANNOT_LOAD, reason, _KERNELS).unseen_by_load()
    elif kernel is Kernel.EXLLAMA:
        yield from _check_exllama_groups(layer.on_rank.inputs, spec)
        yield from check_exllama_overflow(spec, profile.exllama_tokens)
    elif kernel is Kernel.CONCH and spec.act_order:
        yield wrong(ACT_ORDER_UNSUPPORTED, "vLLM's Conch kernel ignores g_idx", "conch.py", limit=Limit.ACT_ORDER)
    elif kernel is Kernel.HUMMING and choose_kernel(layer.on_rank, gpu) is None:
        yield only_humming(layer)
    elif kernel is Kernel.RDNA_HYBRID and profile.layout.is_gptq and layer.features.hands_hybrid_kernel_zeros:
        reason = (
            "the RDNA hybrid kernel gets GPTQ's unused `qzeros` in a shape that the kernel's source rejects,"
            " while the compressed-tensors layout stores none for a symmetric model"
        )
        yield caution(ENGINE_SUSPECT, reason, "rdna_hybrid_w4a16.py")


def _check_awq_kernel(layer: VllmLayer) -> Iterator[Objection]:
    """Judge a layer on AWQ's own kernel. ROCm has one in Triton, which takes any sizes."""
    spec = layer.spec
    who = "vLLM's AWQ kernel"
    if not layer.linear_facts.awq_one_group:
        yield from refused_for(SpecCheck(spec).stated_groups().reasons, who, "awq.py")
    if layer.profile.target.gpu.rocm:
        return
    rows = spec.inputs if spec.group_size == -1 else spec.group_size
    outputs = layer.on_rank.outputs
    check = SpecCheck(spec)
    text = f"the group size must be a multiple of {_AWQ_GROUP_STEP}, not {rows}"
    check.require(rows % _AWQ_GROUP_STEP == 0, text, Limit.GROUP_SIZE)
    step = math.lcm(_AWQ_TILE_OUTPUTS, rows)
    text = f"the number of outputs must be a multiple of {step}, not {outputs}"
    if layer.rank_outputs != spec.outputs:
        text += layer.profile.target.on_each_rank
    check.require(outputs % step == 0, text, Limit.OUTPUTS)
    for objection in refused_for(check.reasons, who, "gemm_kernels.cu"):
        yield objection.unseen_by_load()


def _no_kernel(layer: VllmLayer) -> Objection:
    spec = layer.spec
    share = layer.on_rank
    gpu = layer.profile.target.gpu
    if spec.act_order and share.inputs != spec.inputs and gpu.rocm:
        return refused(ACT_ORDER_UNSUPPORTED, "no ROCm kernel takes an act-order layer split across ranks", _KERNELS)
    form = f"{share.inputs} x {share.outputs}{layer.profile.target.on_each_rank} with {scheme_in_words(spec)}"
    return refused(_size_rule(layer), f"vLLM has no kernel on {gpu.name} for a layer of {form}", _KERNELS)
