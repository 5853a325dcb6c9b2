"""The records of the tables in this folder, and the checkpoints that their rows start from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import damage
from support import LLAMA, MIXTRAL, PHI3, QWEN2, copy_of, make_checkpoint

CONFIG = "config.json"
K_PROJ = "model.layers.0.self_attn.k_proj"
UP = "model.layers.0.mlp.up_proj"
MOE = "model.layers.0.block_sparse_moe"

# The arguments of `make_checkpoint` for each sound checkpoint.
BASES = {
    "llama": {},
    "asymmetric": {"sym": False},
    "v2": {"v2": True},
    "asymmetric v2": {"sym": False, "v2": True},
    "act-order": {"act_order": True},
    "qwen2": {"config": QWEN2},
    "phi3": {"config": PHI3},
    "tied": {"config": LLAMA | {"tie_word_embeddings": True}},
    "mixtral": {"config": MIXTRAL | {"num_local_experts": 8, "intermediate_size": 128}},
    "narrow MLP": {"config": QWEN2 | {"intermediate_size": 96}, "group_size": 32},
}


@dataclass(frozen=True)
class Sound:
    """An edit that looks like damage and is none."""

    edit: Callable[[Path], object]
    base: str = "llama"


@dataclass(frozen=True)
class Damage:
    """An edit, and the fault that it must raise. The fault may have more data than `data`."""

    edit: Callable[[Path], object]
    rule: str
    cause: str = ""
    tensor: str | None = None
    file: str | None = damage.FILE
    data: dict = field(default_factory=dict)
    base: str = "llama"

    def matches(self, fault):
        same_cause = fault.rule.name == self.rule and fault.cause == self.cause
        same_place = fault.file == self.file and fault.tensor == self.tensor
        return same_cause and same_place and self.data.items() <= fault.data.items()


class Checkpoints:
    """Makes each base once, and an edited copy of it for each case."""

    def __init__(self, root):
        self._root = root

    def edited(self, case, tmp_path):
        base = self._root / case.base
        if not base.exists():
            make_checkpoint(base, **BASES[case.base])
        folder = copy_of(base, tmp_path / "model")
        case.edit(folder)
        return folder
