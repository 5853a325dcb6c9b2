"""One layer as vLLM sees it: its sizes on a rank, the method that builds it, and the kernel that it gets."""

from dataclasses import dataclass
from functools import cached_property

from gptqkit.formats.architectures import roles
from gptqkit.formats.dtypes import BFLOAT16
from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.kernels.linear import (
    MARLIN_GROUP_SIZES,
    MARLIN_TILE_INPUTS,
    MARLIN_TILE_OUTPUTS,
    RankLayer,
    choose_kernel,
    refusals,
)
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.awq import AWQ
from gptqkit.formats.layouts.base import QuantMethod
from gptqkit.formats.layouts.compressed_tensors import COMPRESSED_TENSORS
from gptqkit.validators.engines.profile import Profile
from gptqkit.validators.engines.vllm.features import Features
from gptqkit.validators.engines.vllm.kernel_facts import ExpertFacts, LinearFacts, expert_facts, linear_facts

USUAL_BITS = (4, 8)
_EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")
_ACTIVATION_KEYS = ("mlp_hidden_act", "hidden_activation", "hidden_act")
# Where a release chooses by count, Triton's expert kernel gets blocks of at least so many experts.
_MANY_EXPERTS = 33
_MANY_COMPRESSED_TENSORS_EXPERTS = 16


@dataclass(frozen=True)
class VllmLayer:
    """A module with this spec, in the profile's layout, for a release with these features."""

    profile: Profile
    features: Features
    name: str
    spec: Spec
    split: roles.Split | None = None  # to ask about another split than the one that the module's name implies

    @property
    def runs_in_float16(self) -> bool:
        return self.profile.float_type != BFLOAT16

    @property
    def linear_facts(self) -> LinearFacts:
        return linear_facts(self.profile.target)

    @property
    def expert_facts(self) -> ExpertFacts:
        return expert_facts(self.profile.target)

    # Sizes

    @property
    def rank_inputs(self) -> float:
        if self.split is None:
            return self.profile.rank_inputs(self.name, self.spec)
        return self._share(self.spec.inputs, "row")

    @property
    def rank_outputs(self) -> float:
        if self.split is None:
            return self.profile.rank_outputs(self.name, self.spec)
        return self._share(self.spec.outputs, "column")

    def _share(self, size: int, divided_by: roles.Split) -> float:
        return size / self.profile.target.tp if self.split == divided_by else size

    @property
    def on_rank(self) -> RankLayer:
        """One rank's share of the fused layer that this module is part of."""
        outputs = self.rank_outputs if self.split else self.profile.fused_rank_outputs(self.name, self.spec)
        return RankLayer(self.spec, int(self.rank_inputs), int(outputs), self.runs_in_float16, self.features.pads_tiles)

    # The quantization method

    @property
    def is_compressed_tensors(self) -> bool:
        return self.profile.layout is COMPRESSED_TENSORS

    @property
    def is_auto_round(self) -> bool:
        """Whether AutoRound's method builds it, which chooses for each layer on its own."""
        return not self.profile.is_plan and self.profile.model.quantization.method == "auto-round"

    @property
    def marlin_takes_scheme(self) -> bool:
        """Whether Marlin takes these bits, groups and zero points on this GPU, whatever the sizes."""
        return self._marlin_takes(self.spec)

    def _marlin_takes(self, spec: Spec) -> bool:
        if self.profile.target.gpu.capability < self.features.marlin_capability:
            return False
        if spec.group_size not in MARLIN_GROUP_SIZES:
            return False
        if spec.symmetric:
            return spec.bits in USUAL_BITS
        return spec.bits == 4 and not self.profile.layout.is_gptq

    @property
    def goes_to_gptq_method(self) -> bool:
        """Whether it falls to the separate `gptq` method, which in vLLM runs the exllama kernel."""
        if not self.profile.layout.is_gptq or not self.features.gptq_method:
            return False
        return not self._marlin_takes(self._spec_that_picks_method)

    @property
    def _spec_that_picks_method(self) -> Spec:
        """GPTQ's top-level settings pick one method for all layers, whatever a rule then says about this one."""
        if self.profile.is_plan or self.is_auto_round:
            return self.spec
        base = self.profile.model.quantization.base
        if base.bits is None or base.group_size is None:
            return self.spec
        return self.spec._replace(bits=base.bits, group_size=base.group_size, symmetric=base.sym is not False)

    @property
    def goes_to_humming_method(self) -> bool:
        """Whether AutoRound's method hands it to Humming, for a width that no other kernel has."""
        return self.is_auto_round and self.linear_facts.auto_round_odd_bits and self.spec.bits not in USUAL_BITS

    # Kernels

    @cached_property
    def kernel(self) -> Kernel | None:
        """The kernel that vLLM chooses."""
        layout = self.profile.layout
        if self.is_expert and not self.is_lone_expert:
            return self._expert_kernel()
        if layout.method is QuantMethod.MARLIN:
            return Kernel.MARLIN
        if self.goes_to_humming_method:
            return Kernel.HUMMING
        if self.goes_to_gptq_method:
            return Kernel.EXLLAMA
        if layout is AWQ:
            return self._awq_kernel()
        return choose_kernel(self.on_rank, self.profile.target.gpu, self.linear_facts.kernels)

    def _awq_kernel(self) -> Kernel | None:
        facts = self.linear_facts
        gpu = self.profile.target.gpu
        share = self.on_rank._replace(spec=self.spec._replace(symmetric=False))  # it always reads the zero points
        # AutoRound's method goes by the scheme alone, on ROCm too, and never falls back.
        if self.is_auto_round and facts.awq_chooses_kernel and self.spec.group_size in MARLIN_GROUP_SIZES:
            return choose_kernel(share, gpu, facts.kernels)
        if not self.marlin_takes_scheme:
            return Kernel.AWQ
        if refusals(Kernel.MARLIN, share, gpu, facts.kernels):
            return Kernel.AWQ if facts.awq_falls_back and not self.is_auto_round else None
        return choose_kernel(share, gpu, facts.kernels) if facts.awq_chooses_kernel else Kernel.MARLIN

    # Experts

    @property
    def is_expert(self) -> bool:
        return roles.expert_of(self.name) is not None

    @property
    def is_lone_expert(self) -> bool:
        """Whether it is one of Mixtral's experts that is built from linear layers, for want of a fused method."""
        if not self.expert_facts.mixtral_apart or self.profile.model.model_type != "mixtral" or not self.is_expert:
            return False
        return not self.is_compressed_tensors and not self._has_marlin_expert_method

    @property
    def _has_marlin_expert_method(self) -> bool:
        """Whether a GPTQ or AWQ config picks Marlin's method, in a release in which that takes experts."""
        if self.profile.layout is AWQ:
            return self.expert_facts.awq_marlin and self.marlin_takes_scheme
        return self.expert_facts.gptq_marlin and not self.goes_to_gptq_method

    @property
    def hidden_size(self) -> int:
        """The model's width, as an expert's projection shows it."""
        return self.spec.outputs if self.is_down else self.spec.inputs

    @property
    def is_down(self) -> bool:
        return roles.split_of(self.name) == "row"

    @property
    def expert_channels(self) -> int:
        """An expert's width on one rank."""
        target = self.profile.target
        width = self.spec.inputs if self.is_down else self.spec.outputs
        return width if target.expert_parallel else width // target.tp

    @property
    def expert_sizes(self) -> str:
        """An expert's sizes on one rank, for a reason."""
        target = self.profile.target
        sizes = f"{self.hidden_size} x {self.expert_channels}"
        return sizes if target.expert_parallel else sizes + target.on_each_rank

    @property
    def has_silu(self) -> bool:
        """Whether the experts' activation is the usual one."""
        settings = self.profile.model.config.text.effective
        stated = [settings[key] for key in _ACTIVATION_KEYS if settings.get(key)]
        return not stated or stated[0] in ("silu", "swish")

    @property
    def fits_marlin_experts(self) -> bool:
        """Whether an expert's sizes on a rank suit Marlin's tiles and the group size."""
        return self._fits_marlin_tiles(self.expert_facts.pads_tiles)

    def _fits_marlin_tiles(self, padded: bool) -> bool:
        step = max(self.spec.group_size, 1 if padded else MARLIN_TILE_OUTPUTS)
        return self.hidden_size % MARLIN_TILE_INPUTS == 0 and self.expert_channels % step == 0

    def _expert_kernel(self) -> Kernel | None:
        facts = self.expert_facts
        if self.is_compressed_tensors:
            return self._compressed_tensors_expert_kernel()
        if self.is_auto_round:
            return self._auto_round_expert_kernel()
        if self._has_marlin_expert_method:
            if facts.chooses_by_size:
                return self._marlin_or_triton()
            is_many = facts.chooses_by_count and expert_count(self.profile) >= _MANY_EXPERTS
            return Kernel.TRITON_MOE if is_many else Kernel.MARLIN_MOE
        if self.profile.layout is AWQ:
            return self._marlin_or_triton(facts.awq_knows_rocm) if facts.plain_awq else None
        return Kernel.TRITON_MOE if facts.plain_gptq else None

    def _compressed_tensors_expert_kernel(self) -> Kernel:
        facts = self.expert_facts
        spec = self.spec
        has_usual_coding = spec.bits == 4 or (spec.bits == 8 and spec.symmetric)
        if facts.humming and not has_usual_coding:
            return Kernel.HUMMING_MOE
        if facts.compressed_tensors_by_size:
            return self._marlin_or_triton(facts.compressed_tensors_knows_rocm)
        triton_can = facts.compressed_tensors_by_count and spec.group_size != -1 and not spec.act_order
        is_many = expert_count(self.profile) >= _MANY_COMPRESSED_TENSORS_EXPERTS
        if triton_can and (is_many or not self.runs_in_float16):
            return Kernel.TRITON_MOE
        return Kernel.MARLIN_MOE

    def _auto_round_expert_kernel(self) -> Kernel | None:
        if self.goes_to_humming_method:
            return Kernel.HUMMING_MOE
        suits_marlin = self.marlin_takes_scheme and self._suits_marlin(padded=False)
        if self.expert_facts.auto_round_swaps_kernels:
            return Kernel.TRITON_MOE if suits_marlin else None
        return Kernel.MARLIN_MOE if suits_marlin else Kernel.TRITON_MOE

    def _marlin_or_triton(self, knows_rocm: bool = True) -> Kernel:
        """The choice by sizes, which never asks whether a CUDA GPU is new enough for Marlin."""
        if self.profile.target.gpu.rocm and knows_rocm:
            return Kernel.TRITON_MOE
        padded = self.expert_facts.pads_tiles and not self.spec.act_order
        return Kernel.MARLIN_MOE if self._suits_marlin(padded) else Kernel.TRITON_MOE

    def _suits_marlin(self, padded: bool) -> bool:
        facts = self.expert_facts
        if not facts.marlin_any_activation and not self.has_silu:
            return False
        if not facts.marlin_weights_inputs and self.profile.model.decoder_type == "llama4_text":
            return False
        return self.spec.group_size in MARLIN_GROUP_SIZES and self._fits_marlin_tiles(padded)


def expert_count(profile: Profile) -> int:
    """How many experts the config gives a block, or 0 if it does not say."""
    settings = profile.model.config.text.effective
    counts = [settings.get(key) for key in _EXPERT_COUNT_KEYS]
    return next((count for count in counts if isinstance(count, int)), 0)
