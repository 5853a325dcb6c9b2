"""The tensors that a config calls for."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from gptqkit.formats.dtypes import Shape


class Size(NamedTuple):
    """A width or a count, with where it comes from."""

    value: int
    source: str  # the config keys behind it, for messages
    key: str | None = None  # the one key that states it, if one does. Padding can then change it


class Projection(NamedTuple):
    """A linear module, which may be stored packed or dense."""

    inputs: int
    outputs: int
    bias: bool = False
    inputs_from: str = "hidden_size"  # the config keys behind each size, for messages
    outputs_from: str = "hidden_size"


class Mlp(NamedTuple):
    """Modules joined by hidden channels that nothing else sees, so the channels may be reordered or padded."""

    feeders: tuple[str, ...]  # gate then up, or the one fused or ungated module
    down: str
    width: int
    width_key: str | None  # None where no config key gives the width alone
    gated: bool = True
    copies: int = 1  # how often a feeder's outputs hold the channels: twice where gate and up are one module
    up_is_linear: bool = True  # nothing clamps or shifts the up projection's outputs

    @property
    def can_rescale(self) -> bool:
        """Whether a factor on the up projection's outputs reaches the down projection unchanged."""
        return self.gated and self.up_is_linear

    @property
    def modules(self) -> tuple[str, ...]:
        return (*self.feeders, self.down)

    @property
    def up(self) -> str:
        """The feeder whose outputs reach the down projection without passing through a gate's activation."""
        return self.feeders[-1]


class Presence(Enum):
    """What a checkpoint has of a part that its config declares."""

    STORED = auto()  # some of it, at least, so the blueprint calls for all of it
    ABSENT = auto()
    NOT_DESCRIBED = auto()  # it is there, but the config leaves out its sizes


class Part(NamedTuple):
    """A tower, a projector or the draft layers."""

    title: str
    roots: tuple[str, ...]  # the name that it is stored under, or else those that it could have
    presence: Presence


@dataclass
class Blueprint:
    """A model's modules and tensors, under the names that its checkpoint uses."""

    embedding: str = "model.embed_tokens.weight"
    head: str | None = None
    tied: bool = False
    stacks: dict[str, Size] = field(default_factory=dict)  # how many layers each has, the decoder's first
    projections: dict[str, Projection] = field(default_factory=dict)
    tensors: dict[str, Shape] = field(default_factory=dict)
    optional: set[str] = field(default_factory=set)  # tensors that a checkpoint may have or lack
    transposable: set[str] = field(default_factory=set)  # stacks of matrices that loaders take either way round
    mlps: list[Mlp] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)

    @property
    def layers(self) -> int:
        """How many layers the decoder has, or 0 if that is not known."""
        return next((count.value for count in self.stacks.values()), 0)

    def include(self, part: "Blueprint") -> None:
        """Call for a part's tensors too."""
        self.stacks |= part.stacks
        self.projections |= part.projections
        self.tensors |= part.tensors
        self.optional |= part.optional
        self.transposable |= part.transposable
        self.mlps += part.mlps

    def count_among(self, modules: Collection[str]) -> int:
        """How many of its modules and tensors are among these names, which lack `.weight`."""
        return sum(name.removesuffix(".weight") in modules for name in (*self.projections, *self.tensors))

    def lacks_bias(self, module: str) -> bool:
        """Whether the module is known, and has no bias."""
        projection = self.projections.get(module)
        return projection is not None and not projection.bias
