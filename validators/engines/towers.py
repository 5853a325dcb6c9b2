"""What a module's name says about its place in a tower."""

import re

from gptqkit.formats.architectures.roles import Split

_NAMES = r"(?:visual|vision_\w+|audio_\w+|vpm|apm|resampler|merger|multi_modal_projector)\."
# A wrapper or two may come first. Such a name within a decoder's layer, as CogVLM's `vision_mlp`, is no tower.
_TOWER = re.compile(rf"(?:\w+\.){{0,2}}{_NAMES}")
# The two projections of Qwen2-VL's merger differ only in a number, which the families' roles pass over.
_MERGER_SPLITS: dict[str, Split] = {"visual.merger.mlp.0": "column", "visual.merger.mlp.2": "row"}


def is_in_tower(module: str) -> bool:
    """Whether the module belongs to an encoder of images or sound, or to what joins one to the decoder."""
    return _TOWER.match(module) is not None


def begins_with_tower(module: str) -> bool:
    """Whether the module is in a tower that has no wrapper around it, or only `model`."""
    return re.match(_NAMES, module.removeprefix("model.")) is not None


def merger_split(module: str) -> Split | None:
    """How ranks divide the module, if it is one of a merger's numbered projections."""
    return _MERGER_SPLITS.get(module.removeprefix("model."))
