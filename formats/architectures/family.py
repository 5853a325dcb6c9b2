"""All that is known of one model_type. Each file in families/ defines one family, or a few close ones."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gptqkit.formats.architectures.builder import Builder


class ExpertNames(NamedTuple):
    """What a producer calls the modules of one expert, inside its block. `{}` stands for the expert's number."""

    feeders: tuple[str, ...]  # gate then up, or one module with the outputs of both, in the order of the stack
    down: str

    def numbered(self, block: str, number: int) -> "ExpertNames":
        """The full names for one expert of a block, such as `model.layers.0.mlp.experts`."""
        feeders = tuple(f"{block}.{feeder.format(number)}" for feeder in self.feeders)
        return ExpertNames(feeders, f"{block}.{self.down.format(number)}")


USUAL_EXPERT_NAMES = ExpertNames(("{}.gate_proj", "{}.up_proj"), "{}.down_proj")


@dataclass(frozen=True)
class Stacking:
    """How a family keeps a layer's E experts in two tensors, `experts.gate_up_proj` and `experts.down_proj`."""

    inputs_first: bool = False  # they are [E, K, N], not [E, N, K]
    # transformers takes either order and tells them by their shape, so it reads a square one as [E, N, K].
    order_by_shape: bool = False
    interleaved: bool = False  # gate and up outputs alternate. Otherwise the gate's all come first
    biases: bool = False  # each tensor has one beside it, [E, N], whose name ends in `_bias`
    # Quantizers take the experts apart, under any of these names.
    names_apart: tuple[ExpertNames, ...] = (USUAL_EXPERT_NAMES,)


@dataclass(frozen=True)
class Naming:
    """Where a family's checkpoints depart from the usual names and forms."""

    # Gives the name that engines know for one that a producer changed. It leaves any other name as it is.
    standard_name: Callable[[str], str] | None = None
    # Modules whose dense weight is [K, N], as transformers' Conv1D keeps it.
    inputs_first: tuple[str, ...] = ()
    # It has one gate_up_proj, which GPTQModel saves as gate_proj and up_proj.
    fuses_gate_up: bool = False
    # Set where transformers loads dense experts only if they are stacked.
    stacking: Stacking | None = None
    # vLLM needs them stacked too, so only their producer reads them apart.
    stacks_experts: bool = False


@dataclass(frozen=True)
class Roles:
    """Which of a family's modules engines fuse, and how ranks split them, beyond the names that all families share.

    Each entry is the end of a module's name, with `*` for a number. It holds wherever that ending appears, in unlisted
    families too, so an ending that others use differently must be long enough to tell them apart.
    """

    fused_into: Mapping[str, str] = field(default_factory=dict)  # with the last part of the fused layer's name
    column_split: tuple[str, ...] = ()  # each rank gets some of the outputs
    row_split: tuple[str, ...] = ()  # each rank gets some of the inputs
    replicated: tuple[str, ...] = ()  # each rank gets all of it


@dataclass(frozen=True)
class Family:
    """A model_type, with the tensors that its config calls for."""

    model_type: str
    class_prefix: str  # "Llama", for LlamaForCausalLM
    # Adds every tensor to the builder. Without it, transformers is asked for them.
    build: Callable[[Builder], None] | None
    # What remote code takes for a setting that the config leaves out. transformers' own are in the loader table.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    naming: Naming = Naming()
    roles: Roles = Roles()
    # For a wrapper: its decoder's model_type, where the config has no `text_config` to name it.
    decoder: str | None = None
    # transformers has no code for it. Its checkpoints are also known by their class, since some state no model_type.
    remote_code: bool = False
