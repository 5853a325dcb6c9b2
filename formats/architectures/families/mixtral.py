"""Mixtral, and the families that name their experts as it does."""

import re

from gptqkit.formats.architectures import parts
from gptqkit.formats.architectures.builder import Builder
from gptqkit.formats.architectures.family import Family, Naming

_EXPERT_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_GPTQMODEL_ROUTER = re.compile(r"\.mlp\.(?:gate|router)(?=\.|$)")
_GPTQMODEL_EXPERT = re.compile(r"\.mlp\.experts\.(\d+)\.(gate_proj|up_proj|down_proj)(?=\.|$)")


def _standard_name(name: str) -> str:
    """Undo GPTQModel's renaming of the experts and the router."""
    name = _GPTQMODEL_ROUTER.sub(".block_sparse_moe.gate", name)
    return _GPTQMODEL_EXPERT.sub(lambda match: f".block_sparse_moe.experts.{match[1]}.{_EXPERT_NAMES[match[2]]}", name)


def _layer(model: Builder, layer: str, number: int) -> None:
    parts.two_norms(model, layer)
    parts.attention(model, f"{layer}.self_attn")
    width = model.size("intermediate_size")
    if f"{layer}.mlp.gate" in model.stored:  # GPTQModel's names
        parts.experts(model, f"{layer}.mlp", "num_local_experts", width)
    else:
        parts.experts(model, f"{layer}.block_sparse_moe", "num_local_experts", width, ("w1", "w3", "w2"))


_NAMING = Naming(standard_name=_standard_name)
FAMILIES = (
    Family("mixtral", "Mixtral", parts.decoder(_layer), naming=_NAMING),
    Family("minimax", "MiniMax", build=None, naming=_NAMING),
    Family("minimax_m2", "MiniMaxM2", build=None, naming=_NAMING),
    Family("phimoe", "Phimoe", build=None, naming=_NAMING),
)
