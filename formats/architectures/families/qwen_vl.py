"""The multimodal Qwens: Qwen2-VL to Qwen3-VL, and Qwen3.5."""

from collections.abc import Callable

from gptqkit.formats.architectures.builder import Builder, Placement
from gptqkit.formats.architectures.family import Family, Roles
from gptqkit.formats.architectures.towers import qwen
from gptqkit.formats.architectures.wrapper import AS_TEXT_MODEL, AS_TRANSFORMERS_5, Tower, either_level, wrapper

# Qwen2-VL and Qwen2.5-VL were published with the names of a text model.
_QWEN2 = (AS_TEXT_MODEL, AS_TRANSFORMERS_5)
_QWEN3 = (AS_TRANSFORMERS_5,)
_ROLES = Roles(
    column_split=("visual.blocks.*.attn.qkv", "linear_fc1"),
    row_split=("visual.blocks.*.attn.proj", "linear_fc2"),
)


def _family(
    model_type: str, class_prefix: str, placements: tuple[Placement, ...], tower: Callable[[Builder, str], None]
) -> Family:
    build = wrapper(placements, Tower("vision tower", either_level("visual"), tower))
    return Family(model_type, class_prefix, build, roles=_ROLES, decoder=f"{model_type}_text")


FAMILIES = (
    _family("qwen2_vl", "Qwen2VL", _QWEN2, qwen.qwen2),
    _family("qwen2_5_vl", "Qwen2_5_VL", _QWEN2, qwen.qwen2_5),
    _family("qwen3_vl", "Qwen3VL", _QWEN3, qwen.qwen3),
    _family("qwen3_vl_moe", "Qwen3VLMoe", _QWEN3, qwen.qwen3),
    _family("qwen3_5", "Qwen3_5", _QWEN3, qwen.qwen3_5),
    _family("qwen3_5_moe", "Qwen3_5Moe", _QWEN3, qwen.qwen3_5),
)
