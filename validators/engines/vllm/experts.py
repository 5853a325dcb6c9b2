"""What vLLM refuses or misreads in a block of experts, by the kernel that the block gets."""

from collections.abc import Iterator

from gptqkit.formats.architectures import roles
from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.kernels.linear import MARLIN_GROUP_SIZES
from gptqkit.formats.kernels.reasons import Limit, SpecCheck, scheme_in_words
from gptqkit.formats.layouts.awq import AWQ
from gptqkit.formats.layouts.gptq import GPTQ, GPTQ_V2
from gptqkit.validators.engines.objections import Objection, check_unwrapped_zeros, refused, refused_for, wrong
from gptqkit.validators.engines.rules import (
    ACT_ORDER_UNSUPPORTED,
    ENGINE_CANNOT_LOAD,
    ENGINE_DEFECT,
    ENGINE_TOO_OLD,
    SCHEME_UNSUPPORTED,
    TP_MISALIGNED,
)
from gptqkit.validators.engines.vllm.humming import only_humming
from gptqkit.validators.engines.vllm.layer import VllmLayer

_TRITON = "moe_wna16.py"
_COMPRESSED_TENSORS = "compressed_tensors_moe"
_USUAL_TRITON_GROUPS = (32, 64, 128)  # it loads larger groups too, but no plan should choose them
_SMALLEST_TRITON_GROUP = 32  # to which the method halves groups that do not fit


def check_expert(layer: VllmLayer) -> Iterator[Objection]:
    """Judge one projection of an expert that is built as part of a fused block."""
    kernel = layer.kernel
    if kernel is None:
        reason = f"vLLM has no kernel for experts of {scheme_in_words(layer.spec)} on {layer.profile.target.gpu.name}"
        yield refused(SCHEME_UNSUPPORTED, reason, "get_quant_method")
        return
    yield from _check_rules_are_read(layer)
    yield from _check_unstacked_bias(layer)
    if layer.is_compressed_tensors:
        yield from _check_compressed_tensors(layer)
    elif not layer.expert_facts.ungated and _has_no_gate(layer):
        yield refused(ENGINE_TOO_OLD, "vLLM takes GPTQ or AWQ experts without a gate only from 0.28 on", _TRITON)

    if kernel is Kernel.HUMMING_MOE:
        yield only_humming(layer)
    elif kernel is Kernel.MARLIN_MOE:
        yield from list(_check_marlin_takes(layer)) or _check_marlin_reads(layer)
    elif not layer.is_compressed_tensors:
        yield from list(_check_triton_takes(layer)) or _check_triton_reads(layer)


def _check_rules_are_read(layer: VllmLayer) -> Iterator[Objection]:
    """Refuse GPTQ experts whose settings only a rule states, in a release that builds them from the top level."""
    profile = layer.profile
    if layer.expert_facts.reads_rules or profile.is_plan or layer.is_auto_round or not profile.layout.is_gptq:
        return
    base = profile.model.quantization.base
    if base.bits not in (None, layer.spec.bits) or base.group_size not in (None, layer.spec.group_size):
        reason = "vLLM before 0.9.2 builds all experts from the top-level settings, whatever `dynamic` says"
        yield refused(ENGINE_TOO_OLD, reason, "gptq_marlin.py, PR 19395")


def _check_unstacked_bias(layer: VllmLayer) -> Iterator[Objection]:
    """Refuse the bias of one of GPT-OSS's experts, where the method has no place for it."""
    model = layer.profile.model
    if _has_place_for_biases(layer):
        return
    is_unstacked = roles.is_unstacked_expert(model.decoder_type, layer.name)
    if is_unstacked and layer.is_down and f"{layer.name}.bias" in model.tensors and layer.expert_facts.renames_biases:
        reason = "vLLM expects GPT-OSS's experts stacked, and fails on the bias of a single expert"
        yield refused(ENGINE_CANNOT_LOAD, reason, "gpt_oss.py")


def _has_no_gate(layer: VllmLayer) -> bool:
    linears = layer.profile.model.linears
    return roles.leaf(layer.name) == "up_proj" and roles.sibling(layer.name, "gate_proj") not in linears


def _cut_groups(layer: VllmLayer) -> Objection | None:
    """The refusal of experts whose sizes on a rank are not whole groups."""
    size = layer.spec.group_size
    channels = layer.expert_channels
    if size == -1 or (layer.hidden_size % size == 0 and channels % size == 0):
        return None
    reason = f"the experts are {layer.expert_sizes}, which is not whole groups of {size}"
    if layer.spec.inputs % size == 0 and layer.spec.outputs % size == 0:
        return refused(TP_MISALIGNED, reason, "create_weights", limit=Limit.CUT_BY_RANKS)
    return refused(SCHEME_UNSUPPORTED, reason, "create_weights", limit=Limit.SHORT_LAST_GROUP)


def _with_scales_unread(cut: Objection) -> Objection:
    """What comes of cut groups in a method that does not look for them."""
    return cut._replace(status="silently wrong", reason=f"{cut.reason}, and vLLM leaves some of their scales unread")


# compressed-tensors' own method, whichever kernel follows


def _check_compressed_tensors(layer: VllmLayer) -> Iterator[Objection]:
    spec = layer.spec
    facts = layer.expert_facts
    check = SpecCheck(spec)
    if layer.kernel is not Kernel.HUMMING_MOE:
        check.bits(4, 8)
        on_marlin = layer.kernel is Kernel.MARLIN_MOE
        takes_zeros = facts.compressed_tensors_marlin_zeros if on_marlin else facts.compressed_tensors_triton_zeros
        if not takes_zeros or spec.bits != 4:
            check.symmetric()
    if layer.kernel is not Kernel.MARLIN_MOE:
        check.stated_groups().in_order()
    elif not facts.compressed_tensors_marlin_bfloat16:
        check.require(layer.runs_in_float16, "the model must run in float16", Limit.SCALE_DTYPE)
    if spec.bits == 8 and not facts.compressed_tensors_eight_bit_groups:
        text = f"the group size at 8 bits must be -1, not {spec.group_size}"
        check.require(spec.group_size == -1, text, Limit.GROUP_SIZE)
    yield from refused_for(check.reasons, "vLLM's loader of compressed-tensors experts", _COMPRESSED_TENSORS)

    if cut := _cut_groups(layer):
        cut = cut._replace(source=_COMPRESSED_TENSORS)
        yield cut if facts.compressed_tensors_checks_groups else _with_scales_unread(cut)


# Marlin


def _check_marlin_takes(layer: VllmLayer) -> Iterator[Objection]:
    """Find what stops the kernel, in the releases that choose it without asking."""
    target = layer.profile.target
    facts = layer.expert_facts
    source = "fused_marlin_moe.py"
    if target.gpu.capability < layer.features.marlin_capability:
        reason = f"vLLM gives the experts to the Marlin kernel, which is not built for {target.gpu.name}"
        yield refused(ENGINE_CANNOT_LOAD, reason, source).unseen_by_load()
    check = SpecCheck(layer.spec).group_size(*MARLIN_GROUP_SIZES)
    if layer.profile.layout is AWQ:
        check.stated_groups()
    if not layer.fits_marlin_experts:
        check.require(False, f"the experts must be whole tiles and groups, not {layer.expert_sizes}", Limit.INPUTS)
    yield from refused_for(check.reasons, "vLLM's Marlin expert kernel", source)
    if target.expert_parallel and target.tp > 1 and not facts.marlin_whole_experts:
        yield refused(ENGINE_TOO_OLD, "vLLM's Marlin kernel has expert parallelism only from 0.8.5 on", source)


def _check_marlin_reads(layer: VllmLayer) -> Iterator[Objection]:
    """Find the values that are lost on the way to the kernel."""
    if _permutes_scales_wrongly(layer):
        size = layer.spec.group_size
        reason = f"with group size {size}, vLLM permutes the scales wrongly for experts of {layer.expert_sizes}"
        yield wrong(ENGINE_DEFECT, reason, "int_wna16.py, PRs 13750 and 50196", limit=Limit.GROUP_SIZE)
    if not _has_place_for_biases(layer) and _has_bias(layer):
        yield wrong(ENGINE_DEFECT, "vLLM's Marlin expert kernel drops the experts' biases", "create_weights")


def _permutes_scales_wrongly(layer: VllmLayer) -> bool:
    """Whether it takes several groups for one, because it compares the group size with the wrong size."""
    facts = layer.expert_facts
    spec = layer.spec
    if facts.prefers_humming or spec.group_size == -1:
        return False
    if layer.is_compressed_tensors and not facts.compressed_tensors_shares_permutation:
        return False
    groups = layer.expert_channels // spec.group_size
    if groups == 1:
        return layer.expert_channels < layer.hidden_size
    if facts.marlin_counts_down_groups or not layer.profile.layout.is_gptq or spec.act_order:
        return False
    codes_per_word = spec.word_bits // spec.bits
    return groups * codes_per_word <= spec.group_size


def _has_place_for_biases(layer: VllmLayer) -> bool:
    if layer.is_compressed_tensors:
        return layer.expert_facts.compressed_tensors_biases
    on_marlin = layer.kernel is Kernel.MARLIN_MOE
    return on_marlin and layer.profile.layout.is_gptq and layer.expert_facts.gptq_marlin_biases


def _has_bias(layer: VllmLayer) -> bool:
    profile = layer.profile
    return f"{layer.name}.bias" in profile.model.tensors and layer.name in profile.summary.nonzero_biases()


# Triton, for GPTQ and AWQ


def _check_triton_takes(layer: VllmLayer) -> Iterator[Objection]:
    spec = layer.spec
    facts = layer.expert_facts
    target = layer.profile.target
    check = SpecCheck(spec).bits(4, 8).whole_groups()
    check.stated_groups()
    if _is_regrouped_by_plan(layer):
        check.group_size(*_USUAL_TRITON_GROUPS)
    if _triton_reads_zeros(layer):
        if spec.bits == 8 and not facts.triton_eight_bit_zeros:
            check.symmetric()
        if target.expert_parallel and target.tp > 1:
            check.require(False, "the zero points must be symmetric under expert parallelism", Limit.ASYMMETRIC)
    yield from refused_for(check.reasons, "vLLM's Triton expert kernel", _TRITON)

    if not check.reasons and not _halving_fits(layer):
        sizes = layer.expert_sizes
        reason = f"the experts are {sizes}, which vLLM cannot cut into groups of {_SMALLEST_TRITON_GROUP} or more"
        rule = TP_MISALIGNED if target.tp > 1 else SCHEME_UNSUPPORTED
        yield refused(rule, reason, _TRITON, limit=Limit.CUT_BY_RANKS)
    if not facts.triton_any_activation and not layer.has_silu:
        reason = "vLLM's Triton expert kernel has activations other than SiLU only from 0.23 on"
        yield refused(ENGINE_TOO_OLD, reason, _TRITON).unseen_by_load()


def _is_regrouped_by_plan(layer: VllmLayer) -> bool:
    """Whether a plan asks about another group size than the stored one."""
    stored = layer.profile.model.linears.get(layer.name)
    return layer.profile.is_plan and stored is not None and stored.spec.group_size != layer.spec.group_size


def _halving_fits(layer: VllmLayer) -> bool:
    """Whether the groups fit a rank's sizes as they are, or once they have been halved often enough."""
    size = layer.spec.group_size
    while layer.expert_channels % size or layer.hidden_size % size:
        size //= 2
        if size < _SMALLEST_TRITON_GROUP:
            return False
    return True


def _triton_reads_zeros(layer: VllmLayer) -> bool:
    if layer.profile.layout is AWQ:
        return True
    return not layer.spec.symmetric and layer.is_auto_round


def _check_triton_reads(layer: VllmLayer) -> Iterator[Objection]:
    """Find the values that the method passes over."""
    spec = layer.spec
    layout = layer.profile.layout
    if spec.act_order:
        reason = "vLLM's Triton expert kernel has no act-order, and skips the experts' g_idx"
        yield wrong(ACT_ORDER_UNSUPPORTED, reason, _TRITON, limit=Limit.ACT_ORDER)
    if spec.symmetric:
        return
    if not _triton_reads_zeros(layer):
        reason = "vLLM takes GPTQ experts to be symmetric, and skips their asymmetric zero points"
        yield wrong(SCHEME_UNSUPPORTED, reason, "gptq.py", limit=Limit.ASYMMETRIC)
    elif layout is GPTQ_V2:
        yield wrong(SCHEME_UNSUPPORTED, "vLLM reads the experts' v2 zero points as v1", _TRITON)
    elif layout is GPTQ:
        yield from check_unwrapped_zeros(spec, _TRITON)
