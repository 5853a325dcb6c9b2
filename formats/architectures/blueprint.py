"""The tensors that a config calls for."""

from dataclasses import dataclass, field
from typing import NamedTuple

from gptqkit.formats.dtypes import Shape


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

    @property
    def modules(self) -> tuple[str, ...]:
        return (*self.feeders, self.down)

    @property
    def up(self) -> str:
        """The feeder whose outputs reach the down projection without passing through a gate's activation."""
        return self.feeders[-1]


@dataclass
class Blueprint:
    """A model's modules and tensors, under the names that its checkpoint uses."""

    embedding: str = "model.embed_tokens.weight"
    head: str | None = None
    tied: bool = False
    layers: int = 0
    projections: dict[str, Projection] = field(default_factory=dict)
    tensors: dict[str, Shape] = field(default_factory=dict)
    optional: set[str] = field(default_factory=set)  # tensors that a checkpoint may have or lack
    mlps: list[Mlp] = field(default_factory=list)

    def lacks_bias(self, module: str) -> bool:
        """Whether the module is known, and has no bias."""
        projection = self.projections.get(module)
        return projection is not None and not projection.bias
