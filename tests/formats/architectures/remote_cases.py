"""Configs of the families that only remote code runs."""

from typing import NamedTuple

import damage
from support import make_checkpoint

from gptqkit.formats.architectures.table import build_blueprint
from gptqkit.formats.config import ModelConfig


def checkpoint(path, config, **options):
    """A whole model in plain GPTQ, with a dense head under whichever name the family gives it."""
    folder = make_checkpoint(path, config, **options)
    head = build_blueprint(ModelConfig(config)).head
    if head != "lm_head":
        damage.unpacked(head)(folder)
    return folder


def remote(model_type, architecture, **settings):
    auto_map = {"AutoModelForCausalLM": f"modeling.{architecture}"}
    return {"model_type": model_type, "architectures": [architecture], "auto_map": auto_map} | settings


def llama_like(model_type, architecture, hidden, width, heads, **settings):
    sizes = {"hidden_size": hidden, "intermediate_size": width, "num_attention_heads": heads}
    return remote(model_type, architecture, **sizes, num_hidden_layers=2, vocab_size=128, **settings)


def chatglm(hidden, width, heads, **settings):
    sizes = {"hidden_size": hidden, "ffn_hidden_size": width, "num_attention_heads": heads}
    sizes |= {"kv_channels": hidden // heads, "num_layers": 2, "padded_vocab_size": 128}
    grouped = {"multi_query_attention": True, "multi_query_group_num": 2, "add_qkv_bias": True}
    return remote("chatglm", "ChatGLMModel", **sizes | grouped | settings)


def qwen(hidden, doubled_width, heads, **settings):
    return llama_like("qwen", "QWenLMHeadModel", hidden, doubled_width, heads, kv_channels=hidden // heads, **settings)


def refined_web(model_type, hidden, heads, **settings):
    return remote(model_type, "RWForCausalLM", hidden_size=hidden, n_head=heads, n_layer=2, vocab_size=128, **settings)


TINY = {
    "baichuan": llama_like("baichuan", "BaichuanForCausalLM", 256, 512, 4),
    "chatglm": chatglm(256, 512, 4),
    "internlm": llama_like("internlm", "InternLMForCausalLM", 256, 512, 4),
    "internlm2": llama_like("internlm2", "InternLM2ForCausalLM", 256, 512, 4, num_key_value_heads=2, bias=False),
    "minicpm": llama_like("minicpm", "MiniCPMForCausalLM", 256, 512, 4),
    "qwen": qwen(256, 1024, 4),
    "RefinedWeb": refined_web("RefinedWeb", 256, 4, n_head_kv=2),
    "RefinedWebModel": refined_web("RefinedWebModel", 256, 4, multi_query=True, parallel_attn=True),
    "Yi": llama_like("Yi", "YiForCausalLM", 256, 512, 4, num_key_value_heads=2),
}


class RealSize(NamedTuple):
    """A maker's model, cut to two layers and a small vocabulary, with some of its tensors' shapes."""

    config: dict
    shapes: dict


REAL_SIZES = {
    "Baichuan-7B": RealSize(
        llama_like("baichuan", "BaiChuanForCausalLM", 4096, 11008, 32),
        {"model.layers.1.self_attn.W_pack.weight": (12288, 4096), "model.layers.1.mlp.up_proj.weight": (11008, 4096)},
    ),
    "chatglm2-6b": RealSize(
        chatglm(4096, 13696, 32),
        {
            "transformer.encoder.layers.1.self_attention.query_key_value.bias": (4608,),
            "transformer.encoder.layers.1.mlp.dense_h_to_4h.weight": (27392, 4096),
            "transformer.output_layer.weight": (128, 4096),
        },
    ),
    "internlm-7b": RealSize(
        llama_like("internlm", "InternLMForCausalLM", 4096, 11008, 32, bias=True),
        {"model.layers.1.self_attn.k_proj.bias": (4096,), "model.layers.1.self_attn.o_proj.bias": (4096,)},
    ),
    "internlm2-20b": RealSize(
        llama_like("internlm2", "InternLM2ForCausalLM", 6144, 16384, 48, num_key_value_heads=8, bias=False),
        {
            "model.layers.1.attention.wqkv.weight": (8192, 6144),
            "model.layers.1.feed_forward.w2.weight": (6144, 16384),
            "model.layers.1.ffn_norm.weight": (6144,),
            "model.tok_embeddings.weight": (128, 6144),
            "output.weight": (128, 6144),
        },
    ),
    "MiniCPM-1B": RealSize(
        llama_like("minicpm", "MiniCPMForCausalLM", 1536, 3840, 24, num_key_value_heads=8),
        {"model.layers.1.self_attn.k_proj.weight": (512, 1536)},
    ),
    "MiniCPM-MoE-8x2B": RealSize(
        llama_like("minicpm", "MiniCPMForCausalLM", 2304, 5760, 36, num_experts=8),
        {"model.layers.1.mlp.gate.weight": (8, 2304), "model.layers.1.mlp.experts.7.w2.weight": (2304, 5760)},
    ),
    "Qwen-14B": RealSize(
        qwen(5120, 27392, 40),
        {"transformer.h.1.attn.c_attn.bias": (15360,), "transformer.h.1.mlp.w2.weight": (13696, 5120)},
    ),
    "falcon-7b": RealSize(
        refined_web("RefinedWebModel", 4544, 71, multi_query=True, parallel_attn=True),
        {
            "transformer.h.1.self_attention.query_key_value.weight": (4672, 4544),
            "transformer.h.1.input_layernorm.bias": (4544,),
        },
    ),
    "falcon-rw-1b": RealSize(
        refined_web("RefinedWebModel", 2048, 32, multi_query=False, parallel_attn=False, bias=True),
        {
            "transformer.h.1.self_attention.query_key_value.bias": (6144,),
            "transformer.h.1.post_attention_layernorm.weight": (2048,),
        },
    ),
    "Yi-6B": RealSize(
        llama_like("Yi", "YiForCausalLM", 4096, 11008, 32, num_key_value_heads=4),
        {"model.layers.1.self_attn.v_proj.weight": (512, 4096), "model.layers.1.ln2.weight": (4096,)},
    ),
}
