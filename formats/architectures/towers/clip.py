"""The vision towers of CLIP and SigLIP, which have the same encoder."""

from gptqkit.formats.architectures import parts
from gptqkit.formats.architectures.builder import Builder


def clip(vision: Builder, root: str) -> None:
    """CLIP puts a class token before the patches."""
    vision.tensor(f"{root}.embeddings.class_embedding", vision.hidden.value)
    _embeddings(vision, f"{root}.embeddings", positions=patch_count(vision) + 1)
    vision.norm(f"{root}.pre_layrnorm", bias=True)  # so it is spelled
    _encoder(vision, root)


def siglip(vision: Builder, root: str) -> None:
    """SigLIP has no class token. It may end in a head that pools the patches."""
    _embeddings(vision, f"{root}.embeddings", positions=patch_count(vision))
    vision.tensor(f"{root}.embeddings.patch_embedding.bias", vision.hidden.value)
    _encoder(vision, root)
    if vision.config.switch("vision_use_head"):
        _pooling_head(vision, f"{root}.head")


def patch_count(vision: Builder) -> int:
    """How many patches a square image is cut into."""
    side = vision.config.size("image_size") // vision.config.size("patch_size")
    return side * side


def _embeddings(vision: Builder, block: str, positions: int) -> None:
    hidden = vision.hidden.value
    patch = vision.config.size("patch_size")
    vision.tensor(f"{block}.patch_embedding.weight", hidden, vision.config.size("num_channels"), patch, patch)
    vision.tensor(f"{block}.position_embedding.weight", positions, hidden)
    vision.optional(f"{block}.position_ids")  # old releases of transformers saved it


def _encoder(vision: Builder, root: str) -> None:
    for layer, _ in vision.layers(f"{root}.encoder.layers"):
        vision.norm(f"{layer}.layer_norm1", bias=True)
        vision.norm(f"{layer}.layer_norm2", bias=True)
        for name in ("q_proj", "k_proj", "v_proj", "out_proj"):
            vision.projection(f"{layer}.self_attn.{name}", vision.hidden, vision.hidden, bias=True)
        parts.mlp(vision, f"{layer}.mlp", names=("fc1", "fc2"), bias=True)
    vision.norm(f"{root}.post_layernorm", bias=True)


def _pooling_head(vision: Builder, head: str) -> None:
    hidden = vision.hidden.value
    vision.tensor(f"{head}.probe", 1, 1, hidden)
    vision.tensor(f"{head}.attention.in_proj_weight", 3 * hidden, hidden)
    vision.tensor(f"{head}.attention.in_proj_bias", 3 * hidden)
    vision.projection(f"{head}.attention.out_proj", vision.hidden, vision.hidden, bias=True)
    vision.norm(f"{head}.layernorm", bias=True)
    parts.mlp(vision, f"{head}.mlp", names=("fc1", "fc2"), bias=True)
