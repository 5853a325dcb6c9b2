"""Find the module of a model that an adapter's name stands for.

An adapter names modules as transformers holds them in memory, which is not always how a checkpoint stores them.
"""

import itertools
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.blueprint import Mlp
from gptqkit.formats.architectures.stacked_experts import DOWN, GATE_UP
from gptqkit.formats.architectures.standard_names import standard_names, with_names
from gptqkit.formats.architectures.table import blueprint_of
from gptqkit.formats.dtypes import Shape
from gptqkit.formats.layouts.packed_embedding import has_tokens_as_inputs, is_embedding
from gptqkit.formats.loader_tensors import activation_scales
from gptqkit.formats.model import Model

# Releases of transformers add and drop these levels in the names of a multimodal model.
_LEVELS = frozenset({"model", "language_model"})
_NESTED_TOWER = "vision_tower.vision_model."
# transformers 5 holds GPT-NeoX's head under the usual name.
_OTHER_NAMES = {"embed_out": "lm_head"}


class Role(Enum):
    """A module's part in an MLP."""

    GATE = auto()
    UP = auto()  # or the one feeder of an MLP without a gate
    GATE_UP = auto()  # gate's outputs, and then up's
    DOWN = auto()


class Site(NamedTuple):
    """A module that an adapter can act on."""

    name: str  # the standard one
    shape: Shape  # of its weight, stored dense
    inputs_first: bool = False
    mlps: tuple[str, ...] = ()  # the MLP that it is in, or those that it holds, by their down projections' keys
    role: Role | None = None
    experts: int = 0  # how many it holds, if it is all the experts of a block. `shape` is then one's down projection

    @property
    def inputs(self) -> int:
        return self.shape[0] if self.inputs_first else self.shape[1]

    @property
    def outputs(self) -> int:
        return self.shape[1] if self.inputs_first else self.shape[0]


class Sites:
    """A model's modules, under any name that an adapter may give them."""

    def __init__(self, model: Model) -> None:
        standard = standard_names(model)
        self._as_stored = model
        self._model = with_names(model, standard)
        self._standard = {old.removesuffix(".weight"): new.removesuffix(".weight") for old, new in standard.items()}
        self._is_multimodal = not model.config.part("vision_config").is_empty or model.config.text is not model.config
        self._blueprint = blueprint_of(self._model)
        self._by_key: dict[str, Site] = {}
        for site in self._stored():
            self._add(site)
        for mlp in self._blueprint.mlps if self._blueprint else ():
            self._place(mlp)
        for down in activation_scales(self._model):  # a blueprint lists no MLP that has these
            self._give_role(down, Role.DOWN, down)
        for site in list(self._by_key.values()):
            for implied in self._implied_by(site):
                self._add(implied)
        self._add_tied_head()

    def key(self, module: str) -> str:
        """The same for every name of one module, in the source and in any conversion of it."""
        name = roles.standard_name(self._model.decoder_type, self._standard.get(module, module))
        if not self._is_multimodal:
            return _OTHER_NAMES.get(name, name)
        levels = name.replace(_NESTED_TOWER, "vision_tower.").split(".")
        return ".".join(level for level in levels if level not in _LEVELS)

    def find(self, module: str) -> Site | None:
        """The module of this name, if the model has one."""
        key = self.key(module)
        if key != module and roles.expert_of(module) and not self._is_multimodal and module not in self._standard:
            return None  # a producer's name for an expert, under which no loader holds it
        # PEFT nests one wrapper in another for the two stacks of a block's experts.
        stack = self.key(f"{module.removesuffix('.base_layer')}.0.{DOWN}").rsplit(".", 2)[0]
        return self._by_key.get(key) or self._by_key.get(stack)

    def stores(self, module: str) -> bool:
        """Whether the checkpoint has a module under this very name."""
        return self._as_stored.module(module) is not None

    def around(self, name: str) -> Site | None:
        """The innermost module in which a tensor of this name lies."""
        while name and not self.find(name):
            name = name.rpartition(".")[0]
        return self.find(name) if name else None

    def __iter__(self) -> Iterator[Site]:
        return iter(self._by_key.values())

    def _add(self, site: Site) -> None:
        self._by_key.setdefault(self.key(site.name), site)

    def _stored(self) -> Iterator[Site]:
        model = self._model
        for name, linear in model.linears.items():
            shape = (linear.spec.outputs, linear.spec.inputs)
            is_turned = has_tokens_as_inputs(model, name) or roles.stores_inputs_first(model.decoder_type, name)
            yield self._site(name, shape[::-1] if is_turned else shape)
        for name, tensor in model.tensors.items():
            if name.endswith(".weight"):
                yield self._site(name.removesuffix(".weight"), tensor.shape)
            elif name.endswith(f".experts.{DOWN}") and len(tensor.shape) == 3:
                yield from self._stacked(name.removesuffix(f".{DOWN}"), tensor.shape)

    def _site(self, name: str, shape: Shape) -> Site:
        inputs_first = is_embedding(name) or roles.stores_inputs_first(self._model.decoder_type, name)
        site = Site(name, shape, inputs_first and len(shape) == 2)
        # Without a blueprint, only a down projection's inputs are ever changed, and it shows by narrowing.
        if self._blueprint is None and len(shape) == 2 and site.inputs > site.outputs and not is_embedding(name):
            return site._replace(mlps=(self.key(name),), role=Role.DOWN)
        return site

    def _stacked(self, block: str, down_stack: Shape) -> Iterator[Site]:
        """Each expert of a block that stores them stacked."""
        count, hidden, width = down_stack
        if hidden != self._model.config.text.size_or_none("hidden_size"):
            hidden, width = width, hidden
        for number in range(count):
            down = f"{block}.{number}.{DOWN}"
            mlps = (self.key(down),)
            yield Site(down, (hidden, width), mlps=mlps, role=Role.DOWN)
            yield Site(roles.sibling(down, "gate_proj"), (width, hidden), mlps=mlps, role=Role.GATE)
            yield Site(roles.sibling(down, "up_proj"), (width, hidden), mlps=mlps, role=Role.UP)

    def _place(self, mlp: Mlp) -> None:
        """Give an MLP's modules their roles."""
        for gate in mlp.feeders[:-1]:
            self._give_role(gate, Role.GATE, mlp.down)
        self._give_role(mlp.up, Role.GATE_UP if mlp.copies == 2 else Role.UP, mlp.down)
        self._give_role(mlp.down, Role.DOWN, mlp.down)

    def _give_role(self, module: str, role: Role, down: str) -> None:
        if site := self._by_key.get(self.key(module)):
            self._by_key[self.key(module)] = site._replace(mlps=(self.key(down),), role=role)

    def _implied_by(self, site: Site) -> Iterator[Site]:
        """The modules that loaders make by joining this one with others."""
        if site.role is Role.UP and roles.fuses_gate_up(self._model.decoder_type):
            shape = (2 * site.outputs, site.inputs)
            yield site._replace(name=roles.sibling(site.name, GATE_UP), shape=shape, role=Role.GATE_UP)
        expert = roles.expert_of(site.name)
        if expert and expert.number == 0 and roles.split_of(site.name) == "row":
            keys = (self.key(f"{expert.block}.{number}.{expert.projection}") for number in itertools.count())
            downs = tuple(itertools.takewhile(self._by_key.__contains__, keys))
            yield site._replace(name=expert.block, mlps=downs, role=Role.DOWN, experts=len(downs))

    def _add_tied_head(self) -> None:
        embedding = next((site for site in self if is_embedding(site.name)), None)
        if embedding and self._model.config.ties_embeddings:
            head = self._blueprint and self._blueprint.head
            self._add(Site((head or "lm_head").removesuffix(".weight"), embedding.shape))
