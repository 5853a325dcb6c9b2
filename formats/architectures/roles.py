"""What a module's name says about it. These hold for any architecture that uses the common names."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

FUSED_INTO = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj", "w1", "w3"), "gate_up_proj"),
}
_ROW_SPLIT = {"o_proj", "down_proj", "w2", "fc2", "c_proj", "dense", "out_proj", "dense_4h_to_h", "wo"}
_COLUMN_SPLIT = {
    *FUSED_INTO,
    *FUSED_INTO.values(),
    *("fc1", "c_attn", "c_fc", "query_key_value", "dense_h_to_4h", "q_b_proj", "kv_b_proj", "W_pack", "wqkv"),
}
_ROUTERS = ("gate", "router", "shared_expert_gate")
_HEADS = ("lm_head", "embed_out", "output", "output_layer")
_CONV1D_FAMILIES = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D_MODULES = ("c_attn", "q_attn", "c_proj", "c_fc")
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)")
_MIXTRAL_FAMILIES = ("mixtral", "minimax", "minimax_m2", "phimoe")
_MIXTRAL_PROJECTIONS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_MIXTRAL_ALIAS = re.compile(r"\.mlp\.(?:gate|router|(experts\.\d+\.)(gate_proj|up_proj|down_proj))(?=\.|$)")


class Expert(NamedTuple):
    block: str
    number: int
    projection: str


def leaf(module: str) -> str:
    return module.rpartition(".")[2]


def sibling(module: str, name: str) -> str:
    return module.removesuffix(leaf(module)) + name


def expert_of(module: str) -> Expert | None:
    match = _EXPERT.fullmatch(module) if ".experts." in module else None
    return Expert(match[1], int(match[2]), match[3]) if match else None


def split_of(module: str) -> Literal["row", "column", "none"]:
    """How tensor parallelism divides the module."""
    name = leaf(module)
    return "row" if name in _ROW_SPLIT else "column" if name in _COLUMN_SPLIT else "none"


def is_unstacked_expert(model_type: str, module: str) -> bool:
    """GPT-OSS keeps a layer's experts in one tensor. GPTQModel takes them apart, and only it reads them so."""
    return model_type == "gpt_oss" and expert_of(module) is not None


def fuses_gate_up(model_type: str) -> bool:
    """Whether the family has one gate_up_proj, which GPTQModel saves as gate_proj and up_proj."""
    return model_type == "phi3"


def is_router(module: str) -> bool:
    return leaf(module) in _ROUTERS and not expert_of(module)


def is_head(module: str) -> bool:
    return leaf(module) in _HEADS and not re.search(r"\.\d+\.", module)


def stores_inputs_first(model_type: str, module: str) -> bool:
    """Whether the dense weight is [K, N], as GPT-2's Conv1D keeps it."""
    return model_type in _CONV1D_FAMILIES and leaf(module) in _CONV1D_MODULES


def fused_name(module: str) -> str:
    """The layer that engines join this module into, or its own name."""
    name = FUSED_INTO.get(leaf(module))
    return sibling(module, name) if name else module


def copies_in(feeder: str) -> int:
    """How many times the module's outputs hold the MLP's hidden channels."""
    return 2 if leaf(feeder) == "gate_up_proj" else 1


def served_name(module: str) -> str:
    """As `fused_name`, but all the experts of a block are one layer."""
    expert = expert_of(module)
    return expert.block if expert else fused_name(module)


def group_by_served_name(modules: Iterable[str]) -> dict[str, list[str]]:
    sets: dict[str, list[str]] = {}
    for module in modules:
        sets.setdefault(served_name(module), []).append(module)
    return sets


def standard_name(model_type: str, name: str) -> str:
    """Undo GPTQModel's renaming of Mixtral's experts and router, in a module's or a tensor's name."""
    if model_type not in _MIXTRAL_FAMILIES:
        return name
    return _MIXTRAL_ALIAS.sub(
        lambda match: ".block_sparse_moe." + (match[1] + _MIXTRAL_PROJECTIONS[match[2]] if match[1] else "gate"), name
    )


def wildcard(module: str) -> str:
    """The name with `*` for every layer and expert number."""
    return ".".join("*" if part.isdigit() else part for part in module.split("."))
