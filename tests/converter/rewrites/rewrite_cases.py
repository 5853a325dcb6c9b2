"""Sources that each call for certain rewrites, with the request that brings those about."""

from collections.abc import Callable
from dataclasses import dataclass, field

import damage
import numpy as np
from support import LLAMA, MIXTRAL, PHI3, Q_PROJ, QWEN2, make_checkpoint

import gptqkit

GATE = "model.layers.0.mlp.gate_proj"
UP = "model.layers.0.mlp.up_proj"
GATE_UP = "model.layers.0.mlp.gate_up_proj"
MOE = "model.layers.0.block_sparse_moe"

VLLM = {"engine": "vllm"}
LMDEPLOY = {"engine": "lmdeploy"}
BIASED_MLP = LLAMA | {"mlp_bias": True}
THREE_GROUPS_WIDE = LLAMA | {"intermediate_size": 384}
SHORT_LAST_GROUP = {"intermediate_size": 488}


@dataclass(frozen=True)
class Case:
    """`source` holds the arguments of `make_checkpoint`, and `edit` changes what that wrote."""

    request: dict
    rewrites: set[str]
    source: dict = field(default_factory=dict)
    edit: Callable | None = None
    layout: str = "gptq"
    already_served: bool = False


def only_downs_shuffled(folder):
    def shuffle(tensors):
        downs = [name for name in tensors if name.endswith(("down_proj.g_idx", "w2.g_idx"))]
        for seed, name in enumerate(downs):
            tensors[name] = np.random.default_rng(seed).permutation(tensors[name])

    damage.tensors(shuffle)(folder)
    damage.label(desc_act=True)(folder)


def split_gate_up(tensors):
    """Save Phi-3's gate_up_proj in two, as GPTQModel does."""
    for name in [name for name in tensors if "gate_up_proj" in name]:
        whole = tensors.pop(name)
        gate, up = (whole, whole) if name.endswith("g_idx") else np.split(whole, 2, axis=1)
        tensors[name.replace("gate_up", "gate")] = gate
        tensors[name.replace("gate_up", "up")] = up


UP_PACKED_DIFFERENTLY = damage.together(
    damage.packed(UP, bits=8, group_size=64), damage.label(dynamic={UP: {"bits": 8, "group_size": 64}})
)
PACKED_HEAD = damage.together(damage.packed("lm_head"), damage.label(lm_head=True))
ZERO_BIAS = damage.add(f"{Q_PROJ}.bias", np.zeros(256, np.float16))

CASES = {
    "nothing needed": Case(VLLM, set(), already_served=True),
    "needless desc_act": Case(VLLM, {"relabel"}, edit=damage.label(desc_act=True)),
    "v2 to v1": Case(LMDEPLOY, {"relabel"}, {"v2": True}),
    "asymmetric": Case(VLLM, set(), {"sym": False}, layout="awq"),
    "asymmetric for lmdeploy": Case(LMDEPLOY, set(), {"sym": False}, layout="awq"),
    "2 bits": Case(VLLM, {"widen"}, {"bits": 2, "sym": False}),
    "3 bits": Case(VLLM, {"widen"}, {"bits": 3, "sym": False}),
    "one group": Case(LMDEPLOY, {"split-groups"}, {"group_size": -1}),
    "groups of 256": Case(VLLM, {"split-groups"}, {"group_size": 256}),
    "groups of 96": Case(
        VLLM, {"split-groups"}, {"config": LLAMA | {"hidden_size": 384, "intermediate_size": 768}, "group_size": 96}
    ),
    "cut group": Case(VLLM | {"tp": 2}, {"split-groups"}, {"config": THREE_GROUPS_WIDE}),
    "short last group": Case(VLLM, {"pad"}, {"config": QWEN2 | SHORT_LAST_GROUP}),
    "padded with biases": Case(VLLM, {"pad"}, {"config": BIASED_MLP | SHORT_LAST_GROUP, "sym": False}, layout="awq"),
    "padded experts": Case(VLLM, {"pad"}, {"config": MIXTRAL | SHORT_LAST_GROUP}),
    "fold": Case(VLLM, {"fold"}, {"config": BIASED_MLP}, only_downs_shuffled),
    "fold experts": Case(VLLM, {"fold"}, {"config": MIXTRAL}, only_downs_shuffled),
    "fold a fused gate_up": Case(VLLM, {"fold"}, {"config": PHI3}, only_downs_shuffled),
    "fused parts differ": Case(VLLM, {"widen", "split-groups"}, edit=UP_PACKED_DIFFERENTLY),
    "packed router": Case(
        VLLM, {"store-dense"}, {"config": MIXTRAL | {"num_local_experts": 8}}, damage.packed(f"{MOE}.gate")
    ),
    "packed head": Case(LMDEPLOY, {"store-dense"}, edit=PACKED_HEAD),
    "one dense expert": Case(VLLM, {"store-dense"}, {"config": MIXTRAL}, damage.unpacked(f"{MOE}.experts.1.w2")),
    "zero bias": Case(VLLM, set(), edit=ZERO_BIAS, already_served=True),
    "zero bias in a refused source": Case(VLLM, {"drop-inert", "widen"}, {"bits": 3}, ZERO_BIAS),
    "Mixtral's names": Case(VLLM, {"rename"}, {"config": MIXTRAL}, damage.GPTQMODEL_NAMES),
    "Phi-3's names": Case(VLLM, {"rename"}, {"config": PHI3}, damage.tensors(split_gate_up)),
    "pickle": Case({"engine": "exllamav2"}, {"relabel"}, edit=damage.pickled),
    "layout at TP 2": Case({"to": "marlin", "tp": 2}, {"split-groups"}, {"config": THREE_GROUPS_WIDE}, layout="marlin"),
    "layout needs rows in order": Case(
        {"to": "turbomind", "tp": 2}, {"fold"}, edit=only_downs_shuffled, layout="turbomind"
    ),
    "layout needs 4 bits": Case({"to": "rocm"}, {"widen"}, {"bits": 3}, layout="rocm"),
    "act-order dense": Case(VLLM | {"act_order": "dense"}, {"fold", "store-dense"}, {"act_order": True}),
    "act-order plugin": Case(VLLM | {"act_order": "plugin", "tp": 2}, {"fold"}, {"act_order": True}),
}


def convert_case(tmp_path, name):
    """Write the case's source to `tmp_path / "source"`, convert it to `tmp_path / "out"`, and return the report."""
    case = CASES[name]
    source = make_checkpoint(tmp_path / "source", **case.source)
    if case.edit:
        case.edit(source)
    report = gptqkit.convert(source, tmp_path / "out", **case.request)
    assert report.ok, report.findings
    return report
