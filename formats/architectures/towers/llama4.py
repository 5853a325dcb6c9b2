"""Llama 4's vision tower."""

from gptqkit.formats.architectures import parts
from gptqkit.formats.architectures.blueprint import Size
from gptqkit.formats.architectures.builder import Builder
from gptqkit.formats.architectures.towers.clip import patch_count


def llama4(vision: Builder, root: str) -> None:
    """An encoder like CLIP's, with a linear patch embedding before it and an adapter after it."""
    _embeddings(vision, root)
    vision.norm(f"{root}.layernorm_pre", bias=True)
    for layer, _ in vision.layers(f"{root}.model.layers"):
        vision.norm(f"{layer}.input_layernorm", bias=True)
        vision.norm(f"{layer}.post_attention_layernorm", bias=True)
        for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
            vision.projection(f"{layer}.self_attn.{name}", vision.hidden, vision.hidden, bias=True)
        parts.mlp(vision, f"{layer}.mlp", names=("fc1", "fc2"), bias=True)
    vision.norm(f"{root}.layernorm_post", bias=True)

    adapter = f"{root}.vision_adapter.mlp"
    outputs = vision.size("projector_output_dim")
    vision.projection(f"{adapter}.fc1", vision.size("intermediate_size"), vision.size("projector_input_dim"))
    vision.projection(f"{adapter}.fc2", outputs, outputs)


def _embeddings(vision: Builder, root: str) -> None:
    patch = vision.config.size("patch_size")
    pixels = Size(vision.config.size("num_channels") * patch * patch, "num_channels x patch_size x patch_size")
    vision.projection(f"{root}.patch_embedding.linear", pixels, vision.hidden)
    vision.tensor(f"{root}.class_embedding", vision.hidden.value)
    vision.tensor(f"{root}.positional_embedding_vlm", patch_count(vision) + 1, vision.hidden.value)
