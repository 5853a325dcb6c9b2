"""transformers 5 holds a CLIP or SigLIP tower without the level `vision_model`, and some producers save it so."""

import re

from gptqkit.formats.model import Model

_TYPES_WITH_THE_LEVEL = ("clip_vision_model", "siglip_vision_model")
_WHERE_IT_IS_MISSING = re.compile(r"^((?:model\.)?vision_tower\.)(?!vision_model\.)")


def nested_name(tower_type: str, name: str) -> str:
    """A module's or a tensor's name with that level, if it belongs to such a tower. `tower_type` is its model_type."""
    if tower_type not in _TYPES_WITH_THE_LEVEL:
        return name
    return _WHERE_IT_IS_MISSING.sub(r"\1vision_model.", name)


def nested_tower_names(model: Model) -> dict[str, str]:
    """The new name of each module and tensor that lacks the level. Empty if two names would become one."""
    tower_type = model.config.part("vision_config").model_type
    if tower_type not in _TYPES_WITH_THE_LEVEL:
        return {}
    nested = {name: nested_name(tower_type, name) for name in (*model.linears, *model.tensors)}
    if len(set(nested.values())) < len(nested):
        return {}
    return {name: new for name, new in nested.items() if new != name}
