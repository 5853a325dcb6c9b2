"""InternLM 1 and 3, which are Llama with other keys for the biases, and InternLM 2, which has names of its own."""

from gptqkit.formats.architectures import parts
from gptqkit.formats.architectures.builder import Builder
from gptqkit.formats.architectures.family import Family


def _internlm_layer(model: Builder, layer: str, number: int) -> None:
    bias = model.config.switch("bias")
    parts.two_norms(model, layer)
    parts.attention(model, f"{layer}.self_attn", qkv_bias=bias, output_bias=bias)
    parts.mlp(model, f"{layer}.mlp")


def _internlm2(model: Builder) -> None:
    root = model.root("model.", "tok_embeddings")
    heads = parts.heads_of(model)
    bias = model.config.switch("bias")
    model.norm(f"{root}norm")
    for layer, _ in model.layers(f"{root}layers"):
        model.norm(f"{layer}.attention_norm")
        model.projection(f"{layer}.attention.wqkv", model.hidden, heads.qkv_width, bias)
        model.projection(f"{layer}.attention.wo", heads.query_width, model.hidden, bias)
        model.norm(f"{layer}.ffn_norm")
        parts.mlp(model, f"{layer}.feed_forward", names=("w1", "w3", "w2"))
    model.embedding_and_head(f"{root}tok_embeddings", model.hidden, head="output")


def _internlm3_layer(model: Builder, layer: str, number: int) -> None:
    bias = model.config.switch("bias")
    parts.two_norms(model, layer)
    parts.attention(model, f"{layer}.self_attn", qkv_bias=model.config.switch("qkv_bias"), output_bias=bias)
    parts.mlp(model, f"{layer}.mlp", bias=bias)


_BIASED = {"bias": True}
FAMILIES = (
    Family("internlm", "InternLM", parts.decoder(_internlm_layer), defaults=_BIASED, remote_code=True),
    Family("internlm2", "InternLM2", _internlm2, defaults=_BIASED, remote_code=True),
    Family("internlm3", "InternLM3", parts.decoder(_internlm3_layer)),
)
