"""How an objection is put to the reader: as a verdict's reason, and as a finding's message and fix."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from gptqkit.formats.faults import Fault
from gptqkit.validators.engines.objections import CountedObjection, Objection
from gptqkit.validators.engines.records import Status
from gptqkit.validators.engines.registry import profile_of
from gptqkit.validators.engines.rules import (
    ENGINE_SUSPECT,
    ENGINE_TOO_OLD,
    ENGINE_VERSION_UNKNOWN,
    FP16_OVERFLOW,
)
from gptqkit.validators.engines.tables import table_of
from gptqkit.validators.engines.target import Target

_OPENINGS: dict[Status, str] = {
    "refused": "{target} refuses the checkpoint:",
    "silently wrong": "{target} loads the checkpoint and answers wrongly:",
    "unknown": "gptqkit cannot vouch for {target}:",
    "served": "With {target},",
}
# A source that a reader can look up: a file, a function or a thread. Others, such as "model code", tell nothing.
_CITATION = re.compile(r"[._/\d]")


def verdict_reason(worst: Objection, found: Iterable[CountedObjection], packed_modules: int) -> str:
    """The reason, with the modules that it is about. One that holds for every packed module names none."""
    modules = sum(count for objection, count in found if objection.reason == worst.reason)
    if worst.module is None or modules == packed_modules > 1:
        return worst.reason
    if modules > 1:
        return f"{worst.reason} (at {worst.module} and {modules - 1:,} more)"
    return f"{worst.reason} (at {worst.module})"


def with_source(objection: Objection) -> str:
    """The reason, and where in the engine to read it up."""
    if _CITATION.search(objection.source):
        return f"{objection.reason} (see {objection.source})"
    return objection.reason


def finding_message(counted: CountedObjection, target: Target) -> str:
    """The objection in whole sentences. The finding's own place names the first module."""
    objection = counted.objection
    opening = _OPENINGS[objection.status].format(target=target)
    message = f"{opening} {with_source(objection)}."
    if counted.modules > 1:
        message += f" That holds for {counted.modules:,} modules."
    return message


def finding_fix(objection: Objection, target: Target) -> str | None:
    """The next step, with this target's own flags. None where the rule's fix needs none."""
    if objection.stops_serving:
        return f"`gptqkit convert SRC DST {target.flags} --dry-run` shows whether a conversion cures this."
    if objection.rule is FP16_OVERFLOW:
        return f"`gptqkit probe SRC {target.probe_flags}` measures how near the model comes to overflow."
    if objection.rule is ENGINE_TOO_OLD:
        return f"Upgrade {target.engine}."
    if objection.rule is ENGINE_VERSION_UNKNOWN and _is_newer_than_known(target):
        return f"A later gptqkit may know this release. {_trial(target)}"
    if objection.status == "unknown" or objection.rule in (ENGINE_SUSPECT, ENGINE_VERSION_UNKNOWN):
        return _trial(target)
    return None


def told_apart(faults: Sequence[Fault]) -> list[Fault]:
    """The faults, naming the GPU and the TP size wherever one cause has a different fix for each of them."""
    fixes = defaultdict(set)
    for fault in faults:
        fixes[fault.cause].add(fault.fix)
    return [_with_setting(fault) if len(fixes[fault.cause]) > 1 else fault for fault in faults]


def _with_setting(fault: Fault) -> Fault:
    target = fault.data.get("target")
    if not isinstance(target, Target):
        return fault
    setting = f"{target} on {target.gpu.flag} at TP {target.tp}"
    message = fault.message.replace(str(target), setting, 1)
    return replace(fault, message=message, cause=fault.cause.replace(str(target), setting, 1))


def _is_newer_than_known(target: Target) -> bool:
    return target.version > table_of(profile_of(target.engine).package).releases[-1].version


def _trial(target: Target) -> str:
    """How to learn from the engine itself what gptqkit does not know."""
    port = profile_of(target.engine).port
    if port is None:
        return f"Try a few prompts in {target}. `gptqkit probe SRC` shows whether the checkpoint itself is sound."
    probe = f"`gptqkit probe SRC --endpoint http://127.0.0.1:{port}/v1`"
    return f"Start a server with {target}. {probe} then compares the server's answers with those that the weights give."
