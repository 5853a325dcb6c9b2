"""How an objection is put to the reader: as a verdict's reason, and as a finding's message."""

from collections.abc import Iterable

from gptqkit.validators.engines.objections import CountedObjection, Objection
from gptqkit.validators.engines.records import Status
from gptqkit.validators.engines.target import Target

_OPENINGS: dict[Status, str] = {
    "refused": "{target} refuses the checkpoint:",
    "silently wrong": "{target} loads the checkpoint and answers wrongly:",
    "unknown": "There is no verdict for {target}:",
    "served": "With {target},",
}


def verdict_reason(worst: Objection, found: Iterable[CountedObjection], packed_modules: int) -> str:
    """The reason, with the modules that it is about. One that holds for every packed module names none."""
    modules = sum(count for objection, count in found if objection.reason == worst.reason)
    if worst.module is None or modules == packed_modules > 1:
        return worst.reason
    if modules > 1:
        return f"{worst.reason} (at {worst.module} and {modules - 1:,} more)"
    return f"{worst.reason} (at {worst.module})"


def finding_message(counted: CountedObjection, target: Target) -> str:
    """The objection in whole sentences. The finding's own place names the first module."""
    objection = counted.objection
    opening = _OPENINGS[objection.status].format(target=target)
    message = f"{opening} {objection.reason} ({objection.source})."
    if counted.modules > 1:
        message += f" That holds for {counted.modules:,} modules."
    return message
