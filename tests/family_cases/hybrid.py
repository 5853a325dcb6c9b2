"""Qwen's hybrids of linear and full attention, and GLM. None declares draft layers, which transformers drops."""

from family_cases.llama_like import DEEPSEEK, EXPERTS, QWEN2_MOE, decoder

LINEAR = {"linear_num_key_heads": 2, "linear_key_head_dim": 16, "linear_num_value_heads": 4}
LINEAR |= {"linear_value_head_dim": 24, "linear_conv_kernel_dim": 3, "head_dim": 64}
ALTERNATING = {"layer_types": ["full_attention", "linear_attention"] * 2}
GLM = {"head_dim": 16}
GLM_MOE = EXPERTS | {"n_routed_experts": 4, "n_shared_experts": 2, "num_nextn_predict_layers": 0}
GLM_LITE = DEEPSEEK | {"num_nextn_predict_layers": 0}

CASES = [
    decoder("qwen3_next", **LINEAR, **QWEN2_MOE),
    decoder("qwen3_next", "partly dense", **LINEAR, **QWEN2_MOE, mlp_only_layers=[1], full_attention_interval=2),
    decoder("qwen3_5_text", **LINEAR),
    decoder("qwen3_5_text", "biased, tied", **LINEAR, **ALTERNATING, attention_bias=True, tie_word_embeddings=True),
    decoder("qwen3_5_moe_text", **LINEAR, **QWEN2_MOE),
    decoder("glm", **GLM),
    decoder("glm4", **GLM),
    decoder("glm4", "unbiased", **GLM, attention_bias=False),
    decoder("glm4_moe", **GLM_MOE),
    decoder("glm4_moe", "biased, head norms", **GLM_MOE, attention_bias=True, use_qk_norm=True, head_dim=64),
    decoder("glm4_moe_lite", **GLM_LITE),
    decoder("glm4_moe_lite", "listed layers", **GLM_LITE, mlp_layer_types=["dense", "sparse"] * 2),
]
