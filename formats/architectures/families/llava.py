"""LLaVA, LLaVA-NeXT and Mistral 3. Each takes whichever tower its `vision_config` names."""

from gptqkit.formats.architectures.builder import Builder, UnstatedError
from gptqkit.formats.architectures.family import Family, Roles
from gptqkit.formats.architectures.towers import clip, pixtral, projectors
from gptqkit.formats.architectures.wrapper import (
    AS_LLAVA,
    AS_TRANSFORMERS_5,
    Projector,
    Tie,
    Tower,
    either_level,
    wrapper,
)

_TOWERS = {"clip_vision_model": clip.clip, "siglip_vision_model": clip.siglip, "pixtral": pixtral.pixtral}
# Before transformers 5, CLIP and SigLIP had one more level.
TOWER_ROOTS = either_level("vision_tower", "vision_tower.vision_model")
PROJECTOR_ROOTS = either_level("multi_modal_projector")

_LLAVA = Projector("projector", PROJECTOR_ROOTS, projectors.llava)
_MISTRAL3 = Projector("projector", PROJECTOR_ROOTS, projectors.mistral3)
_NEWLINE = Projector("image newline", either_level("image_newline"), projectors.image_newline)
_ROLES = Roles(column_split=("multi_modal_projector.linear_1",), row_split=("multi_modal_projector.linear_2",))


def _named_tower(vision: Builder, root: str) -> None:
    """The tower that `vision_config` names, or else the wrapper's usual one."""
    named = vision.config.to_json().get("model_type", vision.config.model_type)
    build = _TOWERS.get(str(named))
    if build is None:
        raise UnstatedError("vision_config.model_type")
    build(vision, root)


def _family(model_type: str, class_prefix: str, *joined_by: Projector, tie: Tie = Tie.WRAPPER) -> Family:
    tower = Tower("vision tower", TOWER_ROOTS, _named_tower, joined_by)
    return Family(model_type, class_prefix, wrapper((AS_LLAVA, AS_TRANSFORMERS_5), tower, tie=tie), roles=_ROLES)


FAMILIES = (
    _family("llava", "Llava", _LLAVA, tie=Tie.EITHER),
    _family("llava_next", "LlavaNext", _LLAVA, _NEWLINE),
    _family("mistral3", "Mistral3", _MISTRAL3),
)
