"""Yi as first published: Llama with other names for a layer's norms. Later ones are published as Llama."""

from gptqkit.formats.architectures import parts
from gptqkit.formats.architectures.builder import Builder
from gptqkit.formats.architectures.family import Family


def _yi_layer(model: Builder, layer: str, number: int) -> None:
    model.norm(f"{layer}.ln1")
    parts.attention(model, f"{layer}.self_attn")
    model.norm(f"{layer}.ln2")
    parts.mlp(model, f"{layer}.mlp")


FAMILIES = (Family("Yi", "Yi", parts.decoder(_yi_layer), remote_code=True),)
