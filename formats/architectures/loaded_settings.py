"""The settings that a model runs with: resolved by transformers' own config class, then brought to one form."""

import math
from dataclasses import dataclass, field
from typing import Any

from gptqkit.formats.architectures.loader_table import LoaderFacts, facts_of
from gptqkit.formats.architectures.meta_model import parsed_config, quiet_transformers
from gptqkit.formats.architectures.rope import ROPE_KEYS, is_by_layer_type
from gptqkit.formats.architectures.settings import TOKEN_IDS, is_bookkeeping
from gptqkit.formats.containers.json_file import Json, as_int, as_object

_ROPE = "rope_parameters"
_CONTEXT = "max_position_embeddings"
_ORIGINAL_CONTEXT = "original_max_position_embeddings"
# What transformers' common code reads for each type of rotation, besides the type and theta.
_READ_BY_ROPE_TYPE = {
    "default": (),
    "axial": (),
    "linear": ("factor", "partial_rotary_factor"),
    "dynamic": ("factor", "partial_rotary_factor"),
    "proportional": ("factor", "partial_rotary_factor"),
    "llama3": ("factor", "partial_rotary_factor", _ORIGINAL_CONTEXT, "low_freq_factor", "high_freq_factor"),
    "longrope": ("factor", "partial_rotary_factor", _ORIGINAL_CONTEXT, "attention_factor")
    + ("short_factor", "long_factor"),
    "yarn": ("factor", "partial_rotary_factor", _ORIGINAL_CONTEXT, "attention_factor")
    + ("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
}
_ROPE_FALLBACKS = {"partial_rotary_factor": 1.0, "beta_fast": 32, "beta_slow": 1, "truncate": True}
# Names of one function.
_ACTIVATIONS = {
    "swish": "silu",
    "gelu_python": "gelu",
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh"), "gelu_pytorch_tanh"),
}
# Settings that the code passes over while another setting has a certain value: (that setting, its value).
_SWITCHED_OFF = {
    "n_group": ("topk_method", "greedy"),
    "topk_group": ("topk_method", "greedy"),
    "attn_scale": ("attn_temperature_tuning", False),
    "floor_scale": ("attn_temperature_tuning", False),
    _ROPE: ("alibi", True),
    "use_sliding_window": ("sliding_window", None),
}
# The code reads these, but in most families only to train, or to choose between ways to compute one result.
_SELDOM_DECISIVE = {
    *("router_jitter_noise", "input_jitter_noise", "reorder_and_upcast_attn", "attention_softmax_in_fp32"),
    *("scale_attention_softmax_in_fp32", "slow_but_exact", "chunk_size", "mamba_chunk_size", "residual_in_fp32"),
    *("use_mamba_kernels", "use_mambapy", "use_associative_scan", "is_encoder_decoder"),
    *("projection_dim", "block_multiple_of"),  # these only size tensors, and the tensors are compared
    _ORIGINAL_CONTEXT,  # it counts where the rotation has taken it up
}
# Engines act on these themselves, whatever the config class derives from them.
_READ_BY_ENGINES = ("tie_word_embeddings", _CONTEXT, "sliding_window", "layer_types", "num_nextn_predict_layers")
# What a decoder applies when it stands alone, but not inside this wrapper.
_SKIPPED_BY_WRAPPER = {"gemma3": {"text_config.final_logit_softcapping"}}
_MLP_TO_HIDDEN = 4  # GPT-2's MLP, where `n_inner` is null


@dataclass
class LoadedSettings:
    """A model's settings under flat keys, such as `text_config.rope_theta`. Null ones are left out."""

    values: Json = field(default_factory=dict)
    # The keys that the logits depend on. transformers passes over the others, though another engine may not.
    decisive: set[str] = field(default_factory=set)
    # The keys that the config class does not supply, so that their absence has no known meaning.
    undeclared: set[str] = field(default_factory=set)


def loaded_settings(written: Json) -> LoadedSettings | None:
    """The settings that the installed transformers would run with. None if it cannot load the config."""
    loaded = LoadedSettings()
    with quiet_transformers():
        try:
            _add_level(loaded, parsed_config(written), "")
        except Exception:  # config classes raise what they like on a config that they dislike
            return None
    loaded.decisive -= _SKIPPED_BY_WRAPPER.get(written["model_type"], set())
    return loaded


def _add_level(loaded: LoadedSettings, parsed: Any, prefix: str) -> None:
    """Add one config object's settings, and those of its parts."""
    facts = facts_of(parsed.model_type)
    settings = _own_settings(parsed, facts)
    for key in list(settings):
        if hasattr(getattr(parsed, key, None), "sub_configs_defaults"):
            del settings[key]
            _add_level(loaded, getattr(parsed, key), f"{prefix}{key}.")
    if prefix:
        settings["model_type"] = parsed.model_type
        settings.pop("architectures", None)  # a part's class follows from its model_type
    if "text_config" in parsed.sub_configs_defaults:
        _drop_copies(settings, parsed.text_config)
    else:
        _fill_derived(settings, parsed)

    declared = {*parsed.__dataclass_fields__, "model_type"}
    decisive = _decisive_keys(settings, facts, declared)
    if prefix:
        decisive.discard("tie_word_embeddings")  # the head belongs to the whole model
    if _ROPE in declared:
        rotations = _rotations(settings)
        for name, rope in rotations.items():
            _add_rope(loaded, rope, facts, prefix + name, is_used=_ROPE in decisive)
        if any(_stretches_with_context(rope) for rope in rotations.values()):
            decisive.add(_CONTEXT)

    for key, value in settings.items():
        if key in facts.inputs and key not in decisive and key not in _READ_BY_ENGINES:
            continue  # all that it does shows in the settings derived from it
        if value is not None:
            loaded.values[prefix + key] = value
        if key in decisive:
            loaded.decisive.add(prefix + key)
        if key not in declared and key not in facts.fallbacks and key not in ("head_dim", "is_causal"):
            loaded.undeclared.add(prefix + key)


def _own_settings(parsed: Any, facts: LoaderFacts) -> Json:
    """The object's settings without bookkeeping, and with what the model's code takes for absent ones."""
    settings: Json = {"is_causal": True}
    for key, value in facts.fallbacks.items():
        if not key.startswith(_ROPE) and not hasattr(parsed, key):
            settings[key] = value
    for key, value in parsed.to_dict().items():
        is_private = key.startswith("_") and key not in facts.reads
        is_generation_default = key in TOKEN_IDS and key not in facts.reads
        if not (is_private or is_generation_default or is_bookkeeping(key)):
            settings[key] = _ACTIVATIONS.get(value, value) if isinstance(value, str) else value
        if value is None and facts.defaults.get(key) is False:
            settings[key] = False
    del settings["model_type"]
    return settings


def _drop_copies(settings: Json, text: Any) -> None:
    """Drop a wrapper's repeats of its decoder's settings, which older releases saved."""
    if text is None:
        return
    decoder = text.to_dict()
    rope = as_object(decoder.get(_ROPE))
    for key in list(settings):
        is_copy = key in decoder and settings[key] == decoder[key]
        if key in ROPE_KEYS:
            stated = as_object(settings[key]) or {key: settings[key]}
            is_copy = all(rope.get(name) == value for name, value in stated.items())
        if is_copy and key not in ("tie_word_embeddings", "is_causal", *TOKEN_IDS):
            del settings[key]


def _fill_derived(settings: Json, parsed: Any) -> None:
    """Fill in what the model's code derives, and turn off a window that no layer has."""
    heads = as_int(getattr(parsed, "num_attention_heads", None))
    hidden = as_int(getattr(parsed, "hidden_size", None))
    if heads and hidden and settings.get("head_dim") is None:
        settings["head_dim"] = hidden // heads
    if heads and settings.get("num_key_value_heads") is None:
        settings["num_key_value_heads"] = heads
    if hidden and "n_inner" in settings and settings["n_inner"] is None:
        settings["n_inner"] = _MLP_TO_HIDDEN * hidden

    if parsed.model_type == "mistral":  # with `layer_types` it loads as ministral, and may be no different
        layer_type = "sliding_attention" if parsed.sliding_window else "full_attention"
        settings["layer_types"] = [layer_type] * parsed.num_hidden_layers
    layer_types = settings.get("layer_types")
    if layer_types and not any("sliding" in name for name in layer_types) and "full_attention" in layer_types:
        settings["sliding_window"] = None


def _decisive_keys(settings: Json, facts: LoaderFacts, declared: set[str]) -> set[str]:
    """The keys on which the logits depend."""
    read = set(facts.reads) or set(declared)
    if facts.parts:
        read &= declared  # a wrapper shares its code with its parts, whose settings these others are
    decisive = (read | {"model_type", "tie_word_embeddings", "is_causal"}) - _SELDOM_DECISIVE
    for key, (switch, off) in _SWITCHED_OFF.items():
        if settings.get(switch) == off and switch in read:
            decisive.discard(key)
    if "sliding_window" not in declared or _window_spans_context(settings):
        decisive.discard("sliding_window")
    if _has_only_experts(settings):
        decisive.discard("intermediate_size")
    return decisive


def _window_spans_context(settings: Json) -> bool:
    window = as_int(settings.get("sliding_window"))
    context = as_int(settings.get(_CONTEXT))
    return bool(window and context and window >= context)


def _has_only_experts(settings: Json) -> bool:
    """Whether no layer has a dense MLP, in a family whose experts have a width of their own."""
    if "moe_intermediate_size" not in settings:
        return False
    if "decoder_sparse_step" in settings:
        return settings["decoder_sparse_step"] == 1 and not settings.get("mlp_only_layers")
    return settings.get("first_k_dense_replace") == 0


def _rotations(settings: Json) -> dict[str, Json]:
    """Take the rotary settings out. Returns each rotation in use, by the prefix of its keys."""
    rope = as_object(settings.get(_ROPE))
    for key in ROPE_KEYS:
        settings.pop(key, None)
    if not is_by_layer_type(rope):
        if _ORIGINAL_CONTEXT in rope:
            settings.pop(_ORIGINAL_CONTEXT, None)
        return {"": rope}
    layer_types = settings.get("layer_types") or ()
    in_use = [name for name in rope if name in layer_types] or list(rope)
    return {f"{name}.": as_object(rope[name]) for name in in_use}


def _stretches_with_context(rope: Json) -> bool:
    """Whether the rotation depends on `max_position_embeddings`."""
    if rope.get("rope_type") in ("yarn", "longrope"):
        return rope.get("factor") is None
    return rope.get("rope_type") == "dynamic"


def _simplified(rope: Json) -> Json:
    """The rotation without a scaling that scales nothing, or an attention factor that YaRN would derive."""
    factor = rope.get("factor")
    if rope.get("rope_type") == "linear" and factor == 1:
        return rope | {"rope_type": "default", "factor": None}
    if rope.get("rope_type") == "yarn" and factor and factor >= 1 and not rope.get("mscale_all_dim"):
        derived = 0.1 * math.log(factor) + 1
        if rope.get("attention_factor") == derived:
            return rope | {"attention_factor": None}
    return rope


def _add_rope(loaded: LoadedSettings, rope: Json, facts: LoaderFacts, prefix: str, is_used: bool) -> None:
    """Add one rotation, without the values that are what the code takes anyway."""
    rope = _simplified(rope)
    common = _READ_BY_ROPE_TYPE.get(str(rope.get("rope_type")), tuple(rope))
    for key, value in rope.items():
        own_name = f"{_ROPE}.{key}"
        if key == "type" or value is None or value == facts.fallbacks.get(own_name, _ROPE_FALLBACKS.get(key)):
            continue
        is_top_level = key in ("rope_theta", "rope_type", "partial_rotary_factor")
        name = prefix + (key if is_top_level else f"rope_scaling.{key}")
        loaded.values[name] = value
        if is_used and (key in ("rope_theta", "rope_type", *common) or own_name in facts.reads):
            loaded.decisive.add(name)
