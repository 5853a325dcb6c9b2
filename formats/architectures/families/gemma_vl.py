"""The multimodal Gemma 3 and Gemma 4."""

from gptqkit.formats.architectures.families.llava import PROJECTOR_ROOTS, TOWER_ROOTS
from gptqkit.formats.architectures.family import Family
from gptqkit.formats.architectures.towers import clip, gemma4, projectors
from gptqkit.formats.architectures.wrapper import AS_LLAVA, AS_TRANSFORMERS_5, Projector, Tower, either_level, wrapper

_GEMMA3_VISION = Tower(
    "vision tower",
    TOWER_ROOTS,
    clip.siglip,
    projectors=(Projector("projector", PROJECTOR_ROOTS, projectors.gemma3),),
)
_GEMMA4_VISION = Tower(
    "vision tower",
    either_level("vision_tower"),
    gemma4.vision_tower,
    projectors=(Projector("vision projector", either_level("embed_vision"), projectors.gemma4_vision),),
)
_GEMMA4_AUDIO = Tower(
    "audio tower",
    either_level("audio_tower"),
    gemma4.audio_tower,
    projectors=(Projector("audio projector", either_level("embed_audio"), projectors.gemma4_audio),),
    config_key="audio_config",
)

FAMILIES = (
    Family("gemma3", "Gemma3", wrapper((AS_LLAVA, AS_TRANSFORMERS_5), _GEMMA3_VISION)),
    Family("gemma4", "Gemma4", wrapper((AS_TRANSFORMERS_5,), _GEMMA4_VISION, _GEMMA4_AUDIO)),
)
