"""Llama, and Mistral, which is Llama without its optional biases."""

from gptqkit.formats.architectures import parts
from gptqkit.formats.architectures.builder import Builder
from gptqkit.formats.architectures.family import Family


def _llama_layer(model: Builder, layer: str, number: int) -> None:
    parts.two_norms(model, layer)
    parts.attention_with_optional_bias(model, f"{layer}.self_attn")
    parts.mlp(model, f"{layer}.mlp", bias=model.config.switch("mlp_bias"))


def _mistral_layer(model: Builder, layer: str, number: int) -> None:
    parts.two_norms(model, layer)
    parts.attention(model, f"{layer}.self_attn")
    parts.mlp(model, f"{layer}.mlp")


FAMILIES = (
    Family("llama", "Llama", parts.decoder(_llama_layer)),
    Family("mistral", "Mistral", parts.decoder(_mistral_layer)),
)
