"""Gemma 1 to 3. Each adds norms to the one before."""

from gptqkit.formats.architectures import parts
from gptqkit.formats.architectures.builder import Builder
from gptqkit.formats.architectures.family import Family


def _gemma_layer(model: Builder, layer: str, number: int) -> None:
    parts.two_norms(model, layer)
    parts.attention_with_optional_bias(model, f"{layer}.self_attn")
    parts.mlp(model, f"{layer}.mlp")


def _gemma2_layer(model: Builder, layer: str, number: int) -> None:
    _gemma_layer(model, layer, number)
    model.norm(f"{layer}.pre_feedforward_layernorm")
    model.norm(f"{layer}.post_feedforward_layernorm")


def _gemma3_layer(model: Builder, layer: str, number: int) -> None:
    _gemma2_layer(model, layer, number)
    parts.head_norms(model, f"{layer}.self_attn")


FAMILIES = (
    Family("gemma", "Gemma", parts.decoder(_gemma_layer)),
    Family("gemma2", "Gemma2", parts.decoder(_gemma2_layer)),
    Family("gemma3_text", "Gemma3", parts.decoder(_gemma3_layer)),
)
