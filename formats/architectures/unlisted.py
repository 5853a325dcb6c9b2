"""A blueprint from transformers' own model code, for a family that is not listed."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.blueprint import Blueprint, Part, Presence, Projection, Size
from gptqkit.formats.architectures.meta_model import installed_transformers_knows, meta_module, quiet_transformers
from gptqkit.formats.config import ModelConfig
from gptqkit.formats.model import Model

# With no more than this share of its kinds of name in common, a checkpoint follows another naming.
_SAME_NAMING = 0.9
_SIZE_SOURCE = "the size that the config implies"
_TOWER = re.compile(r"((?:model\.)?(?:visual|vision_tower|vision_model|audio_tower|multi_modal_projector))\.")
_DRAFTS = re.compile(r"((?:[a-z_]+\.)*?mtp(?:_\w+)?)\.")
_STACK = re.compile(r"(.+?)\.([0-9]+)\.")


class _Ends(NamedTuple):
    """The parameters that are the embedding and the head."""

    embedding: Any
    head: Any | None


def fallback_blueprint(model: Model) -> Blueprint | str:
    """The blueprint, or the reason why there is none."""
    config = model.config
    if config.has_remote_code:
        return "the model brings its own code, which gptqkit never runs"
    if not installed_transformers_knows(config.model_type):
        return f"neither gptqkit nor the installed transformers knows the model_type {config.model_type!r}"
    if config.exceeds_limits():
        return "the config's layer or expert count is beyond any real model's"
    try:
        candidates = meta_blueprints(config)
    except Exception as error:  # model code raises what it likes on a config that it dislikes
        return f"transformers cannot build the model ({type(error).__name__}: {str(error)[:200]})"

    stored = _name_patterns([*model.linears, *model.tensors])
    packed = _name_patterns(model.linears)
    agreements = [_agreement(stored, packed, blueprint) for blueprint in candidates]
    best = max(agreements)
    if best.share <= _SAME_NAMING:
        return "its tensors are not named as transformers names them"
    blueprint = candidates[agreements.index(best)]
    names = [*model.linears, *model.unreadable, *model.tensors]
    _record_towers(blueprint, names)
    _record_drafts(blueprint, config, names)
    return blueprint


def _record_towers(blueprint: Blueprint, stored: list[str]) -> None:
    """Record the towers and projectors of which nothing is stored, and no longer call for their tensors."""
    expected = [*blueprint.projections, *blueprint.tensors]
    absent = _roots(_TOWER, expected) - _roots(_TOWER, stored)
    for root in sorted(absent):
        blueprint.parts.append(Part(f"part `{root}`", (root,), Presence.ABSENT))
    for name in expected:
        if _roots(_TOWER, [name]) & absent:
            blueprint.projections.pop(name, None)
            blueprint.tensors.pop(name, None)


def _record_drafts(blueprint: Blueprint, config: ModelConfig, stored: list[str]) -> None:
    """Record the draft layers, which transformers seldom builds. They have a name of their own, or follow the rest."""
    if _roots(_DRAFTS, blueprint.projections):
        return
    roots = _roots(_DRAFTS, stored)
    stack = next(iter(blueprint.stacks), None)
    if stack is not None:
        for draft in range(config.text.draft_layers):
            layer = f"{stack}.{blueprint.layers + draft}"
            if any(name.startswith(f"{layer}.") for name in stored):
                roots.add(layer)
    if roots:
        blueprint.parts.append(Part("draft layers", tuple(sorted(roots)), Presence.NOT_DESCRIBED))
    elif config.text.draft_layers:
        blueprint.parts.append(Part("draft layers", (), Presence.ABSENT))


def _roots(pattern: re.Pattern[str], names: Iterable[str]) -> set[str]:
    return {match[1] for name in names if (match := pattern.match(name))}


class _Agreement(NamedTuple):
    """How well a blueprint's names match a checkpoint's. The greater is the better."""

    share: float
    common_patterns: int


def _agreement(stored: set[str], packed: set[str], blueprint: Blueprint) -> _Agreement:
    expected = _name_patterns([*blueprint.projections, *blueprint.tensors])
    common = len(stored & expected)
    if not packed <= expected:
        return _Agreement(0.0, common)
    # Names missing on both sides mean another naming, which must not be reported as missing tensors.
    if expected - stored - {blueprint.head} and stored - expected:
        return _Agreement(common / len(stored), common)
    return _Agreement(1.0, common)


def _name_patterns(names: Iterable[str]) -> set[str]:
    return {roles.wildcard(name.removesuffix(".weight")) for name in names if not name.endswith(".bias")}


def meta_blueprints(config: ModelConfig) -> list[Blueprint]:
    """Two blueprints: one with the names that transformers saves, and one with those it holds in memory."""
    with quiet_transformers():
        from transformers.core_model_loading import revert_weight_conversion

        module = meta_module(config.to_json())
        held = dict(module.named_parameters(remove_duplicate=False))
        buffers = {name: value for name, value in module.state_dict().items() if name not in held}
        # A router's correction bias is a buffer, but it is trained, so no loader can rebuild it.
        held |= {name: value for name, value in buffers.items() if name.endswith("correction_bias")}
        optional = {*buffers, *revert_weight_conversion(module, dict(buffers))}
        head = module.get_output_embeddings()
        ends = _Ends(module.get_input_embeddings().weight, None if head is None else head.weight)
        saved = revert_weight_conversion(module, dict(held))
        return [_blueprint(config, state, ends, optional - state.keys()) for state in (saved, held)]


def _blueprint(config: ModelConfig, state: dict[str, Any], ends: _Ends, optional: set[str]) -> Blueprint:
    """The blueprint of a model whose parameters have these names."""
    embedding_names = [name for name, value in state.items() if value is ends.embedding]
    embedding = min(embedding_names, key=_looks_like_a_head, default="")
    head_names = [name for name, value in state.items() if value is ends.head and name != embedding]
    head = head_names[0].removesuffix(".weight") if head_names else None

    # A tensor with several names is saved under one of them. A tied head has a rule of its own.
    uses = Counter(id(value) for value in state.values())
    if head and len(embedding_names) == 2:
        del uses[id(ends.embedding)]
    aliases = {name for name, value in state.items() if uses[id(value)] > 1}

    projections = {}
    for name, value in state.items():
        module, _, part = name.rpartition(".")
        if part == "weight" and value.dim() == 2 and (name not in embedding_names or module == head):
            projections[module] = _projection(config, module, tuple(value.shape), f"{module}.bias" in state)
    tensors = {}
    for name, value in state.items():
        module, _, part = name.rpartition(".")
        in_a_projection = module in projections and part in ("weight", "bias")
        is_tied_copy = name in embedding_names and name != embedding
        if not in_a_projection and not is_tied_copy:
            tensors[name] = tuple(value.shape)
    tied = ends.head is ends.embedding
    return Blueprint(embedding, head, tied, _stacks(config, state), projections, tensors, optional | aliases)


def _stacks(config: ModelConfig, names: Iterable[str]) -> dict[str, Size]:
    """The numbered lists of modules, with the decoder's layers first."""
    lengths: dict[str, int] = {}
    for name in names:
        if match := _STACK.match(name):
            lengths[match[1]] = max(lengths.get(match[1], 0), int(match[2]) + 1)
    stacks = {root: Size(length, f"the length of {root}") for root, length in lengths.items()}
    for root, length in lengths.items():
        if length == config.text.layers and not _TOWER.match(root):
            level = "" if config.text is config else "text_config."
            del stacks[root]
            return {root: Size(length, f"{level}num_hidden_layers")} | stacks
    return stacks


def _looks_like_a_head(name: str) -> bool:
    return roles.is_head(name.removesuffix(".weight")) or "head" in name


def _projection(config: ModelConfig, module: str, shape: tuple[int, int], bias: bool) -> Projection:
    inputs, outputs = shape if roles.stores_inputs_first(config.model_type, module) else shape[::-1]
    return Projection(inputs, outputs, bias, _SIZE_SOURCE, _SIZE_SOURCE)
