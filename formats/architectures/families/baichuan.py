"""Baichuan 1 and 2: Llama with q, k and v in one module."""

from gptqkit.formats.architectures import parts
from gptqkit.formats.architectures.blueprint import Size
from gptqkit.formats.architectures.builder import Builder
from gptqkit.formats.architectures.family import Family


def _baichuan_layer(model: Builder, layer: str, number: int) -> None:
    hidden = model.hidden
    parts.two_norms(model, layer)
    model.projection(f"{layer}.self_attn.W_pack", hidden, Size(3 * hidden.value, "3 hidden_size"))
    model.projection(f"{layer}.self_attn.o_proj", hidden, hidden)
    parts.mlp(model, f"{layer}.mlp")


FAMILIES = (Family("baichuan", "Baichuan", parts.decoder(_baichuan_layer), remote_code=True),)
