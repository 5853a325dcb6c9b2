"""Say which checks could not run."""

from typing import NamedTuple

from gptqkit.formats.faults import Fault
from gptqkit.formats.rule import Rule, Topic

CHECK_SKIPPED = Rule(
    "check-skipped",
    "info",
    Topic.ARCHITECTURE,
    explanation="Some checks could not run, so a pass says nothing about them.",
    fix="The message says what they need.",
)


class Skip(NamedTuple):
    """Checks that did not run, why not, and what would let them."""

    checks: tuple[str, ...]
    reason: str
    fix: str

    def as_fault(self) -> Fault:
        message = f"Not checked, since {self.reason}: {', '.join(self.checks)}."
        return Fault(CHECK_SKIPPED, message, fix=self.fix, cause=self.checks[0], data={"checks": self.checks})


VALUES = Skip(
    ("scales", "codes", "zero points", "g_idx", "bias and tensor values", "tokenizer", "receipt checksums"),
    "only headers were read",
    "Run without --headers-only to check the values.",
)


def architecture(reason: str) -> Skip:
    """What goes unchecked when the tensors that the config calls for are not known."""
    checks = ("missing tensors", "sizes", "biases", "the head", "tokenizer")
    return Skip(checks, reason, "Conversion and its proof do not need them. A newer transformers may know it.")
