"""GLM-4, which fuses gate and up, and its MoEs, which have DeepSeek V3's experts and draft layers."""

from gptqkit.formats.architectures import drafts, parts
from gptqkit.formats.architectures.builder import Builder
from gptqkit.formats.architectures.families import deepseek
from gptqkit.formats.architectures.family import Family, Naming


def _attention(model: Builder, layer: str) -> None:
    parts.two_norms(model, layer)
    parts.attention(model, f"{layer}.self_attn", qkv_bias=model.config.switch("attention_bias"))


def _glm_layer(model: Builder, layer: str, number: int) -> None:
    _attention(model, layer)
    if f"{layer}.mlp.gate_proj" in model.stored:  # as GPTQModel saves it
        parts.mlp(model, f"{layer}.mlp")
    else:
        parts.fused_mlp(model, f"{layer}.mlp")


def _glm4_layer(model: Builder, layer: str, number: int) -> None:
    _glm_layer(model, layer, number)
    model.norm(f"{layer}.post_self_attn_layernorm")
    model.norm(f"{layer}.post_mlp_layernorm")


def _moe_layer(model: Builder, layer: str, number: int) -> None:
    _attention(model, layer)
    if model.config.switch("use_qk_norm"):
        parts.head_norms(model, f"{layer}.self_attn")
    if deepseek.has_experts(model, number):
        deepseek.balanced_experts(model, f"{layer}.mlp")
    else:
        parts.mlp(model, f"{layer}.mlp")


def _moe_lite_layer(model: Builder, layer: str, number: int) -> None:
    parts.two_norms(model, layer)
    deepseek.latent_attention(model, f"{layer}.self_attn")
    if _lite_has_experts(model, number):
        deepseek.balanced_experts(model, f"{layer}.mlp")
    else:
        parts.mlp(model, f"{layer}.mlp")


def _lite_has_experts(model: Builder, number: int) -> bool:
    """transformers lists each layer's kind, but for the drafts. The maker's configs count the dense layers."""
    kinds = model.config.layer_numbers("mlp_layer_types")
    if number < len(kinds):
        return bool(kinds[number] == "sparse")
    return number >= model.config.size("first_k_dense_replace", 1)


_FUSES_GATE_UP = Naming(fuses_gate_up=True)
FAMILIES = (
    Family("glm", "Glm", parts.decoder(_glm_layer), naming=_FUSES_GATE_UP),
    Family("glm4", "Glm4", parts.decoder(_glm4_layer), naming=_FUSES_GATE_UP),
    Family("glm4_moe", "Glm4Moe", drafts.decoder_with_numbered_drafts(_moe_layer)),
    Family(
        "glm4_moe_lite",
        "Glm4MoeLite",
        drafts.decoder_with_numbered_drafts(_moe_lite_layer),
        roles=deepseek.LATENT_ROLES,
    ),
)
