"""Bring the settings that define a model's function to one spelling. ModelConfig is the way to ask for them."""

from typing import Any

from gptqkit.formats.architectures.registry import family_of
from gptqkit.formats.containers.json_file import Json, as_int, as_object

USUAL_ROPE_THETA = 1e4
# Bookkeeping, training and generation options. None changes the logits of a forward pass.
_INERT = {
    *("_name_or_path", "name_or_path", "transformers_version", "torch_dtype", "dtype", "use_cache", "auto_map"),
    *("initializer_range", "pretraining_tp", "bos_token_id", "eos_token_id", "pad_token_id", "unsloth_version"),
    *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise", "output_attentions", "return_dict"),
    *("output_hidden_states", "_attn_implementation_autoset", "_commit_hash", "transformers.js_config"),
    *("is_llama_config", "tokenizer_class", "id2label", "label2id", "task_specific_params"),
}
# A config may leave these out, and then they have a known value.
_DEFAULTS: Json = {
    "attention_bias": False,
    "mlp_bias": False,
    "qkv_bias": True,
    "use_qk_norm": False,
    "use_sliding_window": False,
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "partial_rotary_factor": 1.0,
}
# Present on one side only, any other setting is a warning. These are too weighty for that.
_ESSENTIAL = {
    *("model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size"),
    *("num_experts_per_tok", "num_local_experts", "num_experts", "rms_norm_eps", "layer_norm_eps", "logit_scale"),
    *("sliding_window", "attn_logit_softcapping", "final_logit_softcapping", "routed_scaling_factor", "rope_theta"),
    "tie_word_embeddings",
}
_ROPE_HOLDERS = ("rope_scaling", "rope_parameters")
_TOP_LEVEL_ROPE_KEYS = ("rope_theta", "rope_type", "partial_rotary_factor")


def is_essential(key: str) -> bool:
    """Whether a setting is too weighty to be left out on one side of a proof."""
    return key.rpartition(".")[2] in _ESSENTIAL or "rope_scaling." in key


def rope_of(config: Json) -> Json:
    """`rope_theta`, `rope_type` and the scaling values, from the old keys or from `rope_parameters`."""
    rope = {"rope_theta": config.get("rope_theta"), **as_object(config.get("rope_parameters"))}
    rope |= as_object(config.get("rope_scaling"))
    old_type = rope.pop("type", None)
    rope["rope_type"] = rope.get("rope_type") or old_type or "default"
    family = family_of(str(config.get("model_type")))
    if rope["rope_theta"] is None and family.build:
        rope["rope_theta"] = family.defaults.get("rope_theta", USUAL_ROPE_THETA)
    return rope


def function_settings(config: Json, prefix: str = "") -> Json:
    """The settings under flat keys, such as `text_config.rope_theta`, with defaults in and inert ones out."""
    flat: Json = {}
    for key, value in _with_defaults(config).items():
        if _is_inert(key) or value is None:
            continue
        if key.endswith("_config") and isinstance(value, dict):
            flat |= function_settings(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = _comparable(value)
    return flat


def _with_defaults(config: Json) -> Json:
    stated = {key: value for key, value in config.items() if value is not None}
    settings = _DEFAULTS | {key: value for key, value in stated.items() if key not in _ROPE_HOLDERS}
    for key, value in rope_of(stated).items():
        settings[key if key in _TOP_LEVEL_ROPE_KEYS else f"rope_scaling.{key}"] = value

    model_type = str(stated.get("model_type"))
    family = family_of(model_type)
    if family.build:
        settings.setdefault("tie_word_embeddings", family.defaults.get("tie_word_embeddings", False))
    heads = as_int(stated.get("num_attention_heads"))
    hidden = as_int(stated.get("hidden_size"))
    if heads and hidden:
        settings.setdefault("num_key_value_heads", heads)
        settings.setdefault("head_dim", family.defaults.get("head_dim", hidden // heads))
    if model_type.startswith("qwen") and not settings["use_sliding_window"]:
        settings.pop("sliding_window", None)
    return settings


def _is_inert(key: str) -> bool:
    return key in _INERT or "dropout" in key or key.endswith("pdrop")


def _comparable(value: Any) -> Any:
    """A number or a switch that was saved in quotes, as itself."""
    if not isinstance(value, str):
        return value
    if not value[-1:].isdigit():
        return {"true": True, "false": False}.get(value.lower(), value)
    try:
        return float(value)
    except ValueError:
        return value
