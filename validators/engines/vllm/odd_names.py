"""Where a model's code departs from the names that vLLM's table gives. Each fact names its file."""

from collections.abc import Iterator

from gptqkit.formats.architectures.tower_nesting import nested_tower_names
from gptqkit.formats.model import Model
from gptqkit.validators.engines.objections import Objection, refused
from gptqkit.validators.engines.rules import ENGINE_CANNOT_LOAD
from gptqkit.validators.engines.target import Target


def odd_prefixes(model: Model, target: Target) -> dict[str, str]:
    """Patterns for the layers that show the label another name than their tensors have, each with that name.

    A label's entries are renamed as tensors are, so a whole name in a list never matches such a layer.
    """
    since = target.since
    model_type = model.model_type
    if model_type in ("granitemoehybrid", "bamba") and since("0.9.2"):
        return {r"\.mamba\.": ".mixer."}  # granitemoehybrid.py, bamba.py
    if model_type == "falcon_h1" and since("0.9.2"):
        # The mixers are numbered on from the last layer, so no rule for a stored layer finds them (falcon_h1.py).
        return {r"\.self_attn\.": ".", r"\.layers\.(\d+)(\.mamba)+\.": r".\1.mixer."}
    if model_type == "minimax_m2":
        return {r"\.block_sparse_moe\.": ".mlp."}  # minimax_m2.py
    if model_type == "minicpm3" and since("0.8"):
        return {r".*\.q_a_proj$": ""}  # minicpm3.py gives it no name at all
    if model_type in ("glm4v", "glm4v_moe") and model.quantization.method == "compressed-tensors" and since("0.10.2"):
        return {r"\.attn\.qkv$": ".attn.qkv_proj"}  # glm4_1v.py
    if model_type == "paligemma" and model.config.text.model_type == "gemma" and since("0.35"):
        return {r"^language_model\.": ""}  # its decoder runs on the transformers backend, which knows of no wrapper
    return {}


def check_tower_nesting(model: Model) -> Iterator[Objection]:
    """Refuse a vision tower that lacks the level `vision_model`."""
    if flat := nested_tower_names(model):
        reason = "vLLM expects the vision tower under `vision_tower.vision_model`, a level that the checkpoint lacks"
        yield refused(ENGINE_CANNOT_LOAD, reason, "siglip.py, clip.py", next(iter(flat)))
