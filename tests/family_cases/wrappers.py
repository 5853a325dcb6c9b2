"""The multimodal wrappers, each round a tiny decoder."""

from family_cases.tiny import DECODER, Tiny

VISION = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 32, "patch_size": 8}
CLIP = VISION | {"model_type": "clip_vision_model"}
SIGLIP = VISION | {"model_type": "siglip_vision_model", "vision_use_head": False}
PIXTRAL = VISION | {"model_type": "pixtral"}
GEMMA4_VISION = VISION | {"num_key_value_heads": 1, "head_dim": 32, "position_embedding_size": 16}
GEMMA4_AUDIO = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "output_proj_dims": 96}
GEMMA4_AUDIO |= {"subsampling_conv_channels": [16, 8], "use_clipped_linears": False}
LLAMA4_VISION = VISION | {"intermediate_size": 256, "projector_input_dim": 96, "projector_output_dim": 96}
LLAMA4_VISION |= {"vision_output_dim": 96}

QWEN_PATCHES = {"depth": 2, "num_heads": 2, "patch_size": 4}
QWEN2_VISION = QWEN_PATCHES | {"embed_dim": 64, "hidden_size": 128, "mlp_ratio": 3}
QWEN2_5_VISION = QWEN_PATCHES | {"hidden_size": 64, "intermediate_size": 96, "out_hidden_size": 128}
QWEN3_5_VISION = QWEN2_5_VISION | {"num_position_embeddings": 16}
QWEN3_VISION = QWEN3_5_VISION | {"deepstack_visual_indexes": [0, 1]}

# The sections add up to half of a head's rotated width.
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 6, 6]}}
OLD_MROPE = {"rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]}}
QWEN3 = MROPE | {"head_dim": 32}
QWEN3_5 = {"head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
QWEN3_5 |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
QWEN3_5 |= {"rope_parameters": MROPE["rope_parameters"] | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
GEMMA4 = {"head_dim": 32, "global_head_dim": 64, "vocab_size_per_layer_input": 128, "hidden_size_per_layer_input": 32}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
LLAMA4 = {"head_dim": 32, "intermediate_size_mlp": 160, "num_local_experts": 3}


def text(model_type, **settings):
    return DECODER | {"model_type": model_type} | settings


def wrapper(model_type, class_prefix, text_config, vision_config, variant="", **settings):
    config = {"model_type": model_type, "architectures": [f"{class_prefix}ForConditionalGeneration"]}
    if text_config:
        config["text_config"] = text_config
    return Tiny(config | {"vision_config": vision_config} | settings, variant)


CASES = [
    wrapper("gemma3", "Gemma3", text("gemma3_text", head_dim=32), SIGLIP, mm_tokens_per_image=4),
    wrapper("llava", "Llava", text("llama"), CLIP),
    wrapper(
        "llava",
        "Llava",
        text("qwen2"),
        SIGLIP | {"vision_use_head": True},
        "SigLIP, two feature layers",
        vision_feature_layer=[-2, -1],
    ),
    wrapper("llava", "Llava", text("mistral"), PIXTRAL, "Pixtral", multimodal_projector_bias=False),
    wrapper("llava_next", "LlavaNext", text("mistral"), CLIP),
    wrapper("mistral3", "Mistral3", text("mistral"), PIXTRAL, tie_word_embeddings=False),
    wrapper("mistral3", "Mistral3", text("ministral3", head_dim=32), PIXTRAL, "tied", tie_word_embeddings=True),
    wrapper("qwen2_vl", "Qwen2VL", text("qwen2_vl_text", **MROPE), QWEN2_VISION),
    wrapper("qwen2_vl", "Qwen2VL", None, QWEN2_VISION, "flat, tied", **DECODER, **OLD_MROPE, tie_word_embeddings=True),
    wrapper("qwen2_5_vl", "Qwen2_5_VL", text("qwen2_5_vl_text", **MROPE), QWEN2_5_VISION),
    wrapper("qwen3_vl", "Qwen3VL", text("qwen3_vl_text", **QWEN3), QWEN3_VISION),
    wrapper(
        "qwen3_vl_moe",
        "Qwen3VLMoe",
        text("qwen3_vl_moe_text", **QWEN3, **EXPERTS),
        QWEN3_VISION,
        tie_word_embeddings=False,
    ),
    wrapper("qwen3_5", "Qwen3_5", text("qwen3_5_text", **QWEN3_5), QWEN3_5_VISION),
    wrapper(
        "qwen3_5_moe",
        "Qwen3_5Moe",
        text("qwen3_5_moe_text", **QWEN3_5, **EXPERTS, shared_expert_intermediate_size=160),
        QWEN3_5_VISION,
    ),
    wrapper("gemma4", "Gemma4", text("gemma4_text", **GEMMA4), GEMMA4_VISION | {"standardize": True}),
    wrapper(
        "gemma4",
        "Gemma4",
        text("gemma4_text", **GEMMA4),
        GEMMA4_VISION,
        "audio",
        audio_config=GEMMA4_AUDIO,
    ),
    wrapper("llama4", "Llama4", text("llama4_text", **LLAMA4), LLAMA4_VISION),
]
