"""The steps by which a family describes its tensors."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, NamedTuple

from gptqkit.formats import limits
from gptqkit.formats.architectures.blueprint import Blueprint, Part, Presence, Projection, Size
from gptqkit.formats.faults import LIMIT_EXCEEDED, unreadable

if TYPE_CHECKING:
    from gptqkit.formats.config import ModelConfig

# A word with an underscore in it and no dot beside it, such as `head_dim`.
_BARE_KEY = re.compile(r"(?<![\w.])[a-z]\w*_\w+(?![\w.])")


class UnstatedError(LookupError):
    """The config leaves out a size that has no known default."""


class Placement(NamedTuple):
    """Where a wrapper keeps its decoder."""

    body: str  # the prefix of the embedding, the layers and the last norm
    head: str


@dataclass(frozen=True)
class Builder:
    """Adds to a blueprint what one config calls for: the whole model's, or a nested one."""

    config: "ModelConfig"
    stored: Collection[str]  # the checkpoint's module names, which pick among a family's spellings
    has_head: bool = True
    blueprint: Blueprint = field(default_factory=Blueprint)
    key_prefix: str = ""  # where the config lies in config.json, such as "text_config."
    placement: Placement | None = None  # set for a decoder inside a wrapper

    # Sizes

    def size(self, key: str, default: int | None = None, limit: int = limits.DIMENSION) -> Size:
        """A size that one setting gives."""
        name = self.key_prefix + key
        return Size(self.config.size(key, default, limit), source=name, key=name)

    @cached_property
    def hidden(self) -> Size:
        return self.size("hidden_size")

    # Names

    def root(self, usual: str, first_inside: str) -> str:
        """The prefix of the model's body. Checkpoints of a bare model, and some old ones, leave it off."""
        if self.placement:
            return self.placement.body
        return "" if first_inside in self.stored else usual

    def layers(self, stack: str, key: str = "num_hidden_layers") -> Iterator[tuple[str, int]]:
        """The name and number of each layer of a stack, such as `model.layers`."""
        count = self.size(key, limit=limits.LAYERS)
        self.blueprint.stacks[stack] = count
        for number in range(count.value):
            yield f"{stack}.{number}", number
            if len(self.blueprint.projections) > limits.TENSORS:
                message = f"The config asks for over {limits.TENSORS:,} modules."
                raise unreadable(LIMIT_EXCEEDED, message, "config.json", cause="modules")

    # Tensors

    def tensor(self, name: str, *shape: int) -> None:
        """Add a tensor that is never packed."""
        self.blueprint.tensors[name] = shape

    def norm(self, name: str, *shape: int, bias: bool = False) -> None:
        """Add a norm, by default over the hidden size."""
        shape = shape or (self.hidden.value,)
        self.tensor(f"{name}.weight", *shape)
        if bias:
            self.tensor(f"{name}.bias", *shape)

    def projection(self, name: str, inputs: Size, outputs: Size, bias: bool = False) -> None:
        """Add a linear module."""
        inputs_from = _with_key_prefix(self.key_prefix, inputs.source)
        outputs_from = _with_key_prefix(self.key_prefix, outputs.source)
        self.blueprint.projections[name] = Projection(inputs.value, outputs.value, bias, inputs_from, outputs_from)

    def optional(self, *names: str) -> None:
        """Allow tensors that a checkpoint may have or lack, such as buffers that loaders rebuild."""
        self.blueprint.optional.update(names)

    def embedding_and_head(
        self,
        embedding: str,
        width: Size,
        head: str = "lm_head",
        head_bias: bool = False,
        vocabulary: Size | None = None,
    ) -> None:
        """Add the token embedding, and the head if the model's class has one."""
        vocabulary = vocabulary or self.size("vocab_size")
        self.blueprint.embedding = f"{embedding}.weight"
        self.tensor(self.blueprint.embedding, vocabulary.value, width.value)
        self.blueprint.tied = self.config.switch("tie_word_embeddings")
        if self.has_head:
            self.blueprint.head = self.placement.head if self.placement else head
            self.projection(self.blueprint.head, width, vocabulary, head_bias)

    # Composition

    def nested(self, key: str) -> "Builder":
        """A builder for the same blueprint that reads a nested config, such as `vision_config`."""
        return replace(self, config=self.config.part(key), key_prefix=f"{self.key_prefix}{key}.")

    @property
    def text(self) -> "Builder":
        """The builder for the decoder's settings, which older wrappers keep flat among their own."""
        if self.config.text is self.config:
            return self
        return self.nested("text_config")

    def holds(self, roots: tuple[str, ...]) -> bool:
        """Whether the checkpoint has anything at or under one of these names."""
        prefixes = tuple(f"{root}." for root in roots)
        return any(name.startswith(prefixes) or name in roots for name in self.stored)

    def part(
        self, title: str, roots: tuple[str, ...], build: Callable[["Builder", str], None], required: bool = False
    ) -> None:
        """Add a tower, a projector or draft layers: a part without which the text model still serves.

        `roots` are the names that the part is known under, and `build` is given one of them. If the checkpoint has
        none of it, the part is recorded as absent and calls for no tensors, unless it is `required`.
        """
        if not required and not self.holds(roots):
            self.blueprint.parts.append(Part(title, roots, Presence.ABSENT))
            return
        spellings = {root: Blueprint() for root in roots}
        try:
            for root, spelling in spellings.items():
                build(replace(self, blueprint=spelling), root)
        except UnstatedError:
            self.blueprint.parts.append(Part(title, roots, Presence.NOT_DESCRIBED))
            return
        best = max(roots, key=lambda root: spellings[root].count_among(self.stored))
        self.blueprint.include(spellings[best])
        self.blueprint.parts.append(Part(title, (best,), Presence.STORED))


@cache
def _with_key_prefix(prefix: str, source: str) -> str:
    """A size's source, with the place of its config before each key that lacks it."""
    return _BARE_KEY.sub(lambda key: prefix + key[0], source)
