"""A config's settings, as far as they can be told without transformers. ModelConfig is the way to ask for them."""

import math
from typing import Any

from gptqkit.formats.architectures.loader_table import LoaderFacts, facts_of, part_type
from gptqkit.formats.architectures.rope import ROPE_KEYS, rope_of
from gptqkit.formats.containers.json_file import Json, as_int

# Defaults for generation, unless the model's code reads them.
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# None of these changes the logits of a loaded model.
_BOOKKEEPING = {
    # Where the config came from
    *("_name_or_path", "name_or_path", "_commit_hash", "transformers_version", "unsloth_version", "unsloth_fixed"),
    *("is_llama_config", "tokenizer_class", "transformers.js_config", "id2label", "label2id", "problem_type"),
    # How to run it, and what to return
    *("torch_dtype", "dtype", "use_cache", "cache_implementation", "pretraining_tp", "chunk_size_feed_forward"),
    *("_attn_implementation_autoset", "torchscript", "use_bfloat16", "tf_legacy_loss", "task_specific_params"),
    *("return_dict", "output_attentions", "output_hidden_states", "output_router_logits", "num_logits_to_keep"),
    # Training
    *("initializer_range", "initializer_factor", "init_std", "gradient_checkpointing", "layerdrop"),
    *("router_aux_loss_coef", "aux_loss_alpha", "seq_aux", "ignore_index"),
}
_TRUTH_BY_WORD = {"true": True, "false": False}


def is_bookkeeping(key: str) -> bool:
    """Whether a key has no bearing on the logits of any model."""
    return key in _BOOKKEEPING or "dropout" in key or key.endswith("pdrop")


def is_part(key: str, value: Any, facts: LoaderFacts) -> bool:
    """Whether a setting is a nested config."""
    return isinstance(value, dict) and (key in facts.parts or key.endswith("_config"))


def text_facts(config: Json, model_type: str) -> LoaderFacts:
    """The facts that govern this level of a config: its decoder's, where the decoder's settings lie flat in it."""
    facts = facts_of(model_type)
    if facts.takes_flat_text and not config.get("text_config"):
        return facts_of(facts.parts.get("text_config", ""))
    return facts


def as_written(config: Json, model_type: str) -> Json:
    """The config without its bookkeeping, at any depth, and with quoted numbers and switches as themselves."""
    facts = text_facts(config, model_type)
    written = {}
    for key, value in config.items():
        if is_bookkeeping(key) or (key in TOKEN_IDS and key not in facts.reads):
            continue
        if is_part(key, value, facts):
            written[key] = as_written(value, part_type(model_type, key, value))
        else:
            written[key] = unquoted(value)
    return written


def plain_form(written: Json, model_type: str) -> Json:
    """A written config without stated defaults, and with its rotation in one spelling where that is certain.

    Two configs with one plain form load alike. Two with different forms may still do so.
    """
    facts = facts_of(model_type)
    plain = _with_one_rope(written, model_type)
    spelled_twice = {*facts.aliases.values()} if facts.aliases.keys() & written.keys() else set()
    for key, default in facts.defaults.items():
        if key in plain and plain[key] == default and key not in spelled_twice:
            del plain[key]
    return plain


def _with_one_rope(written: Json, model_type: str) -> Json:
    facts = facts_of(model_type)
    plain = {}
    for key, value in written.items():
        if is_part(key, value, facts):
            plain[key] = _with_one_rope(value, part_type(model_type, key, value))
        elif not (facts.has_usual_rope and key in ROPE_KEYS):
            plain[key] = value
    if facts.has_usual_rope:
        plain["rope_parameters"] = rope_of(written, facts)
    return plain


def effective_settings(config: Json, model_type: str) -> Json:
    """One level's settings under every spelling, with the family's defaults and the sizes of its heads filled in."""
    facts = text_facts(config, model_type)
    stated = {}
    for key, value in config.items():
        stated[facts.aliases.get(key, key)] = unquoted(value)
    settings = {key: value for key, value in (facts.defaults | stated).items() if value is not None}
    for alias, key in facts.aliases.items():
        if key in settings:
            settings[alias] = settings[key]
    settings["partial_rotary_factor"] = rope_of(stated, facts).get("partial_rotary_factor") or 1.0
    settings.setdefault("tie_word_embeddings", False)
    if "max_position_embeddings" not in stated:
        settings.pop("max_position_embeddings", None)  # a workspace then leaves the context to its engine
    if "use_sliding_window" in facts.defaults and not settings.get("use_sliding_window"):
        settings.pop("sliding_window", None)

    heads = as_int(settings.get("num_attention_heads"))
    hidden = as_int(settings.get("hidden_size"))
    if heads and hidden:
        settings.setdefault("head_dim", hidden // heads)
    if "num_attention_heads" in stated and not stated.get("num_key_value_heads"):
        # Blueprints read a config from before grouped attention so, and hold the tensors to it.
        settings["num_key_value_heads"] = heads
    return settings


def unquoted(value: Any) -> Any:
    """A number or a switch that was saved in quotes, as itself. NaN becomes a word, so that it equals itself."""
    if isinstance(value, dict):
        return {key: unquoted(item) for key, item in value.items()}
    if isinstance(value, float) and math.isnan(value):
        return "NaN"
    if not isinstance(value, str):
        return value
    if not value[-1:].isdigit():
        return _TRUTH_BY_WORD.get(value.lower(), value)
    try:
        return int(value) if value.isdigit() else float(value)
    except ValueError:
        return value
