"""Where the commands that only read get their advice on converting.

Only the converter's planner knows whether a conversion would work, and it stands above this package. So it lends
itself for the length of a command.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeAlias

from gptqkit.formats.faults import Fault
from gptqkit.validators.audit import Audit
from gptqkit.validators.engines.records import Remedy
from gptqkit.validators.engines.target import Target
from gptqkit.validators.findings import Policy


class Advice(NamedTuple):
    """The conversions that an engine would take, or else what `convert` says to do."""

    remedies: tuple[Remedy, ...]
    otherwise: str = ""
    # Where the model cannot be split at the target's TP size, the nearest that it can, and the conversions for that.
    other_tp: int | None = None
    remedies_at_other_tp: tuple[Remedy, ...] = ()


# It is given a checkpoint with all its faults, and a target that does not serve it.
Adviser: TypeAlias = Callable[[Audit, Sequence[Fault], Policy, Target], Advice]

ADVISER: ContextVar[Adviser | None] = ContextVar("adviser", default=None)


@contextmanager
def advice_from(adviser: Adviser) -> Iterator[None]:
    """Within this, or in a function that it decorates, each refusal comes with the adviser's remedies."""
    token = ADVISER.set(adviser)
    try:
        yield
    finally:
        ADVISER.reset(token)
