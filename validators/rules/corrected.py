"""Report a source's wrong quantization config once a conversion has written a true one."""

from gptqkit.formats.faults import Fault
from gptqkit.formats.rule import Rule, Topic

LABEL_CORRECTED = Rule(
    "label-corrected",
    "warning",
    Topic.CONVERSION,
    explanation="The source's tensors are sound but its label was wrong. The output has the right one.",
    fix="Serve the output in place of the source.",
)


def corrected(fault: Fault) -> Fault:
    """The warning that stands for an error of the source's config, which the output does not have."""
    message = f"In the source ({fault.rule.name}): {fault.message}"
    cause = f"{fault.rule.name} {fault.cause}"
    return Fault(LABEL_CORRECTED, message, fault.file, fault.tensor, cause=cause, data=fault.data)
