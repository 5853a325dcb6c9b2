"""What a module's name says about its place in a tower."""

import re

from gptqkit.formats.architectures.roles import Split

_TOWER = re.compile(r"(?:model\.)?(?:visual|vision_tower|vision_model|audio_tower|multi_modal_projector)\.")
# The two projections of Qwen2-VL's merger differ only in a number, which the families' roles pass over.
_MERGER_SPLITS: dict[str, Split] = {"visual.merger.mlp.0": "column", "visual.merger.mlp.2": "row"}


def is_in_tower(module: str) -> bool:
    """Whether the module belongs to a tower or its projector, and so not to the decoder."""
    return _TOWER.match(module) is not None


def merger_split(module: str) -> Split | None:
    """How ranks divide the module, if it is one of a merger's numbered projections."""
    return _MERGER_SPLITS.get(module.removeprefix("model."))
