"""One layer as SGLang sees it: its sizes on a rank, and the kernel that it gets."""

from dataclasses import dataclass

from gptqkit.formats.architectures import roles
from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.kernels.linear import MARLIN_GROUP_SIZES, MARLIN_TILE_INPUTS, MARLIN_TILE_OUTPUTS
from gptqkit.formats.kernels.reasons import Reason, SpecCheck
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.awq import AWQ
from gptqkit.formats.layouts.compressed_tensors import COMPRESSED_TENSORS
from gptqkit.validators.engines.profile import Profile
from gptqkit.validators.engines.sglang.features import Features

_MARLIN_CAPABILITY = 80


@dataclass(frozen=True)
class SglangLayer:
    """A module with this spec, in the profile's layout, for a release with these features."""

    profile: Profile
    features: Features
    name: str
    spec: Spec
    is_auto_round: bool  # under that label it chooses a method for each layer, and not one for the whole model

    # Sizes

    @property
    def rank_inputs(self) -> float:
        return self.profile.rank_inputs(self.name, self.spec)

    @property
    def rank_outputs(self) -> float:
        return self.profile.rank_outputs(self.name, self.spec)

    @property
    def fused_rank_outputs(self) -> float:
        return self.profile.fused_rank_outputs(self.name, self.spec)

    @property
    def hidden_size(self) -> int:
        """The model's width, as an expert's projection shows it."""
        return self.spec.outputs if roles.split_of(self.name) == "row" else self.spec.inputs

    @property
    def expert_channels(self) -> float:
        """An expert's width on one rank."""
        return self.rank_inputs if roles.split_of(self.name) == "row" else self.rank_outputs

    @property
    def expert_sizes(self) -> str:
        """An expert's sizes on one rank, for a reason."""
        target = self.profile.target
        sizes = f"{self.hidden_size} x {self.expert_channels:g}"
        return sizes if target.expert_parallel else sizes + target.on_each_rank

    # Marlin

    @property
    def marlin_refusals(self) -> list[Reason]:
        """Why the config does not lead to Marlin, before any shape is known."""
        spec = self.spec
        layout = self.profile.layout
        gpu = self.profile.target.gpu
        check = SpecCheck(spec).bits(4, 8).group_size(*MARLIN_GROUP_SIZES)
        takes_zeros = layout is AWQ or (layout is COMPRESSED_TENSORS and self.features.compressed_tensors_zeros)
        if not takes_zeros or spec.bits != 4:
            check.symmetric()
        text = f"the GPU must be sm{_MARLIN_CAPABILITY} or later, not {gpu.name}"
        return check.require(gpu.capability >= _MARLIN_CAPABILITY, text).reasons

    @property
    def fits_marlin_tiles(self) -> bool:
        """Whether a rank's share of a linear layer is whole tiles and whole groups."""
        whole_tiles = self.rank_inputs % MARLIN_TILE_INPUTS == 0 and self.fused_rank_outputs % MARLIN_TILE_OUTPUTS == 0
        return whole_tiles and not self.profile.cuts_group(self.name, self.spec)

    @property
    def fits_marlin_experts(self) -> bool:
        """Whether an expert's sizes on a rank suit Marlin's tiles and the group size."""
        step = max(self.spec.group_size, MARLIN_TILE_OUTPUTS)
        return self.hidden_size % MARLIN_TILE_INPUTS == 0 and self.expert_channels % step == 0

    # The choice

    @property
    def is_fused_expert(self) -> bool:
        """Whether it runs in a block of experts. Without Marlin, Mixtral's are linear layers (mixtral_quant.py)."""
        if roles.expert_of(self.name) is None:
            return False
        if self.profile.model.model_type != "mixtral" or self.profile.layout is COMPRESSED_TENSORS:
            return True
        return not self.marlin_refusals and not self.is_auto_round

    @property
    def kernel(self) -> Kernel | None:
        """The kernel that SGLang chooses. The layer may still not fit it."""
        return self._expert_kernel() if self.is_fused_expert else self._linear_kernel()

    @property
    def needs_float16(self) -> bool:
        """Whether its method refuses bfloat16, or fails on it."""
        layout = self.profile.layout
        if layout is COMPRESSED_TENSORS:
            return False
        if self.marlin_refusals:
            return not self.is_auto_round or self.kernel is not Kernel.TRITON_MOE
        return layout.is_gptq and self.kernel is Kernel.MARLIN_MOE and not self.features.bfloat16_experts

    def _linear_kernel(self) -> Kernel | None:
        layout = self.profile.layout
        if layout is AWQ:
            return Kernel.MARLIN if not self.marlin_refusals and self.fits_marlin_tiles else Kernel.AWQ
        if not self.marlin_refusals:
            return Kernel.MARLIN
        if not layout.is_gptq:
            return None
        if self.features.exllama:
            return Kernel.EXLLAMA
        return Kernel.TRITON_GPTQ if self.features.triton_gptq and self.profile.target.gpu.rocm else None

    def _expert_kernel(self) -> Kernel | None:
        layout = self.profile.layout
        if layout is COMPRESSED_TENSORS and self.profile.target.gpu.rocm:
            return Kernel.TRITON_MOE
        if self.marlin_refusals:
            return Kernel.TRITON_MOE if self.is_auto_round else None
        falls_back = layout is AWQ or self.is_auto_round
        return Kernel.TRITON_MOE if falls_back and not self.fits_marlin_experts else Kernel.MARLIN_MOE
