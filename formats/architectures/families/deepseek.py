"""DeepSeek V2 and V3, and Kimi K2: latent attention, a few dense layers, then routed and shared experts."""

from gptqkit.formats.architectures import drafts, parts
from gptqkit.formats.architectures.blueprint import Size
from gptqkit.formats.architectures.builder import Builder
from gptqkit.formats.architectures.family import Family, Roles

_BY_HEADS = "num_attention_heads x head sizes"
_INTO_LATENTS = ("q_a_proj", "kv_a_proj_with_mqa")
LATENT_ROLES = Roles(
    fused_into=dict.fromkeys(_INTO_LATENTS, "fused_qkv_a_proj"),
    column_split=("q_b_proj", "kv_b_proj"),
    replicated=_INTO_LATENTS,
)


def latent_attention(model: Builder, block: str) -> None:
    """Attention whose keys and values, and perhaps its queries, pass through a narrow latent."""
    config = model.config
    bias = config.switch("attention_bias")
    heads = config.size("num_attention_heads")
    rotated = config.size("qk_rope_head_dim")
    unrotated = config.size("qk_nope_head_dim")
    value = config.size("v_head_dim")
    queries = Size(heads * (rotated + unrotated), _BY_HEADS)
    if config.size_or_none("q_lora_rank"):
        query_rank = model.size("q_lora_rank")
        model.projection(f"{block}.q_a_proj", model.hidden, query_rank, bias)
        model.projection(f"{block}.q_b_proj", query_rank, queries)
        model.norm(f"{block}.q_a_layernorm", query_rank.value)
    else:
        model.projection(f"{block}.q_proj", model.hidden, queries)

    kv_rank = model.size("kv_lora_rank")
    latent_and_key = Size(kv_rank.value + rotated, "kv_lora_rank + qk_rope_head_dim")
    model.projection(f"{block}.kv_a_proj_with_mqa", model.hidden, latent_and_key, bias)
    model.projection(f"{block}.kv_b_proj", kv_rank, Size(heads * (unrotated + value), _BY_HEADS))
    model.projection(f"{block}.o_proj", Size(heads * value, _BY_HEADS), model.hidden, bias)
    model.norm(f"{block}.kv_a_layernorm", kv_rank.value)


def has_experts(model: Builder, number: int) -> bool:
    """Whether the layer has experts in place of one MLP."""
    step = max(model.config.size("moe_layer_freq", 1), 1)
    dense_layers = model.config.size("first_k_dense_replace", model.config.default("first_k_dense_replace"))
    return number >= dense_layers and number % step == 0


def _experts(model: Builder, block: str, shared_bias: bool = False) -> None:
    """The routed experts, and the shared ones, which are stored as one MLP."""
    width = model.size("moe_intermediate_size")
    parts.experts(model, block, "n_routed_experts", width)
    if shared := model.config.size("n_shared_experts", _default_shared_experts(model)):
        shared_width = Size(shared * width.value, "n_shared_experts x moe_intermediate_size")
        parts.mlp(model, f"{block}.shared_experts", shared_width, bias=shared_bias)


def _default_shared_experts(model: Builder) -> int:
    """null means that there are none. Only a config that leaves the key out gets the family's default."""
    if model.config.states("n_shared_experts"):
        return 0
    return int(model.config.default("n_shared_experts") or 0)


def balanced_experts(model: Builder, block: str) -> None:
    """V3's experts, whose router has a trained bias that balances their load."""
    _experts(model, block)
    model.tensor(f"{block}.gate.e_score_correction_bias", model.config.size("n_routed_experts"))


def _v2_layer(model: Builder, layer: str, number: int) -> None:
    parts.two_norms(model, layer)
    latent_attention(model, f"{layer}.self_attn")
    bias = model.config.switch("mlp_bias")
    if has_experts(model, number):
        _experts(model, f"{layer}.mlp", shared_bias=bias)
    else:
        parts.mlp(model, f"{layer}.mlp", bias=bias)


def _v3_layer(model: Builder, layer: str, number: int) -> None:
    parts.two_norms(model, layer)
    latent_attention(model, f"{layer}.self_attn")
    if has_experts(model, number):
        balanced_experts(model, f"{layer}.mlp")
    else:
        parts.mlp(model, f"{layer}.mlp")


_V3 = drafts.decoder_with_numbered_drafts(_v3_layer)
FAMILIES = (
    Family("deepseek_v2", "DeepseekV2", parts.decoder(_v2_layer), roles=LATENT_ROLES),
    Family("deepseek_v3", "DeepseekV3", _V3, roles=LATENT_ROLES),
    Family("kimi_k2", "DeepseekV3", _V3, roles=LATENT_ROLES, remote_code=True),
)
