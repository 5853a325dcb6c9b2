"""The kernels of each vLLM release, and the limits of the quantization methods that lead to them."""

from dataclasses import dataclass
from functools import lru_cache

from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.kernels.linear import BUILT_IN, KernelSet
from gptqkit.validators.engines.tables import table_of
from gptqkit.validators.engines.target import Target

_BY_NAME = {kernel.value: kernel for kernel in Kernel}
_HOPPER = "sm90"


@dataclass(frozen=True, kw_only=True)
class LinearFacts:
    """What one release does with a linear layer, on one GPU."""

    kernels: KernelSet
    # compressed_tensors_wNa16.py
    compressed_tensors_capability: int
    compressed_tensors_odd_bits: bool  # symmetric layers of 2, 3, 5, 6 and 7 bits, which only Humming runs
    compressed_tensors_odd_zeros: bool  # and asymmetric ones
    # awq.py, awq_marlin.py and auto_awq.py
    awq_falls_back: bool  # from Marlin to its own kernel, for a layer whose sizes Marlin does not take
    awq_chooses_kernel: bool  # among the mixed-precision kernels, where it had Marlin alone
    awq_one_group: bool  # its own kernel's method reads a group size of -1
    # inc_wna16_scheme.py
    auto_round_odd_bits: bool  # it hands them to Humming


@dataclass(frozen=True, kw_only=True)
class ExpertFacts:
    """What one release does with a block of experts, on one GPU."""

    # Which methods take experts at all
    gptq_marlin: bool
    awq_marlin: bool
    plain_gptq: bool  # gptq.py hands them to the Triton kernel, and calls them symmetric
    plain_awq: bool
    mixtral_apart: bool  # mixtral_quant.py builds each expert from linear layers, whole on one rank
    auto_round_swaps_kernels: bool  # auto_round.py gives each kernel the experts that were meant for the other

    # The choice between Marlin and Triton: check_moe_marlin_supports_layer
    chooses_by_size: bool
    chooses_by_count: bool  # Triton for many experts, whatever their sizes
    compressed_tensors_by_size: bool
    compressed_tensors_by_count: bool
    compressed_tensors_knows_rocm: bool
    awq_knows_rocm: bool
    pads_tiles: bool
    marlin_any_activation: bool
    marlin_weights_inputs: bool  # it can apply the router's weight before the expert, as Llama 4 does
    prefers_humming: bool  # humming/priority.py

    # Limits of the methods
    reads_rules: bool  # a `dynamic` rule can change the settings of Marlin's experts (PR 19395)
    humming: bool
    triton_any_activation: bool
    triton_eight_bit_zeros: bool
    renames_biases: bool  # gpt_oss.py renames any `down_proj.bias`, even that of a single expert
    ungated: bool  # GPTQ's and AWQ's methods make room for experts without a gate
    marlin_whole_experts: bool  # expert parallelism
    marlin_counts_down_groups: bool  # rightly, as it permutes the down projection's scales (PR 13750)
    gptq_marlin_biases: bool
    compressed_tensors_biases: bool
    compressed_tensors_marlin_zeros: bool
    compressed_tensors_triton_zeros: bool
    compressed_tensors_eight_bit_groups: bool
    compressed_tensors_checks_groups: bool
    compressed_tensors_shares_permutation: bool  # with GPTQ and AWQ, and with it their defect
    compressed_tensors_marlin_bfloat16: bool


@lru_cache(maxsize=256)
def linear_facts(target: Target) -> LinearFacts:
    """What the target does with a linear layer."""
    since = target.since
    return LinearFacts(
        kernels=_kernel_set(target),
        compressed_tensors_capability=75 if since("0.12") else 80,
        compressed_tensors_odd_bits=since("0.25"),
        compressed_tensors_odd_zeros=since("0.31"),
        awq_falls_back=since("0.7.3"),
        awq_chooses_kernel=since("0.19"),
        awq_one_group=since("0.9.1"),
        auto_round_odd_bits=since("0.30") and not target.gpu.rocm,
    )


@lru_cache(maxsize=256)
def expert_facts(target: Target) -> ExpertFacts:
    """What the target does with a block of experts."""
    since = target.since

    def between(first: str, end: str) -> bool:
        return since(first) and not since(end)

    return ExpertFacts(
        gptq_marlin=since("0.6.2"),
        awq_marlin=since("0.6.3"),
        plain_gptq=since("0.10.1"),
        plain_awq=since("0.9.2"),
        mixtral_apart=not since("0.10.2"),
        auto_round_swaps_kernels=not since("0.10.2"),
        chooses_by_size=since("0.8.5"),
        chooses_by_count=between("0.7.3", "0.8.5"),
        compressed_tensors_by_size=since("0.9"),
        compressed_tensors_by_count=between("0.8.4", "0.9"),
        compressed_tensors_knows_rocm=since("0.11.1"),
        awq_knows_rocm=since("0.13"),
        pads_tiles=since("0.25"),
        marlin_any_activation=not between("0.8", "0.15"),
        marlin_weights_inputs=since("0.27"),
        prefers_humming=_prefers_humming(target),
        reads_rules=since("0.9.2"),
        humming=since("0.27") and not target.gpu.rocm,
        triton_any_activation=not between("0.8", "0.23"),
        triton_eight_bit_zeros=since("0.32"),
        renames_biases=since("0.17"),
        ungated=since("0.28"),
        marlin_whole_experts=since("0.8.5"),
        marlin_counts_down_groups=since("0.8"),
        gptq_marlin_biases=since("0.27"),
        compressed_tensors_biases=since("0.31"),
        compressed_tensors_marlin_zeros=since("0.23"),
        compressed_tensors_triton_zeros=since("0.29"),
        compressed_tensors_eight_bit_groups=not (between("0.23", "0.25") or between("0.27", "0.29")),
        compressed_tensors_checks_groups=since("0.24"),
        compressed_tensors_shares_permutation=since("0.23"),
        compressed_tensors_marlin_bfloat16=not between("0.7", "0.9"),
    )


def _kernel_set(target: Target) -> KernelSet:
    """The release's own lists of kernels, with the limits that each one's `can_implement` had then."""
    since = target.since
    on_cuda = _listed(target, "cuda")
    if _prefers_humming(target):
        on_cuda.remove(Kernel.HUMMING)
        on_cuda.insert(on_cuda.index(Kernel.MARLIN), Kernel.HUMMING)
    kernels = BUILT_IN._replace(
        on_cuda=tuple(on_cuda),
        on_rocm=tuple(_listed(target, "rocm")),
        knows_platforms=since("0.10"),
        conch_checks_order=since("0.24"),
        conch_checks_groups=since("0.35"),
        humming_zeros=since("0.25"),
    )
    if not since("0.35"):
        kernels = kernels._replace(triton_bits=(4,), triton_group_sizes=(-1, 32, 64, 128, 256))
    if not since("0.14"):
        kernels = kernels._replace(marlin_capability=80)
    if not since("0.9.2"):
        kernels = kernels._replace(machete_group_sizes=(-1, 128), machete_zeros=False)
    if not since("0.9"):
        kernels = kernels._replace(marlin_zero_bits=(4, 8))
    return kernels


def _listed(target: Target, platform: str) -> list[Kernel]:
    """The release's kernels for 16-bit activations on a GPU. Before there was a list, there was Marlin."""
    names = table_of("vllm").nearest(target.version).get("kernels", platform) or [Kernel.MARLIN.value]
    # The others serve CPUs or 8-bit activations, or need a package that vLLM does not install.
    return [_BY_NAME[name] for name in names if name in _BY_NAME]


def _prefers_humming(target: Target) -> bool:
    return target.since("0.32") and target.gpu.name == _HOPPER
