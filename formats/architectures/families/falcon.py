"""Falcon, as transformers has it and under the two model_types of its first, remote code."""

from typing import NamedTuple

from gptqkit.formats.architectures.blueprint import Size
from gptqkit.formats.architectures.builder import Builder, UnstatedError
from gptqkit.formats.architectures.family import Family
from gptqkit.formats.architectures.scaled_activation import scalable_mlp

# The norms of a layer.
_ONE_AFTER_THE_OTHER = ("input_layernorm", "post_attention_layernorm")
_SIDE_BY_SIDE = ("ln_attn", "ln_mlp")
_SHARED = ("input_layernorm",)


class _Design(NamedTuple):
    """What differs between Falcons, whichever keys their configs use."""

    layers_key: str
    heads: int
    kv_heads: int
    norms: tuple[str, ...]
    mlp_width: Size


def _build(model: Builder, design: _Design) -> None:
    root = model.root("transformer.", "word_embeddings")
    hidden = model.hidden
    head_size = hidden.value // design.heads
    qkv_width = Size(hidden.value + 2 * design.kv_heads * head_size, "hidden_size + 2 x the key heads' width")
    bias = model.config.switch("bias")
    model.norm(f"{root}ln_f", bias=True)
    for layer, _ in model.layers(f"{root}h", design.layers_key):
        for norm in design.norms:
            model.norm(f"{layer}.{norm}", bias=True)
        model.projection(f"{layer}.self_attention.query_key_value", hidden, qkv_width, bias)
        model.projection(f"{layer}.self_attention.dense", hidden, hidden, bias)
        scalable_mlp(model, f"{layer}.mlp", ("dense_h_to_4h", "dense_4h_to_h"), bias, design.mlp_width, hidden)
    model.embedding_and_head(f"{root}word_embeddings", hidden)


def _falcon(model: Builder) -> None:
    config = model.config
    if config.states("n_embed"):  # it overrules hidden_size
        raise UnstatedError("hidden_size")
    heads = config.size("num_attention_heads")
    if config.switch("new_decoder_architecture"):
        kv_heads = config.size("num_kv_heads", heads)
        parallel_norms = config.size("num_ln_in_parallel_attn", 2)
    else:
        kv_heads = _ungrouped_kv_heads(model, heads)
        parallel_norms = config.size("num_ln_in_parallel_attn", 1)
    # vLLM takes four times the hidden size whatever the config says, so padding has no key to change.
    width = Size(config.size("ffn_hidden_size", 4 * model.hidden.value), "ffn_hidden_size or 4 hidden_size")
    _build(model, _Design("num_hidden_layers", heads, kv_heads, _norms(model, parallel_norms), width))


def _refined_web(model: Builder) -> None:
    """Falcon 40B's remote code: grouped keys and values, and a norm each for attention and the MLP."""
    heads = model.config.size("n_head")
    kv_heads = model.config.size("n_head_kv", heads)
    _build(model, _Design("n_layer", heads, kv_heads, _SIDE_BY_SIDE, _four_times_hidden(model)))


def _refined_web_model(model: Builder) -> None:
    """The remote code of Falcon 7B and Falcon-RW."""
    if model.config.states("n_head_kv"):  # 40B's key, so the model_type does not say which code it has
        raise UnstatedError("n_head_kv")
    heads = model.config.size("n_head")
    kv_heads = _ungrouped_kv_heads(model, heads)
    _build(model, _Design("n_layer", heads, kv_heads, _norms(model, parallel_norms=1), _four_times_hidden(model)))


def _ungrouped_kv_heads(model: Builder, heads: int) -> int:
    return 1 if model.config.switch("multi_query") else heads


def _norms(model: Builder, parallel_norms: int) -> tuple[str, ...]:
    """A layer's norms. `parallel_norms` counts them where attention and the MLP run side by side."""
    if not model.config.switch("parallel_attn"):
        return _ONE_AFTER_THE_OTHER
    return _SIDE_BY_SIDE if parallel_norms == 2 else _SHARED


def _four_times_hidden(model: Builder) -> Size:
    return Size(4 * model.hidden.value, "4 hidden_size")


_TIED = {"tie_word_embeddings": True}
FAMILIES = (
    Family("falcon", "Falcon", _falcon),
    Family("RefinedWeb", "RW", _refined_web, defaults=_TIED, remote_code=True),
    Family("RefinedWebModel", "RW", _refined_web_model, defaults=_TIED, remote_code=True),
)
