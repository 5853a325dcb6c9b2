"""The projectors that bring a tower's output to the decoder's width. Each is given the wrapper's own builder."""

from gptqkit.formats.architectures.blueprint import Size
from gptqkit.formats.architectures.builder import Builder


def llava(model: Builder, root: str) -> None:
    """Two projections, which read the outputs of one or more of the tower's layers side by side."""
    features = model.nested("vision_config").hidden
    layers = model.config.layer_numbers("vision_feature_layer")
    if layers:
        features = Size(len(layers) * features.value, f"{features.source} for each vision_feature_layer")
    hidden = model.text.hidden
    bias = model.config.switch("multimodal_projector_bias")
    model.projection(f"{root}.linear_1", features, hidden, bias)
    model.projection(f"{root}.linear_2", hidden, hidden, bias)


def image_newline(model: Builder, root: str) -> None:
    """The vector with which LLaVA-NeXT ends each row of patches."""
    model.tensor(root, model.text.hidden.value)


def mistral3(model: Builder, root: str) -> None:
    """LLaVA's, after a step that merges each square of patches."""
    features = model.nested("vision_config").hidden
    side = model.config.size("spatial_merge_size")
    merged = Size(features.value * side * side, f"{features.source} x spatial_merge_size squared")
    model.norm(f"{root}.norm", features.value)
    model.projection(f"{root}.patch_merger.merging_layer", merged, features)
    llava(model, root)


def gemma3(model: Builder, root: str) -> None:
    """A norm and a bare matrix, which is stored inputs first."""
    features = model.nested("vision_config").hidden.value
    model.norm(f"{root}.mm_soft_emb_norm", features)
    model.tensor(f"{root}.mm_input_projection_weight", features, model.text.hidden.value)


def gemma4_vision(model: Builder, root: str) -> None:
    model.projection(f"{root}.embedding_projection", model.nested("vision_config").hidden, model.text.hidden)


def gemma4_audio(model: Builder, root: str) -> None:
    features = model.nested("audio_config").size("output_proj_dims")
    model.projection(f"{root}.embedding_projection", features, model.text.hidden)


def llama4(model: Builder, root: str) -> None:
    features = model.nested("vision_config").size("vision_output_dim")
    model.projection(f"{root}.linear_1", features, model.text.hidden)
