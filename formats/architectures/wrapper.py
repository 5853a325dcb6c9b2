"""A multimodal model: a text decoder inside a wrapper, with towers and projectors beside it."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from gptqkit.formats.architectures.builder import Builder, Placement, UnstatedError

# Where wrappers keep their decoder.
AS_TRANSFORMERS_5 = Placement("model.language_model.", "lm_head")
AS_LLAVA = Placement("language_model.model.", "language_model.lm_head")
AS_TEXT_MODEL = Placement("model.", "lm_head")


class Tower(NamedTuple):
    """An encoder of images or sound, or the projector that joins one to the decoder."""

    title: str
    roots: tuple[str, ...]  # the names that it is published and saved under
    build: Callable[[Builder, str], None]  # given the wrapper's builder and one of the roots


def wrapper(placements: tuple[Placement, ...], *towers: Tower) -> Callable[[Builder], None]:
    """A family's `build` for whichever listed decoder the config names, in one of these places, with these towers."""

    def build(model: Builder) -> None:
        decoder = model.config.decoder_family.build
        if decoder is None:
            raise UnstatedError("text_config.model_type")
        decoder(replace(text_builder(model), placement=_placement(model, placements)))
        model.blueprint.tied = model.config.ties_embeddings
        mlps = list(model.blueprint.mlps)
        for tower in towers:
            model.part(tower.title, tower.roots, tower.build)
        # Nothing rewrites a tower's channels.
        model.blueprint.mlps[:] = mlps

    return build


def text_builder(model: Builder) -> Builder:
    """The builder for the decoder's settings, which older wrappers keep flat among their own."""
    if model.config.text is model.config:
        return model
    return model.nested("text_config")


def _placement(model: Builder, placements: tuple[Placement, ...]) -> Placement:
    """The place that holds most of the stored layers, or else the first."""

    def stored_layers(placement: Placement) -> int:
        return sum(name.startswith(f"{placement.body}layers.") for name in model.stored)

    return max(placements, key=stored_layers)
