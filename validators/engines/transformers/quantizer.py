"""What each of transformers' quantizers answers. One is chosen by `quant_method`, and builds the packed layers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar

from gptqkit.formats.architectures import roles
from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.packed_embedding import is_embedding
from gptqkit.formats.quantization_schemes import Scheme
from gptqkit.validators.engines.objections import Objection
from gptqkit.validators.engines.profile import Profile
from gptqkit.validators.engines.summary import LikeModules


class Quantizer(ABC):
    """The library that puts packed layers in the place of a model's linear ones, before the weights are read."""

    packages: ClassVar[str]  # what must be installed beside transformers
    source: ClassVar[str]
    kernel: ClassVar[Kernel | None]

    def __init__(self, profile: Profile) -> None:
        self.summary = profile.summary
        self.model = profile.model
        self.target = profile.target
        self.layout = profile.layout
        self.is_plan = profile.is_plan
        self.quantization = profile.model.quantization

    @abstractmethod
    def replaces(self, module: str) -> bool:
        """Whether the label makes it build a packed layer for this linear module."""

    def has_no_form_for(self, module: str) -> bool:
        """Whether it leaves this module dense whatever the label says."""
        return self.loses_expert(module) or roles.is_head(module) or is_embedding(module) or roles.is_router(module)

    def loses_expert(self, module: str) -> bool:
        """Whether the module is an expert that the model keeps in a stack, for which it has no packed layer."""
        return self._stacks_experts and roles.is_expert(module)

    @cached_property
    def _stacks_experts(self) -> bool:
        if self.runs_remote_code:
            return False
        return self.target.since("5") or self.model.config.decoder_family.naming.stacking is not None

    @property
    def runs_remote_code(self) -> bool:
        return self.model.config.has_remote_code

    def declared(self, modules: LikeModules) -> Scheme | None:
        """The settings with which it builds these modules."""
        return modules.stored_scheme

    def check_model(self) -> Iterator[Objection]:
        """Judge the label as a whole."""
        yield from ()

    def check_layer(self, name: str, spec: Spec) -> Iterator[Objection]:
        """Judge a layer that the label describes truly."""
        yield from ()
