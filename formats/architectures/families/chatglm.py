"""ChatGLM 2 and 3, and GLM-4 as first published. ChatGLM 1 shares the model_type, but states none of these sizes."""

from dataclasses import replace

from gptqkit.formats.architectures.blueprint import Mlp, Size
from gptqkit.formats.architectures.builder import Builder
from gptqkit.formats.architectures.family import Family
from gptqkit.formats.architectures.remote_code import not_described


def _chatglm(model: Builder) -> None:
    config = model.config
    root = model.root("transformer.", "embedding.word_embeddings")
    has_norm_bias = not config.switch("rmsnorm")
    for layer, _ in model.layers(f"{root}encoder.layers", "num_layers"):
        model.norm(f"{layer}.input_layernorm", bias=has_norm_bias)
        _attention(model, f"{layer}.self_attention")
        model.norm(f"{layer}.post_attention_layernorm", bias=has_norm_bias)
        _mlp(model, f"{layer}.mlp")
    if config.switch("post_layer_norm"):
        model.norm(f"{root}encoder.final_layernorm", bias=has_norm_bias)
    # The head lies in the body, so every class has it. Most checkpoints name the bare ChatGLMModel.
    replace(model, has_head=True).embedding_and_head(
        f"{root}embedding.word_embeddings",
        model.hidden,
        head=f"{root}output_layer",
        vocabulary=model.size("padded_vocab_size"),
    )
    if config.states("vision_config"):
        model.part("vision tower", (f"{root}vision",), not_described)


def _attention(model: Builder, block: str) -> None:
    config = model.config
    heads = config.size("num_attention_heads")
    kv_heads = config.size("multi_query_group_num") if config.switch("multi_query_attention") else heads
    head_size = config.size("kv_channels")
    qkv_width = Size((heads + 2 * kv_heads) * head_size, "the query, key and value heads x kv_channels")
    query_width = Size(heads * head_size, "num_attention_heads x kv_channels")
    bias = config.switch("add_bias_linear")
    model.projection(f"{block}.query_key_value", model.hidden, qkv_width, bias or config.switch("add_qkv_bias"))
    model.projection(f"{block}.dense", query_width, model.hidden, bias)


def _mlp(model: Builder, block: str) -> None:
    """A gated MLP whose dense_h_to_4h gives the gate's outputs, then the up projection's."""
    width = model.size("ffn_hidden_size")
    bias = model.config.switch("add_bias_linear")
    feeder = f"{block}.dense_h_to_4h"
    down = f"{block}.dense_4h_to_h"
    model.projection(feeder, model.hidden, Size(2 * width.value, f"2 {width.source}"), bias)
    model.projection(down, width, model.hidden, bias)
    model.blueprint.mlps.append(Mlp((feeder,), down, width.value, width.key, copies=2))


FAMILIES = (
    Family("chatglm", "ChatGLM", _chatglm, defaults={"rmsnorm": True, "post_layer_norm": True}, remote_code=True),
)
