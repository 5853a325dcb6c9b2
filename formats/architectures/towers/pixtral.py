"""Pixtral's vision tower, which Mistral 3 has too."""

from gptqkit.formats.architectures import parts
from gptqkit.formats.architectures.builder import Builder


def pixtral(vision: Builder, root: str) -> None:
    """Its positions are rotary, so it has no table of them."""
    patch = vision.config.size("patch_size")
    vision.tensor(f"{root}.patch_conv.weight", vision.hidden.value, vision.config.size("num_channels"), patch, patch)
    vision.norm(f"{root}.ln_pre")
    for layer, _ in vision.layers(f"{root}.transformer.layers"):
        vision.norm(f"{layer}.attention_norm")
        vision.norm(f"{layer}.ffn_norm")
        for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
            vision.projection(f"{layer}.attention.{name}", vision.hidden, vision.hidden)
        parts.mlp(vision, f"{layer}.feed_forward")
