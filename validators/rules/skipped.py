"""Say which checks could not run."""

from typing import NamedTuple

from gptqkit.formats.architectures.blueprint import Blueprint, Presence
from gptqkit.formats.faults import Fault
from gptqkit.formats.rule import Rule, Topic

CHECK_SKIPPED = Rule(
    "check-skipped",
    "info",
    Topic.ARCHITECTURE,
    explanation="Some checks could not run, so a pass says nothing about them.",
    why=(
        "Some checks need what a run may not have: the tensors' values, or a description of the architecture. gptqkit"
        " lists those that it left out, so that a pass is not taken for more than it is. This is a note, and never"
        " fails a run."
    ),
    example="`validate --headers-only` reads shapes and configs but no values, so it would not see a NaN scale.",
    fix="The message says what they need.",
)

_BY_STRUCTURE = "Numbered layers were only compared with each other, and with the counts and widths in the config."


class Skip(NamedTuple):
    """Checks that did not run, why not, and what would let them."""

    checks: tuple[str, ...]
    reason: str
    fix: str
    instead: str = ""  # a sentence on what was checked in their place

    def as_fault(self) -> Fault:
        message = f"Not checked, since {self.reason}: {', '.join(self.checks)}. {self.instead}".rstrip()
        return Fault(CHECK_SKIPPED, message, fix=self.fix, cause=self.checks[0], data={"checks": self.checks})


VALUES = Skip(
    ("scales", "codes", "zero points", "g_idx", "bias and tensor values", "tokenizer", "receipt checksums"),
    "only headers were read",
    "Run without `--headers-only` to check the values.",
)


def architecture(reason: str) -> Skip:
    """What goes unchecked when the tensors that the config calls for are not known."""
    checks = ("missing tensors", "sizes", "biases", "the head", "tokenizer")
    fix = "Conversion and its proof do not need these checks. A newer transformers may know the architecture."
    return Skip(checks, reason, fix, _BY_STRUCTURE)


def undescribed_parts(blueprint: Blueprint) -> list[Skip]:
    """What goes unchecked of the parts that are stored, but whose tensors are not known."""
    skips = []
    for part in blueprint.parts:
        if part.presence is Presence.NOT_DESCRIBED and part.roots:
            checks = (f"the tensors of the {part.title}",)
            reason = "gptqkit cannot tell from the config what they should be"
            skips.append(Skip(checks, reason, "Compare them with the base model's.", _BY_STRUCTURE))
    return skips
