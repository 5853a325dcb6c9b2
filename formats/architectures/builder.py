"""The steps by which a family describes its tensors."""

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, NamedTuple

from gptqkit.formats import limits
from gptqkit.formats.architectures.blueprint import Blueprint, Projection
from gptqkit.formats.faults import LIMIT_EXCEEDED, unreadable

if TYPE_CHECKING:
    from gptqkit.formats.config import ModelConfig


class Size(NamedTuple):
    """A width, with the config keys that give it."""

    value: int
    source: str


class Builder:
    """Collects a blueprint. `stored` holds the checkpoint's module names, which pick among a family's spellings."""

    def __init__(self, config: "ModelConfig", stored: Collection[str], has_head: bool) -> None:
        self.config = config
        self.stored = stored
        self.blueprint = Blueprint()
        self._has_head = has_head

    def size(self, key: str, default: int | None = None) -> Size:
        return Size(self.config.size(key, default), key)

    @property
    def hidden(self) -> Size:
        return self.size("hidden_size")

    def root(self, usual: str, first_inside: str) -> str:
        """The prefix of the model's body. Checkpoints of a bare model, and some old ones, leave it off."""
        return "" if first_inside in self.stored else usual

    def layer_numbers(self, key: str = "num_hidden_layers") -> Iterator[int]:
        """Count through the layers, and stop a config that asks for more modules than any model has."""
        self.blueprint.layers = self.config.size(key, limit=limits.LAYERS)
        for number in range(self.blueprint.layers):
            yield number
            if len(self.blueprint.projections) > limits.TENSORS:
                message = f"The config asks for over {limits.TENSORS:,} modules."
                raise unreadable(LIMIT_EXCEEDED, message, "config.json", cause="modules")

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
        self.blueprint.projections[name] = Projection(inputs.value, outputs.value, bias, inputs.source, outputs.source)

    def embedding_and_head(self, embedding: str, width: Size, head: str = "lm_head", head_bias: bool = False) -> None:
        """Add the token embedding, and the head if the model's class has one."""
        vocabulary = self.size("vocab_size")
        self.blueprint.embedding = f"{embedding}.weight"
        self.tensor(self.blueprint.embedding, vocabulary.value, width.value)
        self.blueprint.tied = self.config.switch("tie_word_embeddings")
        if self._has_head:
            self.blueprint.head = head
            self.projection(head, width, vocabulary, head_bias)
