"""What an engine loads of a checkpoint, with each block's experts reduced to one of each kind."""

import math
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from gptqkit.formats.architectures import roles
from gptqkit.formats.layer import Spec
from gptqkit.formats.loader_tensors import is_harmless
from gptqkit.formats.tensor import Tensor
from gptqkit.validators.engines.drafts import is_draft
from gptqkit.validators.engines.summary import ModelSummary

Form = TypeVar("Form", bound=Hashable)

_IN_A_LAYER = re.compile(r"(.*?)\.(\d+)\.(.*)")
_BESIDE_THE_DECODER = re.compile(r"visual|vision|audio|projector|connector|merger|resampler")


class Piece(NamedTuple):
    """A packed module or a plain tensor. `copies` counts the experts that have one like it."""

    name: str
    form: Spec | Tensor
    copies: int = 1

    @property
    def module(self) -> str:
        if isinstance(self.form, Spec):
            return self.name
        return self.name.removesuffix(".weight").removesuffix(".bias")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that it has as a dense tensor."""
        if isinstance(self.form, Spec):
            return (self.form.outputs, self.form.inputs)
        return self.form.shape

    @property
    def elements(self) -> int:
        return math.prod(self.shape) * self.copies


class Inventory(NamedTuple):
    """The pieces that are loaded, and the shapes in each of the decoder's layers, by their names within it."""

    pieces: list[Piece]
    layers: list[dict[str, tuple[int, ...]]]


def is_beside_the_decoder(name: str) -> bool:
    """Whether the name belongs to a tower, or to what joins one to the decoder."""
    return _BESIDE_THE_DECODER.search(name) is not None


def inventory_of(summary: ModelSummary) -> Inventory:
    """The model's inventory, which is taken once for all targets."""
    return summary.remembered("inventory", lambda: _take_inventory(summary))


def _take_inventory(summary: ModelSummary) -> Inventory:
    pieces = [piece for piece in _stored_pieces(summary) if _is_loaded(summary, piece)]
    stack = _decoder_stack(pieces)
    depth = summary.model.config.layers
    loaded = []
    layers: dict[int, dict[str, tuple[int, ...]]] = {}
    for piece in pieces:
        place = _IN_A_LAYER.fullmatch(piece.name)
        if place and place[1] == stack:
            number = int(place[2])
            if depth and number >= depth:  # a draft layer, in a wrapper's decoder
                continue
            layers.setdefault(number, {})[place[3].removesuffix(".weight")] = piece.shape
        loaded.append(piece)
    return Inventory(loaded, [layers[number] for number in sorted(layers)])


def _stored_pieces(summary: ModelSummary) -> Iterator[Piece]:
    model = summary.model
    specs = {name: linear.spec for name, linear in model.linears.items()}
    for name, copies in _one_of_each_kind(specs):
        yield Piece(name, specs[name], copies)
    for name, copies in _one_of_each_kind({name: tensor.shape for name, tensor in model.tensors.items()}):
        yield Piece(name, model.tensors[name], copies)


def _one_of_each_kind(forms: Mapping[str, Form]) -> Iterator[tuple[str, int]]:
    """The names, less those that repeat another in a further expert, each with how many it stands for."""
    firsts: dict[tuple[str, str, Form], str] = {}
    copies: Counter[str] = Counter()
    for name, form in forms.items():
        block, _, in_block = name.partition(".experts.")
        number, _, in_expert = in_block.partition(".")
        first = firsts.setdefault((block, in_expert, form), name) if number.isdigit() else name
        copies[first] += 1
    return iter(copies.items())


def _is_loaded(summary: ModelSummary, piece: Piece) -> bool:
    model = summary.model
    blueprint = summary.blueprint
    if is_draft(model, piece.name) or is_harmless(piece.name):
        return False
    if is_beside_the_decoder(piece.name):
        # The decoder's own class builds no tower. Remote code often gives that name to a whole multimodal model.
        return model.config.has_remote_code or not str(model.config.architecture).endswith("ForCausalLM")
    if piece.name.endswith(".bias"):
        return not (blueprint and blueprint.lacks_bias(piece.module))
    is_tied = blueprint.tied if blueprint else model.config.ties_embeddings
    return not (is_tied and roles.is_head(piece.module) and isinstance(piece.form, Tensor))


def _decoder_stack(pieces: list[Piece]) -> str | None:
    """The name under which the decoder's layers are numbered: that of the largest stack outside the towers."""
    sizes: Counter[str] = Counter()
    for piece in pieces:
        place = _IN_A_LAYER.fullmatch(piece.name)
        if place and not is_beside_the_decoder(piece.name):
            sizes[place[1]] += piece.elements
    return max(sizes, key=sizes.__getitem__, default=None)
