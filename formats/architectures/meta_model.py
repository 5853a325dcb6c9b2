"""A blueprint from transformers' own model code, for the architectures that the table lacks."""

import importlib.util
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.blueprint import Blueprint, Projection
from gptqkit.formats.containers.json_file import Json, as_int
from gptqkit.formats.model import Model

_SAME_NAMING = 0.9


@cache
def _model_type_tables() -> str:
    spec = importlib.util.find_spec("transformers")
    folder = Path(spec.origin).parent / "models" / "auto" if spec and spec.origin else None
    paths = [folder / name for name in ("configuration_auto.py", "auto_mappings.py")] if folder else []
    return "".join(path.read_text(encoding="utf-8") for path in paths if path.is_file())


def installed_transformers_knows(model_type: str) -> bool:
    """Read from its source, since importing it takes seconds."""
    return bool(model_type) and f'"{model_type}"' in _model_type_tables()


@contextmanager
def quiet_transformers() -> Iterator[None]:
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.set_verbosity(level)


def meta_module(config: Json) -> Any:
    """The model with no storage behind its tensors. Only transformers' own classes are used, never remote code."""
    import torch
    import transformers

    settings = {key: value for key, value in config.items() if key not in ("auto_map", "attn_implementation")}
    settings = {key: value for key, value in settings.items() if not key.startswith("_")}
    parsed = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(_with_special_floats(settings))
    names = config.get("architectures")
    named: Any = getattr(transformers, str(names[0]), None) if names else None
    with torch.device("meta"):
        if transformers.PreTrainedModel in getattr(named, "__mro__", ()):
            return named._from_config(parsed)
        if names:
            raise ValueError(f"transformers has no class {names[0]}")
        return transformers.AutoModelForCausalLM.from_config(parsed, trust_remote_code=False)


def _with_special_floats(value: Any) -> Any:
    """transformers saves infinity as {"__float__": "Infinity"}."""
    if isinstance(value, list):
        return [_with_special_floats(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:
        return float(value["__float__"])
    return {key: _with_special_floats(item) for key, item in value.items()}


def meta_blueprints(config: Json) -> list[Blueprint]:
    """One with the names that transformers saves, and one with those it holds in memory."""
    with quiet_transformers():
        from transformers.core_model_loading import revert_weight_conversion

        module = meta_module(config)
        held = dict(module.named_parameters(remove_duplicate=False))
        buffers = {name: value for name, value in module.state_dict().items() if name not in held}
        held |= {name: value for name, value in buffers.items() if name.endswith("correction_bias")}
        spare = {*buffers, *revert_weight_conversion(module, dict(buffers))}
        head, embedding = module.get_output_embeddings(), module.get_input_embeddings()
        tied = head is not None and head.weight is embedding.weight
        return [
            _blueprint(config, state, head, embedding, tied, spare - state.keys())
            for state in (revert_weight_conversion(module, dict(held)), held)
        ]


def _blueprint(
    config: Json, state: dict[str, Any], head: Any, embedding: Any, tied: bool, spare: set[str]
) -> Blueprint:
    blueprint = Blueprint(head=None, tied=tied, layers=as_int(config.get("num_hidden_layers")) or 0)
    shared = [name for name, value in state.items() if value is embedding.weight]
    heads = [name for name, value in state.items() if head is not None and value is head.weight]
    blueprint.embedding = min(shared, key=lambda name: roles.is_head(name[:-7]) or "head" in name, default="")
    blueprint.head = next((name[:-7] for name in heads if name != blueprint.embedding), None)
    # A tensor with several names is saved under one of them.
    uses = Counter(map(id, state.values()))
    if len(shared) == 2 and blueprint.head:
        del uses[id(embedding.weight)]
    blueprint.optional = spare | {name for name, value in state.items() if uses[id(value)] > 1}
    for name, value in state.items():
        module, _, part = name.rpartition(".")
        if part == "weight" and value.dim() == 2 and (name not in shared or module == blueprint.head):
            outputs, inputs = value.shape
            if roles.stores_inputs_first(str(config["model_type"]), module):
                outputs, inputs = inputs, outputs
            sizes = "the size that the config implies"
            blueprint.projections[module] = Projection(inputs, outputs, f"{module}.bias" in state, sizes, sizes)
    for name, value in state.items():
        module, _, part = name.rpartition(".")
        is_tied_copy = name in shared and name != blueprint.embedding
        if not is_tied_copy and (module not in blueprint.projections or part not in ("weight", "bias")):
            blueprint.tensors[name] = tuple(value.shape)
    return blueprint


def fallback_blueprint(model: Model) -> Blueprint | str:
    """The blueprint, or the reason why there is none."""
    if not installed_transformers_knows(model.model_type):
        return f"neither gptqkit nor the installed transformers knows the model_type {model.model_type!r}"
    if model.config.has_remote_code:
        return "the model brings its own code, which gptqkit never runs"
    if model.config.exceeds_limits():
        return "the config's layer or expert count is beyond any real model's"
    try:
        candidates = meta_blueprints(model.config.to_json())
    except Exception as error:  # model code raises what it likes on a config that it dislikes
        return f"transformers cannot build the model ({type(error).__name__}: {str(error)[:200]})"
    stored = {*model.linears, *(name.removesuffix(".weight") for name in model.tensors if not name.endswith(".bias"))}
    kinds = {roles.wildcard(name) for name in stored}

    def kinds_in(blueprint: Blueprint) -> set[str]:
        names = (name.removesuffix(".weight") for name in (*blueprint.projections, *blueprint.tensors))
        return {roles.wildcard(name) for name in names if not name.endswith(".bias")}

    def agreement(blueprint: Blueprint) -> float:
        expected = kinds_in(blueprint)
        packed_fit = all(roles.wildcard(name) in expected for name in model.linears)
        lost = expected - kinds - {blueprint.head}
        # Names missing on both sides mean another naming, which must not be reported as missing tensors.
        return (
            len(kinds & expected) / max(len(kinds), 1)
            if packed_fit and (lost and kinds - expected)
            else float(packed_fit)
        )

    best = max(candidates, key=lambda blueprint: (agreement(blueprint), len(kinds & kinds_in(blueprint))))
    return best if agreement(best) > _SAME_NAMING else "its tensors are not named as transformers names them"
