"""A multimodal model: a text decoder inside a wrapper, with towers and projectors beside it."""

from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from gptqkit.formats.architectures.blueprint import Part, Presence
from gptqkit.formats.architectures.builder import Builder, Placement, UnstatedError

# Where wrappers keep their decoder.
AS_TRANSFORMERS_5 = Placement("model.language_model.", "lm_head")
AS_LLAVA = Placement("language_model.model.", "language_model.lm_head")
AS_TEXT_MODEL = Placement("model.", "lm_head")
# A class without a head, such as Qwen3VLModel, has one level less.
_WITHOUT_HEAD = (Placement("language_model.", "lm_head"), Placement("", "lm_head"))

_TIE_KEY = "tie_word_embeddings"


class Tie(Enum):
    """Whose `tie_word_embeddings` transformers follows."""

    WRAPPER = auto()
    DECODER = auto()
    EITHER = auto()


class Projector(NamedTuple):
    """What joins a tower to the decoder."""

    title: str
    roots: tuple[str, ...]  # the names that it is published and saved under
    build: Callable[[Builder, str], None]  # given the wrapper's builder and one of the roots


class Tower(NamedTuple):
    """An encoder of images or sound."""

    title: str
    roots: tuple[str, ...]  # the names that it is published and saved under
    build: Callable[[Builder, str], None]  # given a builder for its own config and one of the roots
    projectors: tuple[Projector, ...] = ()
    config_key: str = "vision_config"


def either_level(*names: str) -> tuple[str, ...]:
    """The names at the top, where most makers publish them, and under `model`, where transformers 5 holds them."""
    return (*names, *(f"model.{name}" for name in names))


def wrapper(placements: tuple[Placement, ...], *towers: Tower, tie: Tie = Tie.WRAPPER) -> Callable[[Builder], None]:
    """A family's `build` for whichever listed decoder the config names, in one of these places, with these towers."""

    def build(model: Builder) -> None:
        _add_decoder(model, placements)
        model.blueprint.tied = _is_tied(model, tie)
        decoder_mlps = list(model.blueprint.mlps)
        for tower in towers:
            _add_tower(model, tower)
        # Nothing rewrites a tower's channels.
        model.blueprint.mlps[:] = decoder_mlps

    return build


def _add_decoder(model: Builder, placements: tuple[Placement, ...]) -> None:
    decoder = model.config.decoder_family.build
    is_in_a_wrapper = model.placement is not None  # a config may name a wrapper, even itself, as its decoder
    if decoder is None or is_in_a_wrapper:
        raise UnstatedError("text_config.model_type")
    if _is_text_only(model):
        placements = (AS_TEXT_MODEL, *placements)
    if not model.has_head:
        placements = (*placements, *_WITHOUT_HEAD)
    decoder(replace(model.text, placement=_placement(model, placements)))


def unwrapped(model: Builder, placement: Placement) -> Builder:
    """The builder for a decoder that may have been taken out of its wrapper, with the names that it had there."""
    if model.placement is None and f"{placement.body}embed_tokens" in model.stored:
        return replace(model, placement=placement)
    return model


def _is_tied(model: Builder, tie: Tie) -> bool:
    """Whether loaders take the embedding for the head."""
    by_wrapper = model.config.switch(_TIE_KEY)
    by_decoder = model.config.text.switch(_TIE_KEY)
    if tie is Tie.DECODER or _is_text_only(model):
        return by_decoder
    if tie is Tie.EITHER:
        return by_wrapper or by_decoder
    # Mistral Small states nothing, and has a head of its own that the wrapper's default would deny.
    # transformers 4 follows the decoder, and later loaders keep a stored head that differs from the embedding.
    if not model.config.states(_TIE_KEY) and model.blueprint.head in model.stored:
        return by_wrapper and by_decoder
    return by_wrapper


def _is_text_only(model: Builder) -> bool:
    """Whether the config names the decoder's class, which loads no tower."""
    return str(model.config.architecture).endswith("ForCausalLM")


def _placement(model: Builder, placements: tuple[Placement, ...]) -> Placement:
    """The place that holds most of the stored layers, or else the first. Loaders find the head in any of them."""

    def stored_layers(placement: Placement) -> int:
        stack = f"{placement.body}layers."
        return sum(name.startswith(stack) for name in model.stored)

    fullest = max(placements, key=stored_layers)
    for placement in (fullest, *placements):
        if placement.head in model.stored:
            return Placement(fullest.body, placement.head)
    return fullest


def _add_tower(model: Builder, tower: Tower) -> None:
    """Add a tower and its projectors. A tower that is stored is of no use without them, so they must be too."""
    own = model.nested(tower.config_key)
    pieces: list[Tower | Projector] = [tower, *tower.projectors]
    is_expected = not own.config.is_empty and not _is_text_only(model)
    if not is_expected and not any(model.holds(piece.roots) for piece in pieces):
        return
    if own.config.is_empty:
        for piece in pieces:
            model.blueprint.parts.append(Part(piece.title, piece.roots, Presence.NOT_DESCRIBED))
        return

    own.part(tower.title, _likeliest_first(model, tower.roots), tower.build)
    for projector in tower.projectors:
        roots = _likeliest_first(model, projector.roots)
        model.part(projector.title, roots, projector.build, required=model.holds(tower.roots))


def _likeliest_first(model: Builder, roots: tuple[str, ...]) -> tuple[str, ...]:
    """The roots, with those first that lie on the decoder's level, so that what is missing gets a fitting name."""
    decoder_is_inside = model.blueprint.embedding.startswith(AS_TRANSFORMERS_5.body)
    return tuple(sorted(roots, key=lambda root: root.startswith("model.") != decoder_is_inside))
