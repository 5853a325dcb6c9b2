"""What holds for families whose code comes with each checkpoint, and so may differ from one to the next."""

from collections.abc import Collection, Iterable

from gptqkit.formats.architectures.blueprint import Blueprint
from gptqkit.formats.architectures.builder import Builder, UnstatedError

# Tensors that producers add to a layer of any design: zero biases, AWQ's activation scales and rotary buffers.
_ADDED_BY_PRODUCERS = ("bias", ".scales", "inv_freq", "_cached", "_scale")


def not_described(model: Builder, root: str) -> None:
    """The `build` of a part whose tensors are not known."""
    raise UnstatedError(root)


def has_other_layers(blueprint: Blueprint, stored: Collection[str]) -> bool:
    """Whether the checkpoint's code builds its layers otherwise than the blueprint does.

    Damage takes tensors away. Other code also has tensors of its own in the place of those that no layer has.
    """
    expected = (name.removesuffix(".weight") for name in (*blueprint.projections, *blueprint.tensors))
    expected_kinds = _kinds_in_layers(blueprint, expected)
    stored_kinds = _kinds_in_layers(blueprint, stored)
    return bool(expected_kinds - stored_kinds) and bool(stored_kinds - expected_kinds)


def _kinds_in_layers(blueprint: Blueprint, names: Iterable[str]) -> set[str]:
    """The names within the decoder's layers, each without its layer's name."""
    stack = next(iter(blueprint.stacks))
    kinds = set()
    for name in names:
        if name.startswith(f"{stack}.") and not name.endswith(_ADDED_BY_PRODUCERS):
            _, _, kind = name.removeprefix(f"{stack}.").partition(".")
            kinds.add(kind)
    return kinds
