"""Llama, and Mistral and Ministral, which are Llama without its optional biases."""

from gptqkit.formats.architectures import parts
from gptqkit.formats.architectures.builder import Builder
from gptqkit.formats.architectures.family import Family


def llama_layer(model: Builder, layer: str, number: int) -> None:
    """Two norms, attention and a gated MLP, with the biases that `attention_bias` and `mlp_bias` ask for."""
    parts.two_norms(model, layer)
    parts.attention_with_optional_bias(model, f"{layer}.self_attn")
    parts.mlp(model, f"{layer}.mlp", bias=model.config.switch("mlp_bias"))


def _mistral_layer(model: Builder, layer: str, number: int) -> None:
    parts.two_norms(model, layer)
    parts.attention(model, f"{layer}.self_attn")
    parts.mlp(model, f"{layer}.mlp")


FAMILIES = (
    Family("llama", "Llama", parts.decoder(llama_layer)),
    Family("mistral", "Mistral", parts.decoder(_mistral_layer)),
    Family("ministral", "Ministral", parts.decoder(_mistral_layer)),
    Family("ministral3", "Ministral3", parts.decoder(_mistral_layer)),
)
