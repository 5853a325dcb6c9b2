"""The blueprint of a listed decoder that lies inside a wrapper which is not listed."""

from collections import Counter
from collections.abc import Collection

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.blueprint import Blueprint, Part, Presence
from gptqkit.formats.architectures.builder import Builder, Placement, UnstatedError
from gptqkit.formats.architectures.registry import FAMILIES
from gptqkit.formats.config import ModelConfig
from gptqkit.formats.loader_tensors import is_harmless

_DECODER_KEYS = ("text_config", "llm_config", "language_config")
_KV_HEADS = "num_key_value_heads"
_REST = "parts outside the text decoder"


def wrapped_blueprint(config: ModelConfig, stored: Collection[str]) -> Blueprint | None:
    """The decoder's blueprint, with all else as a part that is not described.

    The wrapper's code may have changed the decoder, so there is none unless the layers have just the family's kinds
    of tensor. `stored` are the checkpoint's names, without `.weight`.
    """
    key = next((key for key in _DECODER_KEYS if not config.part(key).is_empty), None)
    decoder = _listed_decoder(config.part(key)) if key else None
    if decoder is None or decoder.family.build is None:
        return None
    build = decoder.family.build
    if not decoder.states(_KV_HEADS):  # a nested config leaves out whatever is its family's default
        decoder = decoder.with_setting(_KV_HEADS, decoder.default(_KV_HEADS))
    try:
        alone = Builder(decoder, stored=(), key_prefix=f"{key}.")
        build(alone)
        placement = _placement(alone.blueprint, stored)
        if placement is None:
            return None
        placed = Builder(decoder, stored, key_prefix=f"{key}.", placement=placement)
        build(placed)
    except UnstatedError:
        return None
    blueprint = placed.blueprint
    if not _has_the_same_kinds(blueprint, stored):
        return None
    _leave_the_rest_open(blueprint, stored)
    # The wrapper's code decides which level's setting counts, so only a head that neither level ties must be stored.
    may_be_tied = blueprint.tied or config.switch("tie_word_embeddings")
    blueprint.tied = may_be_tied and blueprint.head not in stored
    # Nothing is known of what else reads an MLP's channels.
    blueprint.mlps.clear()
    return blueprint


def _listed_decoder(nested: ModelConfig) -> ModelConfig | None:
    """The nested config under its family's model_type. Some give a listed class a model_type of their own."""
    if nested.family.build:
        return nested
    for family in FAMILIES.values():
        if nested.architecture == f"{family.class_prefix}ForCausalLM":
            return ModelConfig(nested.to_json() | {"model_type": family.model_type})
    return None


def _placement(alone: Blueprint, stored: Collection[str]) -> Placement | None:
    """Where the checkpoint keeps the decoder, going by the names that its layers have when it stands alone."""
    stack = next(iter(alone.stacks), "")
    usual_body = stack.partition(".")[0] + "."
    endings = {roles.wildcard(name.removeprefix(usual_body)) for name in alone.projections if name.startswith(stack)}
    marker = f".{stack.removeprefix(usual_body)}."
    bodies: Counter[str] = Counter()
    for name in stored:
        body, found, rest = name.partition(marker)
        if found and roles.wildcard(f"{marker[1:]}{rest}") in endings:
            bodies[f"{body}."] += 1
    embedding = alone.embedding.removeprefix(usual_body).removesuffix(".weight")
    # A tower's layers may have the decoder's names, but it has no token embedding.
    candidates = [body for body, _ in bodies.most_common() if body + embedding in stored]
    if len(candidates) != 1:
        return None
    body = candidates[0]
    head = str(alone.head)
    if head.startswith(usual_body):
        return Placement(body, body + head.removeprefix(usual_body))
    beside_the_body = roles.sibling(body.removesuffix("."), head)
    heads = [name for name in (beside_the_body, head, *filter(roles.is_head, stored)) if name in stored]
    return Placement(body, next(iter(heads), beside_the_body))


def _has_the_same_kinds(blueprint: Blueprint, stored: Collection[str]) -> bool:
    """Whether the decoder's layers hold each kind of weight that the blueprint has, and no other."""
    layers = f"{next(iter(blueprint.stacks))}."

    def kinds(names: Collection[str]) -> set[str]:
        inside = [name for name in names if name.startswith(layers) and not name.endswith(".bias")]
        return {roles.wildcard(name.removesuffix(".weight")) for name in inside if not is_harmless(name)}

    optional = kinds(blueprint.optional)
    return kinds(stored) - optional == kinds([*blueprint.projections, *blueprint.tensors]) - optional


def _leave_the_rest_open(blueprint: Blueprint, stored: Collection[str]) -> None:
    """Record each name that is outside the decoder, and outside its known parts, as not described."""
    stacks = tuple(f"{root}." for root in blueprint.stacks)
    rest = []
    for name in stored:
        is_known = name in blueprint.projections or name in blueprint.tensors or f"{name}.weight" in blueprint.tensors
        if not is_known and not name.startswith(stacks):
            rest.append(name)
    blueprint.parts.append(Part(_REST, tuple(sorted(rest)), Presence.NOT_DESCRIBED))
