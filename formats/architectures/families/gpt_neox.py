"""GPT-NeoX, which Pythia, Dolly and RedPajama are too."""

from gptqkit.formats.architectures.blueprint import Size
from gptqkit.formats.architectures.builder import Builder
from gptqkit.formats.architectures.family import Family
from gptqkit.formats.architectures.scaled_activation import scalable_mlp


def _gpt_neox(model: Builder) -> None:
    root = model.root("gpt_neox.", "embed_in")
    hidden = model.hidden
    qkv_width = Size(3 * hidden.value, "3 hidden_size")
    width = model.size("intermediate_size")
    bias = model.config.switch("attention_bias")
    model.norm(f"{root}final_layer_norm", bias=True)
    for layer, _ in model.layers(f"{root}layers"):
        model.norm(f"{layer}.input_layernorm", bias=True)
        model.projection(f"{layer}.attention.query_key_value", hidden, qkv_width, bias)
        model.projection(f"{layer}.attention.dense", hidden, hidden, bias)
        model.norm(f"{layer}.post_attention_layernorm", bias=True)
        scalable_mlp(model, f"{layer}.mlp", ("dense_h_to_4h", "dense_4h_to_h"), bias=True, width=width, hidden=hidden)
    model.embedding_and_head(f"{root}embed_in", hidden, _head(model))


def _head(model: Builder) -> str:
    """The head is published as embed_out. transformers 5 holds it as lm_head, and GPTQModel saves it so."""
    if "lm_head" in model.stored and "embed_out" not in model.stored:
        return "lm_head"
    return "embed_out"


FAMILIES = (Family("gpt_neox", "GPTNeoX", _gpt_neox),)
