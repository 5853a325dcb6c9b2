"""Gemma 4's text decoder."""

from gptqkit.formats import limits
from gptqkit.formats.architectures import parts, stacked_experts
from gptqkit.formats.architectures.blueprint import Size
from gptqkit.formats.architectures.builder import Builder
from gptqkit.formats.architectures.family import Family, Naming, Roles, Stacking

_STACKING = Stacking()
_GLOBAL_EVERY = 6  # layers, where the config does not list their types
_GLOBAL_HEAD_SIZE = 512  # where the config does not state it
_LAYER_DIGITS = len(str(limits.LAYERS))


def _build(model: Builder) -> None:
    parts.decoder(_layer)(model)
    width = _per_layer_width(model)
    if not width.value:
        return
    # A second embedding gives each layer an input of its own.
    root = model.root("model.", "embed_tokens")
    all_layers = Size(_layer_count(model) * width.value, f"num_hidden_layers x {width.source}")
    vocabulary = model.size("vocab_size_per_layer_input")
    model.tensor(f"{root}embed_tokens_per_layer.weight", vocabulary.value, all_layers.value)
    model.projection(f"{root}per_layer_model_projection", model.hidden, all_layers)
    model.norm(f"{root}per_layer_projection_norm", width.value)


def _layer(model: Builder, layer: str, number: int) -> None:
    parts.two_norms(model, layer)
    model.norm(f"{layer}.pre_feedforward_layernorm")
    model.norm(f"{layer}.post_feedforward_layernorm")
    _layer_scalar(model, layer)
    _attention(model, f"{layer}.self_attn", number)
    parts.mlp(model, f"{layer}.mlp", _mlp_width(model, number))
    if model.config.switch("enable_moe_block"):
        _experts(model, layer)
    width = _per_layer_width(model)
    if width.value:
        model.projection(f"{layer}.per_layer_input_gate", model.hidden, width)
        model.projection(f"{layer}.per_layer_projection", width, model.hidden)
        model.norm(f"{layer}.post_per_layer_input_norm")


def _layer_scalar(model: Builder, layer: str) -> None:
    """The factor on a layer's output. It is a buffer that loaders take as 1, so only a model with none may lack it."""
    name = f"{layer}.layer_scalar"
    if any(stored.endswith(".layer_scalar") for stored in model.stored):
        model.tensor(name, 1)
    else:
        model.optional(name)


def _attention(model: Builder, block: str, number: int) -> None:
    heads = _heads(model, number)
    bias = model.config.switch("attention_bias")
    model.projection(f"{block}.q_proj", model.hidden, heads.query_width, bias)
    model.projection(f"{block}.o_proj", heads.query_width, model.hidden, bias)
    model.norm(f"{block}.q_norm", heads.size)

    projections = [f"{block}.k_proj"]
    if not _values_are_keys(model, number):
        projections.append(f"{block}.v_proj")
    if _shares_kv(model, number):
        # Published checkpoints still hold these, and loaders skip them.
        projections = [name for name in projections if name in model.stored]
        model.optional(f"{block}.k_norm.weight")
    else:
        model.norm(f"{block}.k_norm", heads.size)
    for name in projections:
        model.projection(name, model.hidden, heads.kv_width, bias)


def _heads(model: Builder, number: int) -> parts.Heads:
    """A layer's heads. Global layers have their own sizes, which newer configs state layer by layer."""
    config = model.config
    query = config.size("num_attention_heads")
    kv = config.size("num_key_value_heads")
    size = config.size("head_dim")
    if config.states("per_layer_config"):
        by_layer = config.part("per_layer_config")
        for digits in range(1, _LAYER_DIGITS + 1):  # transformers pads the numbers with zeros
            own = by_layer.part(str(number).zfill(digits))
            kv = own.size("num_key_value_heads", kv)
            size = own.size("head_dim", size)
        return parts.Heads(query, kv, size)
    if _is_global(model, number):
        size = config.size("global_head_dim", _GLOBAL_HEAD_SIZE)
    if _values_are_keys(model, number):
        kv = config.size("num_global_key_value_heads", kv)
    return parts.Heads(query, kv, size)


def _mlp_width(model: Builder, number: int) -> Size:
    width = model.size("intermediate_size")
    has_double_wide = model.config.switch("use_double_wide_mlp") and _shares_kv(model, _layer_count(model) - 1)
    if not has_double_wide:
        return width
    if _shares_kv(model, number):
        return Size(2 * width.value, f"2 x {width.source}")
    return width


def _experts(model: Builder, layer: str) -> None:
    """The router, the experts and their norms, which work beside the layer's MLP."""
    count = model.size("num_experts", limit=limits.EXPERTS)
    model.projection(f"{layer}.router.proj", model.hidden, count)
    model.tensor(f"{layer}.router.scale", model.hidden.value)
    model.tensor(f"{layer}.router.per_expert_scale", count.value)
    width = stacked_experts.expert_width(model, "moe_intermediate_size")
    stacked_experts.experts(model, f"{layer}.experts", _STACKING, count.value, width)
    model.norm(f"{layer}.pre_feedforward_layernorm_2")
    model.norm(f"{layer}.post_feedforward_layernorm_1")
    model.norm(f"{layer}.post_feedforward_layernorm_2")


def _layer_count(model: Builder) -> int:
    return model.config.size("num_hidden_layers", limit=limits.LAYERS)


def _per_layer_width(model: Builder) -> Size:
    """The width of each layer's own input. It is 0 in a model that has none."""
    key = "hidden_size_per_layer_input"
    return model.size(key, 0) if model.config.states(key) else model.size(key)


def _is_global(model: Builder, number: int) -> bool:
    """Whether the layer attends to the whole text, and not to a window. The last always does."""
    if number == _layer_count(model) - 1:
        return True
    layer_types = model.config.layer_numbers("layer_types")
    if number < len(layer_types):
        return bool(layer_types[number] != "sliding_attention")
    return (number + 1) % _GLOBAL_EVERY == 0


def _values_are_keys(model: Builder, number: int) -> bool:
    return model.config.switch("attention_k_eq_v") and _is_global(model, number)


def _shares_kv(model: Builder, number: int) -> bool:
    """Whether the layer reuses an earlier one's keys and values."""
    return number >= _layer_count(model) - model.config.size("num_kv_shared_layers", 0)


_ROLES = Roles(
    column_split=("per_layer_model_projection",),
    replicated=("per_layer_input_gate", "per_layer_projection", "router.proj"),
)
FAMILIES = (Family("gemma4_text", "Gemma4", _build, naming=Naming(stacking=_STACKING), roles=_ROLES),)
