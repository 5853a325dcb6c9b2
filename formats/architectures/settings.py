"""The config's settings that define the model's function, in one spelling."""

from typing import Any

from gptqkit.formats.architectures.table import FAMILIES
from gptqkit.formats.containers.json_file import Json, as_int, as_object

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
USUAL_ROPE_THETA = 1e4
_ROPE_THETA = {"mixtral": 1e6, "cohere": 5e5, "gemma3_text": 1e6}
# Present on one side only, any other setting is a warning. These are too weighty for that.
ESSENTIAL = {
    *("model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size"),
    *("num_experts_per_tok", "num_local_experts", "num_experts", "rms_norm_eps", "layer_norm_eps", "logit_scale"),
    *("sliding_window", "attn_logit_softcapping", "final_logit_softcapping", "routed_scaling_factor", "rope_theta"),
    "tie_word_embeddings",
}


def is_essential(key: str) -> bool:
    """Whether a setting is too weighty to be left out on one side of a proof."""
    return key.rpartition(".")[2] in ESSENTIAL or "rope_scaling." in key


def rope_of(config: Json) -> Json:
    """`rope_theta`, `rope_type` and the scaling values, from the old keys or from `rope_parameters`."""
    rope = {"rope_theta": config.get("rope_theta"), **as_object(config.get("rope_parameters"))}
    rope |= as_object(config.get("rope_scaling"))
    kind = rope.pop("type", None)
    rope["rope_type"] = rope.get("rope_type") or kind or "default"
    model_type = str(config.get("model_type"))
    if rope["rope_theta"] is None and model_type in FAMILIES:
        rope["rope_theta"] = _ROPE_THETA.get(model_type, USUAL_ROPE_THETA)
    return rope


def function_settings(config: Json, prefix: str = "") -> Json:
    """Flat keys, such as `text_config.rope_theta`, with defaults filled in and inert ones left out."""
    stated = {key: value for key, value in config.items() if value is not None}
    settings = _DEFAULTS | {key: value for key, value in stated.items() if not key.startswith("rope_")}
    settings |= {key: stated[key] for key in stated.keys() - {"rope_scaling", "rope_parameters"} if key[:5] == "rope_"}
    for key, value in rope_of(stated).items():
        settings[key if key in ("rope_theta", "rope_type", "partial_rotary_factor") else f"rope_scaling.{key}"] = value
    family = FAMILIES.get(str(stated.get("model_type")))
    heads, hidden = as_int(stated.get("num_attention_heads")), as_int(stated.get("hidden_size"))
    if family:
        settings.setdefault("tie_word_embeddings", family.tied)
    if heads and hidden:
        settings.setdefault("num_key_value_heads", heads)
        settings.setdefault("head_dim", (family and family.head_dim) or hidden // heads)
    if str(stated.get("model_type")).startswith("qwen") and not settings["use_sliding_window"]:
        settings.pop("sliding_window", None)
    flat: Json = {}
    for key, value in settings.items():
        if key.endswith("_config") and isinstance(value, dict) and key not in _INERT:
            flat |= function_settings(value, f"{prefix}{key}.")
        elif value is not None and key not in _INERT and "dropout" not in key and not key.endswith("pdrop"):
            flat[prefix + key] = _comparable(value)
    return flat


def _comparable(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return float(value) if value[-1:].isdigit() else {"true": True, "false": False}.get(value.lower(), value)
    except ValueError:
        return value
