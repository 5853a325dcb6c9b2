"""Gemma 4's vision and audio towers."""

from gptqkit.formats.architectures import parts
from gptqkit.formats.architectures.blueprint import Size
from gptqkit.formats.architectures.builder import Builder, UnstatedError

_COLOURS = 3
_IMAGE_AXES = 2
_AUDIO_MLP_RATIO = 4
_SUBSAMPLING_KERNEL = (3, 3)
_SUBSAMPLING = 4  # two convolutions, each with a stride of 2


def vision_tower(vision: Builder, root: str) -> None:
    """An encoder whose layers are like those of Gemma's decoder."""
    hidden = vision.hidden.value
    patch = vision.config.size("patch_size")
    positions = vision.config.size("position_embedding_size")
    pixels = Size(_COLOURS * patch * patch, "3 x patch_size x patch_size")
    vision.projection(f"{root}.patch_embedder.input_proj", pixels, vision.hidden)
    vision.tensor(f"{root}.patch_embedder.position_embedding_table", _IMAGE_AXES, positions, hidden)
    for layer, _ in vision.layers(f"{root}.encoder.layers"):
        _vision_layer(vision, layer)
    if vision.config.switch("standardize"):
        vision.tensor(f"{root}.std_bias", hidden)
        vision.tensor(f"{root}.std_scale", hidden)


def _vision_layer(vision: Builder, layer: str) -> None:
    parts.two_norms(vision, layer)
    vision.norm(f"{layer}.pre_feedforward_layernorm")
    vision.norm(f"{layer}.post_feedforward_layernorm")

    config = vision.config
    heads = parts.Heads(config.size("num_attention_heads"), config.size("num_key_value_heads"), config.size("head_dim"))
    _clipped(vision, f"{layer}.self_attn.q_proj", vision.hidden, heads.query_width)
    _clipped(vision, f"{layer}.self_attn.k_proj", vision.hidden, heads.kv_width)
    _clipped(vision, f"{layer}.self_attn.v_proj", vision.hidden, heads.kv_width)
    _clipped(vision, f"{layer}.self_attn.o_proj", heads.query_width, vision.hidden)
    vision.norm(f"{layer}.self_attn.q_norm", heads.size)
    vision.norm(f"{layer}.self_attn.k_norm", heads.size)

    width = vision.size("intermediate_size")
    _clipped(vision, f"{layer}.mlp.gate_proj", vision.hidden, width)
    _clipped(vision, f"{layer}.mlp.up_proj", vision.hidden, width)
    _clipped(vision, f"{layer}.mlp.down_proj", width, vision.hidden)


def audio_tower(audio: Builder, root: str) -> None:
    """A conformer: each layer has attention and a convolution between two MLPs."""
    _subsampling(audio, f"{root}.subsample_conv_projection")
    for layer, _ in audio.layers(f"{root}.layers"):
        for name in ("norm_pre_attn", "norm_post_attn", "norm_out"):
            audio.norm(f"{layer}.{name}")
        _audio_mlp(audio, f"{layer}.feed_forward1")
        _audio_attention(audio, f"{layer}.self_attn")
        _light_convolution(audio, f"{layer}.lconv1d")
        _audio_mlp(audio, f"{layer}.feed_forward2")
    audio.projection(f"{root}.output_proj", audio.hidden, audio.size("output_proj_dims"), bias=True)


def _subsampling(audio: Builder, block: str) -> None:
    match audio.config.effective.get("subsampling_conv_channels"):
        case [int(first), int(second)]:
            audio.tensor(f"{block}.layer0.conv.weight", first, 1, *_SUBSAMPLING_KERNEL)
            audio.norm(f"{block}.layer0.norm", first)
            audio.tensor(f"{block}.layer1.conv.weight", second, first, *_SUBSAMPLING_KERNEL)
            audio.norm(f"{block}.layer1.norm", second)
            features = Size(first // _SUBSAMPLING * second, "subsampling_conv_channels")
            audio.projection(f"{block}.input_proj_linear", features, audio.hidden)
        case _:
            raise UnstatedError("subsampling_conv_channels")


def _audio_mlp(audio: Builder, block: str) -> None:
    width = Size(_AUDIO_MLP_RATIO * audio.hidden.value, f"{_AUDIO_MLP_RATIO} x hidden_size")
    audio.norm(f"{block}.pre_layer_norm")
    _clipped(audio, f"{block}.ffw_layer_1", audio.hidden, width)
    _clipped(audio, f"{block}.ffw_layer_2", width, audio.hidden)
    audio.norm(f"{block}.post_layer_norm")


def _audio_attention(audio: Builder, block: str) -> None:
    for name in ("q_proj", "k_proj", "v_proj", "post"):
        _clipped(audio, f"{block}.{name}", audio.hidden, audio.hidden)
    audio.projection(f"{block}.relative_k_proj", audio.hidden, audio.hidden)
    audio.tensor(f"{block}.per_dim_scale", audio.hidden.value // audio.config.size("num_attention_heads"))


def _light_convolution(audio: Builder, block: str) -> None:
    hidden = audio.hidden.value
    audio.norm(f"{block}.pre_layer_norm")
    _clipped(audio, f"{block}.linear_start", audio.hidden, Size(2 * hidden, "2 x hidden_size"))
    audio.tensor(f"{block}.depthwise_conv1d.weight", hidden, 1, audio.config.size("conv_kernel_size"))
    audio.norm(f"{block}.conv_norm")
    _clipped(audio, f"{block}.linear_end", audio.hidden, audio.hidden)


def _clipped(tower: Builder, name: str, inputs: Size, outputs: Size) -> None:
    """A projection with bounds on its inputs and outputs. They come from training, so no loader can rebuild them."""
    tower.projection(f"{name}.linear", inputs, outputs)
    if tower.config.switch("use_clipped_linears"):
        for bound in ("input_min", "input_max", "output_min", "output_max"):
            tower.tensor(f"{name}.{bound}")
