"""A plan says, before a byte is written, what the output will be or why there can be none."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gptqkit.converter.rewrites.draft import Draft
from gptqkit.formats.faults import Fault
from gptqkit.formats.layouts.base import Layout
from gptqkit.validators.engines.records import Verdict
from gptqkit.validators.engines.target import Target

TO_DENSE = "--to dense"


@dataclass(frozen=True)
class Choice:
    """One way to serve an act-order model, with the size of its weights."""

    act_order: str
    bytes: int
    cost: str


@dataclass(frozen=True)
class Plan:
    """The rewritten model and the layout to write it in. It is a refusal if any of `faults` is an error."""

    draft: Draft
    layout: Layout
    faults: tuple[Fault, ...] = ()
    targets: tuple[Target, ...] = ()  # the engines that are all to serve the output
    verdicts: tuple[Verdict, ...] = ()  # theirs on the output as planned, in the same order
    choices: tuple[Choice, ...] = ()  # what the user must choose from, if that is why it is refused
    # For a refusal: the plans that would be served, by the flag that asks for each.
    alternatives: Mapping[str, "Plan"] = field(default_factory=dict)
    unchanged: bool = False  # the output has the source's own configs, and its tensors as they are stored

    @property
    def refused(self) -> bool:
        return any(fault.is_error for fault in self.faults)

    @property
    def is_served(self) -> bool:
        """Whether all its engines are known to serve the output."""
        return not self.refused and all_served(self.verdicts)


def all_served(verdicts: Sequence[Verdict]) -> bool:
    """Whether there are verdicts, and each says served."""
    return {verdict.status for verdict in verdicts} == {"served"}


def none_refuses(verdicts: Sequence[Verdict]) -> bool:
    """Whether nothing is known to stop any engine. An unknown verdict is only a warning."""
    return all(verdict.status in ("served", "unknown") for verdict in verdicts)
