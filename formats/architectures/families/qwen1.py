"""Qwen 1, and the decoder of Qwen-VL and Qwen-Audio."""

from gptqkit.formats.architectures import parts
from gptqkit.formats.architectures.blueprint import Size
from gptqkit.formats.architectures.builder import Builder
from gptqkit.formats.architectures.family import Family, Roles
from gptqkit.formats.architectures.remote_code import not_described

# The gate, the up projection and the down projection. In other families w1 is the gate and w2 the down projection.
_MLP = ("w2", "w1", "c_proj")
_GATE = "h.*.mlp.w2"


def _qwen(model: Builder) -> None:
    config = model.config
    root = model.root("transformer.", "wte")
    hidden = model.hidden
    heads_width = config.size("num_attention_heads") * config.size("kv_channels")
    qkv_width = Size(3 * heads_width, "3 num_attention_heads x kv_channels")
    # The key counts the gate and the up projection together.
    mlp_width = Size(config.size("intermediate_size") // 2, "intermediate_size / 2", key="intermediate_size")
    bias = not config.switch("no_bias")
    model.norm(f"{root}ln_f")
    for layer, _ in model.layers(f"{root}h"):
        model.norm(f"{layer}.ln_1")
        model.projection(f"{layer}.attn.c_attn", hidden, qkv_width, bias=True)
        model.projection(f"{layer}.attn.c_proj", hidden, hidden, bias)
        model.norm(f"{layer}.ln_2")
        parts.mlp(model, f"{layer}.mlp", mlp_width, _MLP, bias)
    model.embedding_and_head(f"{root}wte", hidden)
    if config.states("visual"):
        model.part("vision tower", (f"{root}visual",), not_described)
    if config.states("audio"):
        model.part("audio tower", (f"{root}audio",), not_described)


FAMILIES = (
    Family(
        "qwen",
        "QWen",
        _qwen,
        defaults={"no_bias": True},
        roles=Roles(fused_into={_GATE: "gate_up_proj"}, column_split=(_GATE,)),
        remote_code=True,
    ),
)
