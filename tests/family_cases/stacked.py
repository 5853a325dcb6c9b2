"""Llama 4, GPT-OSS and Gemma 4, which publish their experts stacked."""

from family_cases.tiny import DECODER, Tiny

LLAMA4 = DECODER | {"model_type": "llama4_text", "head_dim": 32, "num_local_experts": 3, "intermediate_size_mlp": 256}
GPT_OSS = DECODER | {"model_type": "gpt_oss", "head_dim": 32, "num_local_experts": 3, "num_experts_per_tok": 2}
GEMMA4 = DECODER | {"model_type": "gemma4_text", "head_dim": 32, "hidden_size_per_layer_input": 0}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
GLOBAL_HEADS = {"global_head_dim": 64, "num_global_key_value_heads": 1}
PER_LAYER_INPUTS = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 128}
SHARED_KV = {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 96}
HEADS_BY_LAYER = {"per_layer_config": {"1": {"head_dim": 64}, "3": {"head_dim": 64}}}

CASES = [
    Tiny(LLAMA4),
    Tiny(LLAMA4 | {"interleave_moe_layer_step": 2, "attention_bias": True}, "interleaved, biased"),
    Tiny(LLAMA4 | {"moe_layers": [0, 3]}, "listed layers"),
    Tiny(GPT_OSS),
    Tiny(GPT_OSS | {"attention_bias": False, "intermediate_size": 128}, "square experts"),
    Tiny(GEMMA4 | GLOBAL_HEADS),
    Tiny(GEMMA4 | GLOBAL_HEADS | PER_LAYER_INPUTS | SHARED_KV, "per-layer inputs, shared kv"),
    Tiny(GEMMA4 | GLOBAL_HEADS | GEMMA4_EXPERTS | {"attention_k_eq_v": True}, "experts, k is v"),
    Tiny(GEMMA4 | HEADS_BY_LAYER | {"attention_bias": True}, "heads by layer, biased"),
]
