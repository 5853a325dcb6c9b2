"""Cohere 1 and 2. Attention and the MLP run side by side, after one norm."""

from gptqkit.formats.architectures import parts
from gptqkit.formats.architectures.builder import Builder
from gptqkit.formats.architectures.family import Family


def _cohere2_layer(model: Builder, layer: str, number: int) -> None:
    model.norm(f"{layer}.input_layernorm")
    parts.attention_with_optional_bias(model, f"{layer}.self_attn")
    parts.mlp(model, f"{layer}.mlp")


def _cohere_layer(model: Builder, layer: str, number: int) -> None:
    _cohere2_layer(model, layer, number)
    if model.config.switch("use_qk_norm"):  # each head has weights of its own
        heads = parts.heads_of(model)
        model.norm(f"{layer}.self_attn.q_norm", heads.query, heads.size)
        model.norm(f"{layer}.self_attn.k_norm", heads.kv, heads.size)


FAMILIES = (
    Family("cohere", "Cohere", parts.decoder(_cohere_layer)),
    Family("cohere2", "Cohere2", parts.decoder(_cohere2_layer)),
)
