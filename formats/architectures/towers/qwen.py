"""Qwen's vision towers. Each ends in a merger, which joins neighbouring patches and does a projector's work."""

from gptqkit.formats import limits
from gptqkit.formats.architectures import parts
from gptqkit.formats.architectures.blueprint import Size
from gptqkit.formats.architectures.builder import Builder, UnstatedError

_QWEN2_MLP_RATIO = 4


def qwen2(vision: Builder, root: str) -> None:
    """Qwen2-VL's. Its width is `embed_dim`, and its `hidden_size` is that of the decoder."""
    width = vision.size("embed_dim")
    ratio = vision.config.number("mlp_ratio", _QWEN2_MLP_RATIO)
    if not 0 < ratio < limits.DIMENSION:
        raise UnstatedError("mlp_ratio")
    mlp_width = Size(int(width.value * ratio), "embed_dim x mlp_ratio")

    _patch_embedding(vision, root, width)
    for block, _ in vision.layers(f"{root}.blocks", "depth"):
        _norms_and_attention(vision, block, width, norm_bias=True)
        parts.mlp(vision, f"{block}.mlp", mlp_width, ("fc1", "fc2"), bias=True, hidden=width)
    _qwen2_merger(vision, f"{root}.merger", width, vision.hidden, norm_bias=True)


def qwen2_5(vision: Builder, root: str) -> None:
    """Qwen2.5-VL's, with RMS norms and a gated MLP."""
    _patch_embedding(vision, root, vision.hidden)
    for block, _ in vision.layers(f"{root}.blocks", "depth"):
        _norms_and_attention(vision, block, vision.hidden, norm_bias=False)
        parts.mlp(vision, f"{block}.mlp", bias=True)
    _qwen2_merger(vision, f"{root}.merger", vision.hidden, vision.size("out_hidden_size"), norm_bias=False)


def qwen3_5(vision: Builder, root: str) -> None:
    """Qwen3.5's, with a table of positions."""
    hidden = vision.hidden.value
    _patch_embedding(vision, root, vision.hidden)
    vision.tensor(f"{root}.patch_embed.proj.bias", hidden)
    vision.tensor(f"{root}.pos_embed.weight", vision.config.size("num_position_embeddings"), hidden)
    for block, _ in vision.layers(f"{root}.blocks", "depth"):
        _norms_and_attention(vision, block, vision.hidden, norm_bias=True)
        parts.mlp(vision, f"{block}.mlp", names=("linear_fc1", "linear_fc2"), bias=True)
    _qwen3_merger(vision, f"{root}.merger", normed=vision.hidden)


def qwen3(vision: Builder, root: str) -> None:
    """Qwen3-VL's is Qwen3.5's, with one more merger for each block whose output also goes to the decoder."""
    qwen3_5(vision, root)
    blocks = vision.config.effective.get("deepstack_visual_indexes")
    if not isinstance(blocks, list) or len(blocks) > limits.LAYERS:
        raise UnstatedError("deepstack_visual_indexes")
    for number in range(len(blocks)):
        _qwen3_merger(vision, f"{root}.deepstack_merger_list.{number}", normed=_merged(vision, vision.hidden))


def _patch_embedding(vision: Builder, root: str, width: Size) -> None:
    channels = vision.config.size("in_channels")
    frames = vision.config.size("temporal_patch_size")
    patch = vision.config.size("patch_size")
    vision.tensor(f"{root}.patch_embed.proj.weight", width.value, channels, frames, patch, patch)
    vision.optional(f"{root}.rotary_pos_emb.inv_freq")


def _norms_and_attention(vision: Builder, block: str, width: Size, norm_bias: bool) -> None:
    vision.norm(f"{block}.norm1", width.value, bias=norm_bias)
    vision.norm(f"{block}.norm2", width.value, bias=norm_bias)
    vision.projection(f"{block}.attn.qkv", width, Size(3 * width.value, f"3 x {width.source}"), bias=True)
    vision.projection(f"{block}.attn.proj", width, width, bias=True)


def _merged(vision: Builder, width: Size) -> Size:
    """The width of a square of patches, side by side."""
    side = vision.config.size("spatial_merge_size")
    return Size(width.value * side * side, f"{width.source} x spatial_merge_size squared")


def _qwen2_merger(vision: Builder, merger: str, width: Size, outputs: Size, norm_bias: bool) -> None:
    merged = _merged(vision, width)
    vision.norm(f"{merger}.ln_q", width.value, bias=norm_bias)
    vision.projection(f"{merger}.mlp.0", merged, merged, bias=True)
    vision.projection(f"{merger}.mlp.2", merged, outputs, bias=True)


def _qwen3_merger(vision: Builder, merger: str, normed: Size) -> None:
    merged = _merged(vision, vision.hidden)
    vision.norm(f"{merger}.norm", normed.value, bias=True)
    vision.projection(f"{merger}.linear_fc1", merged, merged, bias=True)
    vision.projection(f"{merger}.linear_fc2", merged, vision.size("out_hidden_size"), bias=True)
