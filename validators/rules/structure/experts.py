"""Count each block's experts against the config, and compare them with each other."""

from collections import Counter
from collections.abc import Iterator

from gptqkit.formats import limits
from gptqkit.formats.faults import Fault
from gptqkit.validators.rules.structure import faults, likeness
from gptqkit.validators.rules.structure.declared import Count
from gptqkit.validators.rules.structure.stacks import Members, Stack

_STACKED_RANK = 3


def check_experts(stack: Stack, counts: list[Count]) -> Iterator[Fault]:
    """Check every block of experts in a stack. `counts` are the sizes that the config allows one."""
    for number, layer in stack.layers.items():
        prefix = f"{stack.root}.{number}"
        yield from _check_stacked(prefix, layer.members, counts)
        for block, experts in layer.experts.items():
            yield from _check_count(f"{prefix}.{block}", experts, counts)
            yield from _check_alike(f"{prefix}.{block}", experts)


def _check_stacked(layer: str, members: Members, counts: list[Count]) -> Iterator[Fault]:
    """A tensor that holds all of a block's experts has them along its first side."""
    for name, stored in members.items():
        if counts and "experts" in name.split(".") and stored.shape and len(stored.shape) == _STACKED_RANK:
            found = stored.shape[0]
            # Some blocks keep their shared or their empty experts in the same tensor.
            if all(found < count.value for count in counts):
                yield faults.miscounted(f"{layer}.{name}", counts[0], found)


def _check_count(block: str, experts: dict[int, Members], counts: list[Count]) -> Iterator[Fault]:
    length = max(experts) + 1
    evidence = "later experts are stored"
    if counts and all(count.value != length for count in counts):
        larger = [count for count in counts if count.value > length]
        if larger:
            length = larger[0].value
            evidence = f"`{larger[0].key}` counts {length} experts"
        else:
            yield faults.miscounted(f"{block}.{length - 1}", counts[0], length)
    for number in range(min(length, limits.EXPERTS)):
        if number not in experts:
            yield faults.absent(f"{block}.{number}", evidence, cause="a whole expert")


def _check_alike(block: str, experts: dict[int, Members]) -> Iterator[Fault]:
    """A block's experts have the same tensors. They may come in several widths, but none has one of its own."""
    holders = Counter(name for members in experts.values() for name in members)
    for name, held in holders.items():
        if held < len(experts) and likeness.is_comparable(name, experts.values()):
            is_usual = 2 * held >= len(experts)
            for number, members in experts.items():
                if is_usual and name not in members:
                    evidence = "the block's other experts have it"
                    yield faults.absent(f"{block}.{number}.{name}", evidence, cause="part of an expert")
    yield from likeness.check_shapes(block, experts, "the block's other experts")
