"""MiniCPM 1, 2 and 4, which have Llama's tensors, and their mixture of experts."""

from gptqkit.formats.architectures import parts
from gptqkit.formats.architectures.builder import Builder
from gptqkit.formats.architectures.family import Family


def _minicpm_layer(model: Builder, layer: str, number: int) -> None:
    parts.two_norms(model, layer)
    parts.attention_with_optional_bias(model, f"{layer}.self_attn")
    if model.config.size("num_experts", 0):
        parts.experts(model, f"{layer}.mlp", "num_experts", model.size("intermediate_size"), ("w1", "w3", "w2"))
    else:
        parts.mlp(model, f"{layer}.mlp")


FAMILIES = (
    Family(
        "minicpm", "MiniCPM", parts.decoder(_minicpm_layer), defaults={"tie_word_embeddings": True}, remote_code=True
    ),
)
