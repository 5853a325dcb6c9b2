"""What a proof is made of, and what it finds."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Literal, NamedTuple, TypeAlias, TypeVar

from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.faults import Fault
from gptqkit.formats.rewrite_kinds import RewriteKind

Item = TypeVar("Item")
ProofVerdict: TypeAlias = Literal["equal", "equal after one rounding", "tensors equal", "lossy", "different"]


@dataclass(frozen=True)
class Mismatch:
    """Where a module or a tensor differs, and in how many elements.

    `index` is the first differing element: [k, n] in a module, or the plain index in any other tensor.
    """

    module: str
    index: tuple[int, ...]
    left: float
    right: float
    count: int


@dataclass(frozen=True)
class Loss:
    """How far a module that was requantized on request is from its source."""

    module: str
    relative_error: float
    largest_error: float


@dataclass(frozen=True)
class Proof:
    """The verdict, and how much was compared.

    `modules` and `weights` count what is packed on either side; `tensors` counts the rest. `unsettled` names the
    settings and files that differ with an unknown or an ignored effect, which makes the verdict "tensors equal".
    """

    verdict: ProofVerdict
    modules: int
    weights: int
    tensors: int
    settings: int
    largest_error: float
    rewrites: dict[str, int]
    mismatches: tuple[Mismatch, ...]
    losses: tuple[Loss, ...]
    unsettled: tuple[str, ...] = ()


def claims(proof: Proof) -> Json:
    """What a receipt records of a proof."""
    return {
        "verdict": proof.verdict,
        "modules": proof.modules,
        "weights": proof.weights,
        "tensors": proof.tensors,
        "settings": proof.settings,
        "largest_error": proof.largest_error,
    }


class Compared(NamedTuple):
    """What one check, or several together, compared and found."""

    modules: int = 0
    weights: int = 0
    tensors: int = 0
    largest_error: float = 0.0  # of a rounding
    rewrites: tuple[RewriteKind, ...] = ()
    mismatches: tuple[Mismatch, ...] = ()
    losses: tuple[Loss, ...] = ()
    faults: tuple[Fault, ...] = ()


def combined(results: Iterable[Compared]) -> Compared:
    """Add results up."""
    parts = list(results)
    if not parts:
        return Compared()
    modules, weights, tensors, errors, rewrites, mismatches, losses, faults = zip(*parts, strict=True)
    return Compared(
        sum(modules),
        sum(weights),
        sum(tensors),
        max(errors),
        _joined(rewrites),
        _joined(mismatches),
        _joined(losses),
        _joined(faults),
    )


def _joined(tuples: tuple[tuple[Item, ...], ...]) -> tuple[Item, ...]:
    return tuple(chain.from_iterable(tuples)) if any(tuples) else ()


class Check(NamedTuple):
    """One comparison. Checks share nothing, so any threads may run them in any order."""

    run: Callable[[], Compared]
    size: int  # the bytes that it reads of the right side
    needs: list[str]  # the right side's modules and tensors that it reads, by their stored names
    held: int = 0  # the bytes of the largest packed module that it has in memory
