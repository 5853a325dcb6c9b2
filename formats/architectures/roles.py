"""What a module's name says about it. These hold for any architecture that uses the common names."""

import re
from collections.abc import Iterable
from enum import Enum, auto
from functools import lru_cache
from typing import Generic, Literal, NamedTuple, TypeAlias, TypeVar

from gptqkit.formats.architectures.family import Roles
from gptqkit.formats.architectures.registry import FAMILIES, family_of

Split: TypeAlias = Literal["row", "column", "none"]
Meaning = TypeVar("Meaning")

_SHARED_ROLES = Roles(
    fused_into={
        **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
        **dict.fromkeys(("gate_proj", "up_proj", "w1", "w3"), "gate_up_proj"),
    },
    column_split=(
        *("q_proj", "k_proj", "v_proj", "qkv_proj", "gate_proj", "up_proj", "w1", "w3", "gate_up_proj"),
        *("fc1", "c_attn", "c_fc", "query_key_value", "dense_h_to_4h", "q_b_proj", "kv_b_proj", "W_pack", "wqkv"),
    ),
    row_split=("o_proj", "down_proj", "w2", "fc2", "c_proj", "dense", "out_proj", "dense_4h_to_h", "wo"),
)
_ROUTERS = ("gate", "router", "shared_expert_gate")
_HEADS = ("lm_head", "embed_out", "output", "output_layer")
_HEAD_GATES = ("in_proj_b", "in_proj_a", "in_proj_ba")
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)")
_IN_A_LAYER = re.compile(r"\.\d+\.")


class _Endings(Generic[Meaning]):
    """Looks a module up by the end of its name. The longest ending that fits decides."""

    def __init__(self, entries: Iterable[tuple[str, Meaning]]) -> None:
        self._by_leaf: dict[str, dict[str, Meaning]] = {}
        for ending, meaning in sorted(entries, key=lambda entry: -len(entry[0])):
            known = self._by_leaf.setdefault(ending.rpartition(".")[2], {})
            if known.setdefault(ending, meaning) != meaning:
                raise ImportError(f"two families give {ending} different roles; use a longer ending")

    def get(self, module: str) -> Meaning | None:
        name = leaf(module)
        for ending, meaning in self._by_leaf.get(name, {}).items():
            if ending == name or f".{wildcard(module)}".endswith(f".{ending}"):
                return meaning
        return None


def _splits(roles: Roles) -> list[tuple[str, Split]]:
    by_split: dict[Split, tuple[str, ...]] = {
        "column": roles.column_split,
        "row": roles.row_split,
        "none": roles.replicated,
    }
    return [(ending, split) for split, endings in by_split.items() for ending in endings]


_EVERY_FAMILY = [_SHARED_ROLES, *(family.roles for family in FAMILIES.values())]
_FUSED_INTO = _Endings(entry for roles in _EVERY_FAMILY for entry in roles.fused_into.items())
_SPLITS = _Endings(entry for roles in _EVERY_FAMILY for entry in _splits(roles))


class Fusion(Enum):
    """A kind of fused layer. Every engine that fuses at all makes the common ones, and only some make the rest."""

    COMMON = auto()  # q/k/v, gate/up and experts
    LATENT_ATTENTION = auto()
    LINEAR_ATTENTION = auto()


_UNCOMMON_FUSIONS = {
    "fused_qkv_a_proj": Fusion.LATENT_ATTENTION,
    "in_proj_qkvz": Fusion.LINEAR_ATTENTION,
    "in_proj_ba": Fusion.LINEAR_ATTENTION,
}
# SGLang's name for a fused layer, where it is not vLLM's.
_OTHER_FUSED_NAMES = {"fused_qkv_a_proj": "fused_qkv_a_proj_with_mqa"}
# These have DeepSeek's latent attention, but engines build it from code of their own that fuses none of it.
_LATENTS_STAY_APART = ("minicpm3",)
# These store one gate_up_proj, but vLLM's code for them is Llama's, which expects gate_proj and up_proj.
_GATE_UP_EXPECTED_APART = ("glm4", "glm4v_text")


class Expert(NamedTuple):
    """The parts of a name such as `layers.0.mlp.experts`.`3`.`up_proj`."""

    block: str
    number: int
    projection: str


def leaf(module: str) -> str:
    """The last part of the name."""
    return module.rpartition(".")[2]


def sibling(module: str, name: str) -> str:
    """The name with another last part."""
    parent, dot, _ = module.rpartition(".")
    return parent + dot + name


@lru_cache(maxsize=1 << 17)  # many checks ask about every module
def wildcard(module: str) -> str:
    """The name with `*` for every layer and expert number."""
    expert = _EXPERT.fullmatch(module)
    if expert and not expert[3].isdigit():
        return _wildcard_in_block(expert[1], expert[3])
    return _starred(module)


def _starred(module: str) -> str:
    return ".".join(["*" if part.isdigit() else part for part in module.split(".")])


@lru_cache(maxsize=1024)
def _wildcard_in_block(block: str, projection: str) -> str:
    """The wildcard that a projection has in each of a block's hundreds of experts."""
    return f"{_starred(block)}.*.{projection}"


def expert_of(module: str) -> Expert | None:
    """The expert that the module belongs to, if it does."""
    if ".experts." not in module:  # far quicker than the pattern
        return None
    match = _EXPERT.fullmatch(module)
    return Expert(match[1], int(match[2]), match[3]) if match else None


def block_of_expert(module: str) -> str | None:
    """The block of experts that the module belongs to, if it does. It is quicker than `expert_of`."""
    match = _EXPERT.fullmatch(module)
    return match[1] if match else None


def is_expert(module: str) -> bool:
    return _EXPERT.fullmatch(module) is not None


def is_router(module: str) -> bool:
    return leaf(module) in _ROUTERS and not is_expert(module)


def is_head(module: str) -> bool:
    return leaf(module) in _HEADS and not _IN_A_LAYER.search(module)


def is_head_gate(module: str) -> bool:
    """Whether it gives linear attention one or two numbers for each head.

    Quantizers leave these dense without a word, as they do routers. Ranks split their outputs in some engines only.
    """
    return leaf(module) in _HEAD_GATES


def split_of(module: str) -> Split:
    """How tensor parallelism divides the module: by its inputs (row), by its outputs (column), or not at all."""
    return _SPLITS.get(module) or "none"


def fused_name(module: str) -> str:
    """The layer that engines join this module into, or its own name."""
    name = _FUSED_INTO.get(module)
    return sibling(module, name) if name else module


def served_name(module: str) -> str:
    """As `fused_name`, but all the experts of a block are one layer."""
    return block_of_expert(module) or fused_name(module)


def group_by_served_name(modules: Iterable[str]) -> dict[str, list[str]]:
    """The modules behind each layer that an engine builds."""
    members: dict[str, list[str]] = {}
    for module in modules:
        members.setdefault(served_name(module), []).append(module)
    for served, parts in list(members.items()):
        # Without a latent for the queries, kv_a_proj_with_mqa is a layer of its own.
        if len(parts) == 1 and fusion_of(served) is Fusion.LATENT_ATTENTION:
            members[parts[0]] = members.pop(served)
    return members


def fusion_of(served: str) -> Fusion:
    """Which kind the layer of this name is, if it is fused."""
    return _UNCOMMON_FUSIONS.get(leaf(served), Fusion.COMMON)


def names_in_engines(served: str) -> list[str]:
    """Every name that an engine builds this layer under."""
    other = _OTHER_FUSED_NAMES.get(leaf(served))
    return [served, sibling(served, other)] if other else [served]


def stays_apart(model_type: str, served: str) -> bool:
    """Whether no engine makes this fused layer in this family, though it has the parts."""
    return model_type in _LATENTS_STAY_APART and fusion_of(served) is Fusion.LATENT_ATTENTION


def vllm_expects_gate_up_apart(model_type: str) -> bool:
    """Whether vLLM learns that this family's gate_up_proj is packed only from the names gate_proj and up_proj."""
    return model_type in _GATE_UP_EXPECTED_APART


# The rest depends on the family's Naming.


def standard_name(model_type: str, name: str) -> str:
    """The name that engines know for a module or a tensor, which its producer may have changed."""
    restore = family_of(model_type).naming.standard_name
    return restore(name) if restore else name


def stores_inputs_first(model_type: str, module: str) -> bool:
    """Whether the dense weight is [K, N], as GPT-2's Conv1D keeps it."""
    return leaf(module) in family_of(model_type).naming.inputs_first


def fuses_gate_up(model_type: str) -> bool:
    """Whether the family has one gate_up_proj, which GPTQModel saves as gate_proj and up_proj."""
    return family_of(model_type).naming.fuses_gate_up


def is_unstacked_expert(model_type: str, module: str) -> bool:
    """Whether it is an expert on its own, in a family whose loaders expect them stacked."""
    return family_of(model_type).naming.stacks_experts and is_expert(module)
