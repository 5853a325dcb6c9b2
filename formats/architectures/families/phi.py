"""Phi, which has biases throughout and no gate, and Phi-3, which fuses its projections."""

from gptqkit.formats.architectures import parts
from gptqkit.formats.architectures.builder import Builder
from gptqkit.formats.architectures.family import Family, Naming


def _phi(model: Builder) -> None:
    root = model.root("model.", "embed_tokens")
    model.norm(f"{root}final_layernorm", bias=True)
    for layer, _ in model.layers(f"{root}layers"):
        model.norm(f"{layer}.input_layernorm", bias=True)
        parts.attention(model, f"{layer}.self_attn", qkv_bias=True, output_bias=True, output="dense")
        if model.config.switch("qk_layernorm"):
            head_size = parts.heads_of(model).size
            model.norm(f"{layer}.self_attn.q_layernorm", head_size, bias=True)
            model.norm(f"{layer}.self_attn.k_layernorm", head_size, bias=True)
        parts.mlp(model, f"{layer}.mlp", names=("fc1", "fc2"), bias=True)
    model.embedding_and_head(f"{root}embed_tokens", model.hidden, head_bias=True)


def _phi3_layer(model: Builder, layer: str, number: int) -> None:
    parts.two_norms(model, layer)
    heads = parts.heads_of(model)
    model.projection(f"{layer}.self_attn.qkv_proj", model.hidden, heads.qkv_width)
    model.projection(f"{layer}.self_attn.o_proj", heads.query_width, model.hidden)
    if f"{layer}.mlp.gate_proj" in model.stored:  # as GPTQModel saves it
        parts.mlp(model, f"{layer}.mlp")
    else:
        parts.fused_mlp(model, f"{layer}.mlp")


FAMILIES = (
    Family("phi", "Phi", _phi),
    Family("phi3", "Phi3", parts.decoder(_phi3_layer), naming=Naming(fuses_gate_up=True)),
)
