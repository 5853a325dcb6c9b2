"""Rotary settings, as transformers 5 resolves them and as the engines from before it spell them."""

from gptqkit.formats.architectures.loader_table import LoaderFacts
from gptqkit.formats.containers.json_file import Json, as_object

USUAL_THETA = 1e4
# The old spelling keeps these at the top level, and all the others in `rope_scaling`.
_TOP_LEVEL_KEYS = ("rope_theta", "partial_rotary_factor")
ROPE_KEYS = ("rope_parameters", "rope_scaling", *_TOP_LEVEL_KEYS)
_LOCAL_THETA = "rope_local_base_freq"
# GPT-NeoX has names of its own for the top-level keys.
_NEOX_NAMES = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}


def is_by_layer_type(rope: Json) -> bool:
    """Whether these are several rotations, each under the name of a layer type."""
    return any(isinstance(value, dict) for value in rope.values())


def rope_of(config: Json, facts: LoaderFacts) -> Json:
    """`rope_theta`, `rope_type` and the scaling values, or one such set for each layer type.

    `rope_scaling` replaces `rope_parameters` whole, and the top level supplies only what is then missing.
    """
    if facts.local_theta:
        return _global_and_local(config, facts)
    rope = as_object(config.get("rope_scaling")) or as_object(config.get("rope_parameters")) or facts.unstated_rope
    beneath = dict(facts.rope_defaults)
    for key, name in _top_level_names(facts).items():
        if config.get(name) is not None:
            beneath[key] = config[name]
    if is_by_layer_type(rope):
        return {name: _completed(one, beneath) for name, one in rope.items() if isinstance(one, dict)}
    return _completed(rope, beneath)


def _top_level_names(facts: LoaderFacts) -> dict[str, str]:
    """The family's old name for each top-level key."""
    if "rotary_emb_base" in facts.inputs:
        return _NEOX_NAMES
    return {key: key for key in _TOP_LEVEL_KEYS}


def _global_and_local(config: Json, facts: LoaderFacts) -> Json:
    """Gemma 3's two rotations. Here `rope_scaling` amends that of the full layers, and replaces nothing."""
    stated = as_object(config.get("rope_parameters"))
    full = as_object(stated.get("full_attention")) | as_object(config.get("rope_scaling"))
    local = {"rope_theta": config.get(_LOCAL_THETA, facts.local_theta)}
    return {
        "full_attention": _completed(full, facts.rope_defaults | _stated(config, ("rope_theta",))),
        "sliding_attention": _completed(as_object(stated.get("sliding_attention")), local),
    }


def _stated(config: Json, keys: tuple[str, ...]) -> Json:
    return {key: config[key] for key in keys if config.get(key) is not None}


def _completed(rope: Json, beneath: Json) -> Json:
    """One rotation, with its type under the new name. Its theta is None where no default is known."""
    completed = {"rope_theta": None} | beneath | rope
    old_type = completed.pop("type", None)
    completed["rope_type"] = completed.get("rope_type") or old_type or "default"
    return completed


def needs_rope_parameters(config: Json, facts: LoaderFacts) -> bool:
    """Whether a reader of the old keys alone would get another rotation."""
    if not config.get("rope_parameters"):
        return False
    old_keys = {key: value for key, value in config.items() if key != "rope_parameters"}
    return _filled(rope_of(config, facts)) != _filled(rope_of(old_keys, facts))


def _filled(rope: Json) -> Json:
    """A rotation with the values that most families take for absent ones."""
    return rope | {
        "rope_theta": rope.get("rope_theta") or USUAL_THETA,
        "partial_rotary_factor": rope.get("partial_rotary_factor") or 1.0,
    }


def legacy_keys(config: Json, facts: LoaderFacts) -> Json:
    """The old keys that say what `rope_parameters` does. None at all, if they are there or cannot say it."""
    if not config.get("rope_parameters"):
        return {}
    rope = rope_of(config, facts)
    legacy = {}
    if facts.local_theta:
        if _scaling(rope["sliding_attention"]):
            return {}
        legacy[_LOCAL_THETA] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    if is_by_layer_type(rope):
        return {}
    names = _top_level_names(facts)
    legacy |= {names[key]: value for key, value in _stated(rope, _TOP_LEVEL_KEYS).items()}
    if scaling := _scaling(rope):
        legacy["rope_scaling"] = scaling
    if all(config.get(key) == value for key, value in legacy.items()):
        return {}
    return legacy


def _scaling(rope: Json) -> Json:
    """What the old spelling keeps in `rope_scaling`. It is empty for a plain rotation."""
    scaling = {key: value for key, value in rope.items() if key not in _TOP_LEVEL_KEYS}
    return {} if scaling == {"rope_type": "default"} else scaling
