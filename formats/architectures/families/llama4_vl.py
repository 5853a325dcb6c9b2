"""The multimodal Llama 4."""

from gptqkit.formats.architectures.family import Family
from gptqkit.formats.architectures.towers import llama4, projectors
from gptqkit.formats.architectures.wrapper import AS_LLAVA, Projector, Tie, Tower, wrapper

_PROJECTOR = Projector("projector", ("multi_modal_projector",), projectors.llama4)
_VISION = Tower("vision tower", ("vision_model",), llama4.llama4, (_PROJECTOR,))

FAMILIES = (Family("llama4", "Llama4", wrapper((AS_LLAVA,), _VISION, tie=Tie.DECODER)),)
