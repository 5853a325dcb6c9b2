"""Llama 4's text decoder."""

from gptqkit.formats import limits
from gptqkit.formats.architectures import parts, stacked_experts
from gptqkit.formats.architectures.builder import Builder
from gptqkit.formats.architectures.family import Family, Naming, Stacking
from gptqkit.formats.architectures.wrapper import AS_LLAVA, unwrapped

_STACKING = Stacking(inputs_first=True)


def _layer(model: Builder, layer: str, number: int) -> None:
    parts.two_norms(model, layer)
    parts.attention_with_optional_bias(model, f"{layer}.self_attn")
    block = f"{layer}.feed_forward"
    if not _has_experts(model, number):
        parts.mlp(model, block, model.size("intermediate_size_mlp"))
        return
    count = model.size("num_local_experts", limit=limits.EXPERTS)
    width = stacked_experts.expert_width(model, "intermediate_size")
    model.projection(f"{block}.router", model.hidden, count)
    stacked_experts.experts(model, f"{block}.experts", _STACKING, count.value, width)
    parts.mlp(model, f"{block}.shared_expert", width)


def _has_experts(model: Builder, number: int) -> bool:
    """The config lists the layers with experts, or else says how far apart they are."""
    if "moe_layers" in model.config.effective and model.config.states("moe_layers"):
        return number in model.config.layer_numbers("moe_layers")
    return (number + 1) % model.config.size("interleave_moe_layer_step") == 0


def _build(model: Builder) -> None:
    parts.decoder(_layer)(unwrapped(model, AS_LLAVA))


FAMILIES = (Family("llama4_text", "Llama4", _build, naming=Naming(stacking=_STACKING)),)
