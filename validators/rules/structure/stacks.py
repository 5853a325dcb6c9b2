"""Find the stacks of numbered layers among a checkpoint's names."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import NamedTuple, TypeAlias

from gptqkit.formats.dtypes import Shape

_IN_A_STACK = re.compile(r"(.+?)\.([0-9]{1,9})\.(.+)")
_IN_AN_EXPERT = re.compile(r"((?:.+\.)?experts)\.(?:expert_)?([0-9]{1,9})\.(.+)")
_STACK_NAMES = ("layers", "layer", "h", "blocks", "block", "resblocks", "encoders", "mtp_layers", "mtp")
_CONVOLUTIONAL = re.compile(r"tokenizer|codec|vq|vae|vocoder|token2wav")
_NAMED_AS_DECODER = re.compile(r"language|llm|text|thinker")


class Domain(Enum):
    """What a stack or a nested config is for. Each value is what messages call it."""

    DRAFT = "draft layers"
    AUDIO = "audio tower"
    VISION = "vision tower"
    TEXT = "text model"


_DOMAIN_WORDS = {
    Domain.DRAFT: re.compile(r"(^|[._])mtp([._]|$)"),
    Domain.AUDIO: re.compile(r"audio|speech|sound|whisper|(^|\.)apm\."),
    Domain.VISION: re.compile(r"vision|visual|image|video|img|(^|[._])(vit|vpm|siglip|clip)([._]|$)"),
}


def domain_of(name: str) -> Domain:
    """The domain that a tensor's name or a config's key speaks of."""
    return next((domain for domain, words in _DOMAIN_WORDS.items() if words.search(name)), Domain.TEXT)


class Stored(NamedTuple):
    """What the headers say of a tensor. A packed module counts as its dense weight, outputs first."""

    shape: Shape | None  # None if it could not be read
    packed: bool = False

    @property
    def sizes(self) -> Shape | None:
        """The shape, but with a matrix's sides in order of size, since some models store theirs inputs first."""
        if self.shape is not None and len(self.shape) == 2:
            return tuple(sorted(self.shape))
        return self.shape


# Tensors, by their names within a layer or an expert.
Members: TypeAlias = dict[str, Stored]


@dataclass
class StoredLayer:
    """One layer's tensors. Those of numbered experts are apart, by their block and their number."""

    members: Members = field(default_factory=dict)
    experts: dict[str, dict[int, Members]] = field(default_factory=dict)

    def add(self, name: str, stored: Stored) -> None:
        if match := _IN_AN_EXPERT.fullmatch(name):
            block, number, inner = match.groups()
            self.experts.setdefault(block, {}).setdefault(int(number), {})[inner] = stored
        else:
            self.members[name] = stored


@dataclass
class Stack:
    """The layers under one name, such as `model.layers`."""

    root: str
    layers: dict[int, StoredLayer] = field(default_factory=dict)

    @cached_property
    def domain(self) -> Domain:
        return domain_of(self.root)

    @property
    def length(self) -> int:
        """How many layers its numbering implies."""
        return max(self.layers) + 1

    @cached_property
    def weights(self) -> int:
        """How many values its largest layer has, without experts."""
        totals = []
        for layer in self.layers.values():
            totals.append(sum(math.prod(stored.shape or ()) for stored in layer.members.values()))
        return max(totals)


def stacks_among(tensors: Mapping[str, Stored]) -> list[Stack]:
    """The stacks of a transformer's layers. Other numbered lists may skip numbers and mix any modules."""
    stacks: dict[str, Stack] = {}
    for name, stored in tensors.items():
        if match := _IN_A_STACK.fullmatch(name):
            root, number, inner = match.groups()
            if root not in stacks:
                stacks[root] = Stack(root)
            layers = stacks[root].layers
            if int(number) not in layers:
                layers[int(number)] = StoredLayer()
            layers[int(number)].add(inner, stored)
    return [stack for stack in stacks.values() if _holds_layers(stack)]


def _holds_layers(stack: Stack) -> bool:
    if stack.root.rpartition(".")[2] not in _STACK_NAMES or _CONVOLUTIONAL.search(stack.root):
        return False
    # The steps of a Sequential are single modules, with no modules inside them.
    return any("." in name for layer in stack.layers.values() for name in layer.members)


def decoder_among(stacks: list[Stack]) -> Stack | None:
    """The text decoder's stack: the one that is named so, or else the largest that belongs to no tower."""

    def likelihood(stack: Stack) -> tuple[bool, bool, int]:
        is_named_so = bool(_NAMED_AS_DECODER.search(stack.root))
        return is_named_so, "decoder" in stack.root.split("."), stack.weights * stack.length

    return max((stack for stack in stacks if stack.domain is Domain.TEXT), key=likelihood, default=None)
