"""Granite, OLMo, SmolLM3, Ministral, InternLM 3, Falcon, StarCoder and GPT-NeoX."""

from family_cases.llama_like import GPT2, decoder
from family_cases.tiny import DECODER, Tiny

UNGROUPED = {key: value for key, value in DECODER.items() if key != "num_key_value_heads"}
FALCON = {key: value for key, value in UNGROUPED.items() if key != "intermediate_size"} | {"model_type": "falcon"}
NEW_FALCON = FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2}
STARCODER = GPT2 | {"model_type": "gpt_bigcode", "bos_token_id": 1, "eos_token_id": 2}
GPT_NEOX = UNGROUPED | {"model_type": "gpt_neox"}

CASES = [
    decoder("granite"),
    decoder("granite", "biased, tied", attention_bias=True, mlp_bias=True, tie_word_embeddings=True),
    decoder("olmo2"),
    decoder("olmo2", "biased", attention_bias=True),
    decoder("olmo3"),
    decoder("smollm3"),
    decoder("smollm3", "biased, untied", attention_bias=True, mlp_bias=True, tie_word_embeddings=False),
    decoder("ministral", head_dim=32),
    decoder("ministral3", head_dim=16),
    decoder("internlm3", head_dim=32),
    decoder("internlm3", "biased", head_dim=16, qkv_bias=True, bias=True),
    Tiny(FALCON),
    Tiny(NEW_FALCON, "40B"),
    Tiny(NEW_FALCON | {"num_ln_in_parallel_attn": 1, "ffn_hidden_size": 192, "tie_word_embeddings": False}, "11B"),
    Tiny(FALCON | {"multi_query": False, "parallel_attn": False, "bias": True, "alibi": True}, "RW"),
    Tiny(STARCODER),
    Tiny(STARCODER | {"multi_query": False, "n_inner": 192}, "all heads, stated width"),
    decoder("starcoder2"),
    decoder("starcoder2", "unbiased, untied", use_bias=False, tie_word_embeddings=False),
    Tiny(GPT_NEOX),
    Tiny(GPT_NEOX | {"attention_bias": False, "tie_word_embeddings": True}, "unbiased, tied"),
]
