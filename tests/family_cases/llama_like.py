"""Llama and its kin, with OPT, GPT-2 and DeepSeek."""

from family_cases.tiny import DECODER, Tiny

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 96}
DEEPSEEK = EXPERTS | {"n_routed_experts": 4, "n_shared_experts": 2, "n_group": 1, "topk_group": 1, "v_head_dim": 24}
DEEPSEEK |= {"q_lora_rank": 96, "kv_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32}
DEEPSEEK |= {"num_key_value_heads": 4}
QWEN2_MOE = EXPERTS | {"num_experts": 3, "shared_expert_intermediate_size": 160}
GPT2 = {"model_type": "gpt2", "n_embd": 128, "n_layer": 4, "n_head": 4, "n_positions": 2048, "vocab_size": 128}


def decoder(model_type, variant="", **settings):
    return Tiny(DECODER | {"model_type": model_type} | settings, variant)


CASES = [
    decoder("llama"),
    decoder("llama", "biased, tied", attention_bias=True, mlp_bias=True, head_dim=16, tie_word_embeddings=True),
    decoder("mistral"),
    decoder("mixtral", num_local_experts=3),
    decoder("qwen2"),
    decoder("qwen2_moe", **QWEN2_MOE),
    decoder("qwen2_moe", "partly dense", **QWEN2_MOE, mlp_only_layers=[1], decoder_sparse_step=2, qkv_bias=False),
    decoder("qwen3"),
    decoder("qwen3", "biased", attention_bias=True),
    decoder("qwen3_moe", **EXPERTS, num_experts=3),
    decoder("cohere"),
    decoder("cohere", "head norms", use_qk_norm=True),
    decoder("cohere2"),
    decoder("gemma"),
    decoder("gemma2"),
    decoder("gemma3_text"),
    decoder("phi"),
    decoder("phi", "head norms", qk_layernorm=True),
    decoder("phi3"),
    decoder("deepseek_v2", **DEEPSEEK),
    decoder(
        "deepseek_v2",
        "no query latent",
        **DEEPSEEK | {"q_lora_rank": None},
        first_k_dense_replace=1,
        attention_bias=True,
    ),
    decoder("deepseek_v3", **DEEPSEEK),
    decoder("opt", ffn_dim=192),
    decoder("opt", "projected", ffn_dim=192, word_embed_proj_dim=64, do_layer_norm_before=False, enable_bias=False),
    Tiny(GPT2),
    Tiny(GPT2 | {"n_inner": 96}, "stated width"),
]
