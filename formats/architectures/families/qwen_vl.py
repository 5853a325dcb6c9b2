"""The multimodal Qwens: Qwen2-VL to Qwen3-VL, and Qwen3.5."""

from collections.abc import Callable

from gptqkit.formats.architectures.builder import Builder
from gptqkit.formats.architectures.family import Family, Roles
from gptqkit.formats.architectures.towers import qwen
from gptqkit.formats.architectures.wrapper import AS_TEXT_MODEL, AS_TRANSFORMERS_5, Tie, Tower, either_level, wrapper

_TOWER_ROOTS = either_level("visual")
_ROLES = Roles(
    column_split=("visual.blocks.*.attn.qkv", "linear_fc1"),
    row_split=("visual.blocks.*.attn.proj", "linear_fc2"),
)


def _qwen2(model_type: str, class_prefix: str, build_tower: Callable[[Builder, str], None]) -> Family:
    """These were published with the names and the flat config of a text model."""
    tower = Tower("vision tower", _TOWER_ROOTS, build_tower)
    build = wrapper((AS_TEXT_MODEL, AS_TRANSFORMERS_5), tower, tie=Tie.EITHER)
    return Family(model_type, class_prefix, build, roles=_ROLES, decoder=f"{model_type}_text")


def _qwen3(model_type: str, class_prefix: str, build_tower: Callable[[Builder, str], None]) -> Family:
    tower = Tower("vision tower", _TOWER_ROOTS, build_tower)
    build = wrapper((AS_TRANSFORMERS_5,), tower)
    return Family(model_type, class_prefix, build, roles=_ROLES, decoder=f"{model_type}_text")


FAMILIES = (
    _qwen2("qwen2_vl", "Qwen2VL", qwen.qwen2),
    _qwen2("qwen2_5_vl", "Qwen2_5_VL", qwen.qwen2_5),
    _qwen3("qwen3_vl", "Qwen3VL", qwen.qwen3),
    _qwen3("qwen3_vl_moe", "Qwen3VLMoe", qwen.qwen3),
    _qwen3("qwen3_5", "Qwen3_5", qwen.qwen3_5),
    _qwen3("qwen3_5_moe", "Qwen3_5Moe", qwen.qwen3_5),
)
