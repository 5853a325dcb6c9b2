"""Report a source's wrong quantization config once a conversion has written a true one."""

from gptqkit.formats.faults import Fault
from gptqkit.formats.rule import Rule, Topic

LABEL_CORRECTED = Rule(
    "label-corrected",
    "warning",
    Topic.CONVERSION,
    explanation="The source's tensors are sound, but its config described them wrongly. The output's config is right.",
    why=(
        "Where the config and the tensors disagree, gptqkit goes by the tensors, whose shapes and values show how they"
        " were packed. The conversion can therefore go on. The source still has the fault, and an engine may refuse or"
        " misread it."
    ),
    example="The source's config says that `bits` is 8, and its tensors are packed at 4. The output's config says 4.",
    fix="Serve the output in place of the source.",
)


def corrected(fault: Fault) -> Fault:
    """The warning that stands for an error of the source's config, which the output does not have."""
    message = f"In the source ({fault.rule.name}): {fault.message}"
    cause = f"{fault.rule.name} {fault.cause}"
    return Fault(LABEL_CORRECTED, message, fault.file, fault.tensor, cause=cause, data=fault.data)
