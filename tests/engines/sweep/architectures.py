"""The architectures of the sweep, and the sizes that make each of them tiny."""

# Each size goes to every config that has a setting of that name. With groups of 128, two ranks cut a group of the
# MLP, and four ranks cut one of the attention and of the experts too.
DECODER_SIZES = {
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 512,
    "max_position_embeddings": 2048,
    "ffn_dim": 384,
    "word_embed_proj_dim": 256,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "moe_num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_k": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "num_dense_layers": 1,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
    "shared_intermediate_size": 256,
    "intermediate_size_mlp": 384,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "num_nextn_predict_layers": 0,
}
TOWER_SIZES = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "depth": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_heads": 4,
    "head_dim": 32,
    "out_hidden_size": 256,
    "deepstack_visual_indexes": [0],
}

_ALL_HEADS = {"num_key_value_heads": 4}
_LATENT = _ALL_HEADS | {"qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 64}
_LINEAR_THEN_FULL = {"layer_types": ["linear_attention", "full_attention"]}
_SLIDING_THEN_FULL = {"layer_types": ["sliding_attention", "full_attention"]}
_CONV_THEN_FULL = {"layer_types": ["conv", "full_attention"]}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 64, "mamba_n_groups": 4, "mamba_d_state": 32}
_GEMMA4 = _SLIDING_THEN_FULL | {"global_head_dim": 64, "vocab_size_per_layer_input": 512, "num_experts": None}
_GEMMA4_VISION = TOWER_SIZES | {"position_embedding_size": 16}
_SIGMOID_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}


def _rotary(sections, **settings):
    """Multimodal rotary settings. The sections add up to half of a head's rotated width."""
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": sections} | settings}


_QWEN_VL = _rotary([8, 12, 12])
_QWEN3_5_VL = _LINEAR_THEN_FULL | _rotary([4, 2, 2], partial_rotary_factor=0.25)
_GLM_VL = _rotary([4, 6, 6], partial_rotary_factor=0.5)

# By model_type: the settings that the sizes above do not cover. Some are known only to vLLM, which expects them
# because the published configs have them.
DENSE = {
    "apertus": {},
    "arcee": {},
    "bloom": {},
    "cohere": {},
    "cohere2": _SLIDING_THEN_FULL,
    "ernie4_5": {},
    "exaone4": _SLIDING_THEN_FULL,
    "falcon": {"new_decoder_architecture": True, "num_kv_heads": 4},
    "gemma": {},
    "gemma2": {},
    "gemma3_text": _SLIDING_THEN_FULL,
    "gemma4_text": _GEMMA4,
    "glm": {},
    "glm4": {},
    "gpt2": {},
    "gpt_bigcode": {},
    "gpt_neox": {},
    "gptj": {},
    "granite": {},
    "hunyuan_v1_dense": {},
    "llama": {},
    "ministral3": {},
    "mistral": {},
    "nemotron": {},
    "olmo": {},
    "olmo2": {},
    "olmo3": _SLIDING_THEN_FULL,
    "opt": {},
    "phi": {},
    "phi3": {},
    "qwen2": {},
    "qwen3": {},
    "seed_oss": {},
    "smollm3": {},
    "stablelm": {},
    "starcoder2": {},
}
EXPERTS = {
    "afmoe": _SLIDING_THEN_FULL | {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "cohere2_moe": _SLIDING_THEN_FULL,
    "ernie4_5_moe": {},
    "exaone_moe": _SLIDING_THEN_FULL,
    "glm4_moe": {"head_dim": 64},
    "gpt_oss": {},
    "granitemoe": {},
    "hunyuan_v1_moe": {"moe_topk": 2},
    "llama4_text": {"num_experts_per_tok": 1},
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "mixtral": {},
    "olmoe": _ALL_HEADS,
    "qwen2_moe": {},
    "qwen3_moe": {},
}
HYBRID = {
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 512},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "lfm2": _CONV_THEN_FULL | {"conv_dim": 256, "block_dim": 256},
    "lfm2_moe": _CONV_THEN_FULL,
    "olmo_hybrid": _LINEAR_THEN_FULL,
    "qwen3_5_text": _LINEAR_THEN_FULL,
    "qwen3_5_moe_text": _LINEAR_THEN_FULL,
    "qwen3_next": _LINEAR_THEN_FULL,
}
LATENT_ATTENTION = {
    "deepseek_v2": _LATENT | {"q_lora_rank": None},
    "deepseek_v3": _LATENT | _SIGMOID_ROUTER,
    "glm4_moe_lite": _LATENT | _SIGMOID_ROUTER | {"first_k_dense_replace": 1},
    "minicpm3": _LATENT,
}
MULTIMODAL = {
    "gemma3": {"text_config": _SLIDING_THEN_FULL},
    "gemma4": {"text_config": _GEMMA4, "vision_config": _GEMMA4_VISION},
    "glm4v": {"text_config": _GLM_VL},
    "glm4v_moe": {"text_config": _GLM_VL | {"head_dim": 64, "use_qk_norm": False}},
    "idefics3": {},
    "internvl": {},
    "llava": {},
    "llava_next": {},
    "llava_onevision": {},
    "paligemma": {"projection_dim": 256, "vision_config": {"projection_dim": 256}},
    "qwen2_vl": {"text_config": _QWEN_VL, "vision_config": {"embed_dim": 128, "hidden_size": 256}},
    "qwen2_5_vl": {"text_config": _QWEN_VL, "vision_config": {"fullatt_block_indexes": [1]}},
    "qwen3_5": {"text_config": _QWEN3_5_VL},
    "qwen3_5_moe": {"text_config": _QWEN3_5_VL},
    "qwen3_vl": {"text_config": _QWEN_VL},
    "qwen3_vl_moe": {"text_config": _QWEN_VL | {"norm_topk_prob": True, "moe_intermediate_size": 384}},
}
ARCHITECTURES = DENSE | EXPERTS | HYBRID | LATENT_ATTENTION | MULTIMODAL
