"""One layer as vLLM sees it: its sizes on a rank, and the kernel that it gets."""

from dataclasses import dataclass

from gptqkit.formats.architectures import roles
from gptqkit.formats.dtypes import BFLOAT16, DType
from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.kernels.linear import (
    MARLIN_GROUP_SIZES,
    MARLIN_TILE_INPUTS,
    MARLIN_TILE_OUTPUTS,
    RankLayer,
    choose_kernel,
)
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.awq import AWQ
from gptqkit.formats.layouts.base import QuantMethod
from gptqkit.validators.engines.profile import Profile
from gptqkit.validators.engines.vllm.features import Features


@dataclass(frozen=True)
class VllmLayer:
    """A module with this spec, in the profile's layout, for a release with these features."""

    profile: Profile
    features: Features
    name: str
    spec: Spec
    float_type: DType | None = None  # to ask about another type than the one in which the profile runs the model

    @property
    def runs_in_float16(self) -> bool:
        return (self.float_type or self.profile.float_type) != BFLOAT16

    # Sizes

    @property
    def is_expert(self) -> bool:
        return roles.expert_of(self.name) is not None

    @property
    def rank_inputs(self) -> float:
        return self.profile.rank_inputs(self.name, self.spec)

    @property
    def rank_outputs(self) -> float:
        return self.profile.rank_outputs(self.name, self.spec)

    @property
    def on_rank(self) -> RankLayer:
        """One rank's share of the fused layer that this module is part of."""
        profile = self.profile
        outputs = profile.fused_rank_outputs(self.name, self.spec)
        return RankLayer(self.spec, int(self.rank_inputs), int(outputs), self.runs_in_float16, self.features.pads_tiles)

    @property
    def hidden_size(self) -> int:
        """The model's width, as an expert's projection shows it."""
        return self.spec.outputs if roles.split_of(self.name) == "row" else self.spec.inputs

    @property
    def expert_channels(self) -> int:
        """An expert's width on one rank."""
        width = self.spec.inputs if roles.split_of(self.name) == "row" else self.spec.outputs
        return width // self.profile.target.tp

    # Kernels

    @property
    def marlin_takes_scheme(self) -> bool:
        """Whether Marlin is chosen from the config, before any shape is known."""
        spec = self.spec
        if self.profile.target.gpu.capability < self.features.marlin_capability:
            return False
        if spec.group_size not in MARLIN_GROUP_SIZES:
            return False
        if spec.symmetric:
            return spec.bits in (4, 8)
        return spec.bits == 4 and not self.profile.layout.is_gptq

    @property
    def goes_to_gptq_method(self) -> bool:
        """Whether it falls to the separate `gptq` method, which in vLLM runs the exllama kernel."""
        return self.profile.layout.is_gptq and self.features.gptq_method and not self.marlin_takes_scheme

    @property
    def kernel(self) -> Kernel | None:
        """The kernel that vLLM chooses."""
        layout = self.profile.layout
        if self.is_expert:
            return self._expert_kernel()
        if layout.method is QuantMethod.MARLIN:
            return Kernel.MARLIN
        if self.goes_to_gptq_method:
            return Kernel.EXLLAMA
        if layout is AWQ:
            return Kernel.MARLIN if self.marlin_takes_scheme else Kernel.AWQ
        return choose_kernel(self.on_rank, self.profile.target.gpu)

    @property
    def fits_marlin_experts(self) -> bool:
        """Whether an expert's sizes on a rank suit Marlin's tiles and the group size."""
        tile = 1 if self.features.pads_tiles else MARLIN_TILE_OUTPUTS
        step = max(self.spec.group_size, tile)
        return self.hidden_size % MARLIN_TILE_INPUTS == 0 and self.expert_channels % step == 0

    def _expert_kernel(self) -> Kernel | None:
        if self.marlin_takes_scheme and self.fits_marlin_experts:
            return Kernel.MARLIN_MOE
        if self.features.triton_experts:
            return Kernel.TRITON_MOE
        # Until that kernel came, Mixtral's experts ran as separate linear layers.
        return Kernel.EXLLAMA if self.profile.model.model_type == "mixtral" else None
