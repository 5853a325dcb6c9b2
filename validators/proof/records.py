"""What a proof is made of, and what it finds."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.faults import Fault
from gptqkit.formats.rewrite_kinds import RewriteKind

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
    return Compared(
        modules=sum(part.modules for part in parts),
        weights=sum(part.weights for part in parts),
        tensors=sum(part.tensors for part in parts),
        largest_error=max((part.largest_error for part in parts), default=0.0),
        rewrites=tuple(kind for part in parts for kind in part.rewrites),
        mismatches=tuple(mismatch for part in parts for mismatch in part.mismatches),
        losses=tuple(loss for part in parts for loss in part.losses),
        faults=tuple(fault for part in parts for fault in part.faults),
    )


class Check(NamedTuple):
    """One comparison. Checks share nothing, so any threads may run them in any order."""

    run: Callable[[], Compared]
    size: int  # the bytes that it reads of the right side
    needs: list[str]  # the right side's modules and tensors that it reads, by their stored names
    held: int = 0  # the bytes of the largest packed module that it has in memory
