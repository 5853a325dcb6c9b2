"""OLMo 2 and 3. Their norms follow attention and the MLP, and those of q and k span all heads."""

from gptqkit.formats.architectures import parts
from gptqkit.formats.architectures.builder import Builder
from gptqkit.formats.architectures.family import Family


def _olmo_layer(model: Builder, layer: str, number: int) -> None:
    heads = parts.heads_of(model)
    parts.attention_with_optional_bias(model, f"{layer}.self_attn")
    model.norm(f"{layer}.self_attn.q_norm", heads.query_width.value)
    model.norm(f"{layer}.self_attn.k_norm", heads.kv_width.value)
    model.norm(f"{layer}.post_attention_layernorm")
    parts.mlp(model, f"{layer}.mlp")
    model.norm(f"{layer}.post_feedforward_layernorm")


FAMILIES = (
    Family("olmo2", "Olmo2", parts.decoder(_olmo_layer)),
    Family("olmo3", "Olmo3", parts.decoder(_olmo_layer)),
)
