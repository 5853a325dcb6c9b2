"""OPT."""

from gptqkit.formats.architectures import parts
from gptqkit.formats.architectures.builder import Builder
from gptqkit.formats.architectures.family import Family

# Its table of positions begins with two rows that are never used.
_POSITION_OFFSET = 2


def _opt(model: Builder) -> None:
    config = model.config
    root = model.root("model.", "decoder.embed_tokens") + "decoder"
    hidden = model.hidden
    positions = config.size("max_position_embeddings") + _POSITION_OFFSET
    model.tensor(f"{root}.embed_positions.weight", positions, hidden.value)
    embedded = model.size("word_embed_proj_dim", hidden.value)
    if embedded.value != hidden.value:
        model.projection(f"{root}.project_in", embedded, hidden)
        model.projection(f"{root}.project_out", hidden, embedded)
    has_norms = config.switch("layer_norm_elementwise_affine")
    if has_norms and config.switch("do_layer_norm_before") and not config.switch("_remove_final_layer_norm"):
        model.norm(f"{root}.final_layer_norm", bias=True)

    bias = config.switch("enable_bias")
    for layer, _ in model.layers(f"{root}.layers"):
        for name in ("q_proj", "k_proj", "v_proj", "out_proj"):
            model.projection(f"{layer}.self_attn.{name}", hidden, hidden, bias)
        parts.mlp(model, layer, model.size("ffn_dim"), ("fc1", "fc2"), bias)
        if has_norms:
            model.norm(f"{layer}.self_attn_layer_norm", bias=True)
            model.norm(f"{layer}.final_layer_norm", bias=True)
    model.embedding_and_head(f"{root}.embed_tokens", embedded)


FAMILIES = (Family("opt", "OPT", _opt),)
