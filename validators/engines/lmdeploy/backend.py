"""What lmdeploy's two engines each answer, and what they have in common."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from gptqkit.formats.architectures import roles
from gptqkit.formats.dtypes import DType
from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.base import Layout
from gptqkit.formats.quantization_schemes import Scheme
from gptqkit.validators.engines import towers
from gptqkit.validators.engines.drafts import is_draft
from gptqkit.validators.engines.objections import Objection
from gptqkit.validators.engines.profile import Profile
from gptqkit.validators.engines.summary import LikeModules

# More names of towers and projectors, in the multimodal models that bring their own code.
_REMOTE_TOWER = re.compile(r"(model\.|transformer\.)?(vision|vit|mlp1|mm_projector)\.")


class Backend(ABC):
    """One of lmdeploy's engines, judging the checkpoint of a profile."""

    name: ClassVar[str]  # as --backend takes it
    kernel: ClassVar[Kernel | None]
    first_with_rope_parameters: ClassVar[str]

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.summary = profile.summary
        self.model = profile.model
        self.target = profile.target
        self.layout = profile.layout
        self.release = profile.release

    @property
    @abstractmethod
    def output_layouts(self) -> tuple[Layout, ...]:
        """The layouts that it reads rightly, best first."""

    @property
    @abstractmethod
    def float_type(self) -> DType:
        """The float type in which it runs a packed model."""

    @abstractmethod
    def cannot_open(self) -> Objection | None:
        """Why it would not get as far as the layers."""

    @abstractmethod
    def check_model(self) -> Iterator[Objection]:
        """Judge what concerns more than one module."""

    @abstractmethod
    def check_layer(self, name: str, spec: Spec) -> Iterator[Objection]:
        """Judge a layer of the decoder that the config describes truly."""

    @abstractmethod
    def must_be_dense(self, name: str) -> bool:
        """Whether it has no packed form of this module of the decoder."""

    @abstractmethod
    def declared(self, modules: LikeModules) -> Scheme | None:
        """The settings that it reads from the config for these modules. None if it takes them to be dense."""

    def doubt_of_packed(self, name: str) -> Objection | None:
        """For a module that a plan stores dense: the doubt, if it is not known to be refused when packed."""
        return None

    def dense_projections(self) -> list[str]:
        """The decoder's dense projections, in a checkpoint that has packed ones."""
        if not self.layout.is_packed:
            return []
        dense = [
            name for name in self.summary.dense_modules if not is_in_tower(name) and not is_draft(self.model, name)
        ]
        return [name for name in dense if roles.split_of(name) != "none"]

    def check_attention_cut(self, name: str, spec: Spec, source: str) -> Iterator[Objection]:
        """Each engine pads or shares out the MLP by whole groups, so the ranks can cut a group only in attention."""
        if is_in_attention(name) and self.profile.cuts_group(name, spec) and not spec.short_last_group:
            cut = self.profile.refuse_partial_group(name, spec, source)
            if cut:
                yield cut


def is_in_tower(module: str) -> bool:
    """Whether the module comes before the decoder. lmdeploy builds those in floats, whatever the config says."""
    return towers.is_in_tower(module) or _REMOTE_TOWER.match(module) is not None


def is_in_attention(module: str) -> bool:
    return "attn." in module or "attention." in module
