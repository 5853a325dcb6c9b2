"""StarCoder 1 (GPTBigCode) and 2. The first has GPT-2's names, but its dense weights are [N, K] as usual."""

from gptqkit.formats.architectures import parts
from gptqkit.formats.architectures.blueprint import Size
from gptqkit.formats.architectures.builder import Builder, UnstatedError
from gptqkit.formats.architectures.family import Family
from gptqkit.formats.architectures.scaled_activation import scalable_mlp

_MLP = ("c_fc", "c_proj")


def _starcoder(model: Builder) -> None:
    if model.config.switch("add_cross_attention"):
        raise UnstatedError("add_cross_attention")
    root = model.root("transformer.", "wte")
    hidden = model.size("n_embd")
    qkv_width = _qkv_width(model, hidden)
    inner = _inner_width(model, hidden)
    model.tensor(f"{root}wpe.weight", model.config.size("n_positions"), hidden.value)
    model.norm(f"{root}ln_f", hidden.value, bias=True)
    for layer, _ in model.layers(f"{root}h", "n_layer"):
        model.norm(f"{layer}.ln_1", hidden.value, bias=True)
        model.projection(f"{layer}.attn.c_attn", hidden, qkv_width, bias=True)
        model.projection(f"{layer}.attn.c_proj", hidden, hidden, bias=True)
        model.norm(f"{layer}.ln_2", hidden.value, bias=True)
        scalable_mlp(model, f"{layer}.mlp", _MLP, bias=True, width=inner, hidden=hidden)
    model.embedding_and_head(f"{root}wte", hidden)


def _qkv_width(model: Builder, hidden: Size) -> Size:
    """The outputs of c_attn. With `multi_query`, all heads share one key and one value."""
    if not model.config.switch("multi_query"):
        return Size(3 * hidden.value, "3 n_embd")
    head_size = hidden.value // model.config.size("n_head")
    return Size(hidden.value + 2 * head_size, "n_embd + 2 n_embd / n_head")


def _inner_width(model: Builder, hidden: Size) -> Size:
    """The MLP's width. Padding states `n_inner` where the config does not."""
    if model.config.size("n_inner", 0):
        return model.size("n_inner")
    return Size(4 * hidden.value, "4 n_embd", key="n_inner")


def _starcoder2(model: Builder) -> None:
    root = model.root("model.", "embed_tokens")
    bias = model.config.switch("use_bias")
    model.norm(f"{root}norm", bias=True)
    for layer, _ in model.layers(f"{root}layers"):
        model.norm(f"{layer}.input_layernorm", bias=True)
        parts.attention(model, f"{layer}.self_attn", qkv_bias=bias, output_bias=bias)
        model.norm(f"{layer}.post_attention_layernorm", bias=True)
        scalable_mlp(model, f"{layer}.mlp", _MLP, bias, model.size("intermediate_size"), model.hidden)
    model.embedding_and_head(f"{root}embed_tokens", model.hidden)


FAMILIES = (
    Family("gpt_bigcode", "GPTBigCode", _starcoder),
    Family("starcoder2", "Starcoder2", _starcoder2),
)
