"""Qwen2 and Qwen3, dense and MoE, alone and as the decoders of Qwen2-VL to Qwen3-VL."""

from gptqkit.formats.architectures import parts
from gptqkit.formats.architectures.blueprint import Size
from gptqkit.formats.architectures.builder import Builder
from gptqkit.formats.architectures.family import Family, Naming, Stacking


def _qwen2_layer(model: Builder, layer: str, number: int) -> None:
    parts.two_norms(model, layer)
    parts.attention(model, f"{layer}.self_attn", qkv_bias=True)
    parts.mlp(model, f"{layer}.mlp")


def _qwen2_moe_layer(model: Builder, layer: str, number: int) -> None:
    parts.two_norms(model, layer)
    parts.attention(model, f"{layer}.self_attn", qkv_bias=model.config.switch("qkv_bias"))
    if has_experts(model, number):
        experts_with_a_shared_one(model, f"{layer}.mlp")
    else:
        parts.mlp(model, f"{layer}.mlp")


def experts_with_a_shared_one(model: Builder, block: str) -> None:
    """Routed experts, and one that every token passes through, behind a gate of its own."""
    parts.experts(model, block, "num_experts", model.size("moe_intermediate_size"))
    parts.mlp(model, f"{block}.shared_expert", model.size("shared_expert_intermediate_size"))
    model.projection(f"{block}.shared_expert_gate", model.hidden, Size(1, "one gate"))


def _qwen3_attention(model: Builder, layer: str) -> None:
    parts.two_norms(model, layer)
    parts.attention_with_optional_bias(model, f"{layer}.self_attn")
    parts.head_norms(model, f"{layer}.self_attn")


def _qwen3_layer(model: Builder, layer: str, number: int) -> None:
    _qwen3_attention(model, layer)
    parts.mlp(model, f"{layer}.mlp")


def _qwen3_moe_layer(model: Builder, layer: str, number: int) -> None:
    _qwen3_attention(model, layer)
    if has_experts(model, number):
        parts.experts(model, f"{layer}.mlp", "num_experts", model.size("moe_intermediate_size"))
    else:
        parts.mlp(model, f"{layer}.mlp")


def _qwen3_vl_moe_layer(model: Builder, layer: str, number: int) -> None:
    _qwen3_moe_layer(model, layer, number)
    # Qwen publishes the stacks as [E, K, N], and transformers 5 saves them as [E, N, K]. It loads both.
    model.blueprint.transposable |= {f"{layer}.mlp.experts.{leaf}" for leaf in ("gate_up_proj", "down_proj")}


def has_experts(model: Builder, number: int) -> bool:
    """Whether the layer has experts in place of one MLP."""
    if model.config.size("num_experts", 1) == 0:
        return False
    step = max(model.config.size("decoder_sparse_step", 1), 1)
    return number not in model.config.layer_numbers("mlp_only_layers") and (number + 1) % step == 0


_VL_MOE_NAMING = Naming(stacking=Stacking(inputs_first=True, order_by_shape=True))
FAMILIES = (
    Family("qwen2", "Qwen2", parts.decoder(_qwen2_layer)),
    Family("qwen2_moe", "Qwen2Moe", parts.decoder(_qwen2_moe_layer)),
    Family("qwen3", "Qwen3", parts.decoder(_qwen3_layer)),
    Family("qwen3_moe", "Qwen3Moe", parts.decoder(_qwen3_moe_layer)),
    Family("qwen2_vl_text", "Qwen2VLText", parts.decoder(_qwen2_layer)),
    Family("qwen2_5_vl_text", "Qwen2_5_VLText", parts.decoder(_qwen2_layer)),
    Family("qwen3_vl_text", "Qwen3VLText", parts.decoder(_qwen3_layer)),
    Family("qwen3_vl_moe_text", "Qwen3VLMoeText", parts.decoder(_qwen3_vl_moe_layer), naming=_VL_MOE_NAMING),
)
