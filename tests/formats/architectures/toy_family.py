"""A whole family in one file: EXAONE 4, whose norms come after attention and the MLP."""

from gptqkit.formats.architectures import parts
from gptqkit.formats.architectures.builder import Builder
from gptqkit.formats.architectures.family import Family


def _layer(model: Builder, layer: str, number: int) -> None:
    parts.attention(model, f"{layer}.self_attn")
    parts.head_norms(model, f"{layer}.self_attn")
    model.norm(f"{layer}.post_attention_layernorm")
    parts.mlp(model, f"{layer}.mlp")
    model.norm(f"{layer}.post_feedforward_layernorm")


FAMILIES = (Family("exaone4", "Exaone4", parts.decoder(_layer)),)
