"""Find a projection that its own block shows to be missing, even where no other layer is like this one."""

from collections.abc import Iterator

from gptqkit.formats.faults import Fault
from gptqkit.validators.rules.structure import faults
from gptqkit.validators.rules.structure.stacks import Members, Stack

# Each is the whole of a common block. One whose only matrices are all of these but one has lost that one.
_WHOLE_BLOCKS = (
    frozenset({"q_proj", "k_proj", "v_proj", "o_proj"}),
    frozenset({"gate_proj", "up_proj", "down_proj"}),
)
# Values may be the keys, and an MLP may have no gate.
_DISPENSABLE = ("v_proj", "gate_proj")


def check_blocks(stack: Stack) -> Iterator[Fault]:
    """Check each block of attention and each MLP that goes by the common names."""
    for number, layer in stack.layers.items():
        for block, matrices in _matrices_by_block(layer.members).items():
            for whole in _WHOLE_BLOCKS:
                lacking = whole - matrices
                if matrices < whole and len(lacking) == 1 and lacking.isdisjoint(_DISPENSABLE):
                    name = f"{stack.root}.{number}.{block}.{min(lacking)}.weight"
                    yield faults.absent(name, "the rest of its block is stored", cause="part of a layer")


def _matrices_by_block(members: Members) -> dict[str, set[str]]:
    """For each module, its children that hold a matrix at any depth."""
    children: dict[str, set[str]] = {}
    for name, stored in members.items():
        if stored.shape is None or len(stored.shape) > 1:
            steps = name.removesuffix(".weight").split(".")
            for depth in range(1, len(steps)):
                children.setdefault(".".join(steps[:depth]), set()).add(steps[depth])
    return children
