"""Judge a release that was never checked, by the checked releases on either side of it."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from gptqkit.formats.faults import Fault
from gptqkit.validators.engines.objections import CountedObjection, status_of, unknown
from gptqkit.validators.engines.rules import ENGINE_VERSION_UNKNOWN
from gptqkit.validators.engines.tables import Release, Table
from gptqkit.validators.engines.target import Target

Ask = Callable[[Target], list[CountedObjection]]
_SOURCE = "its releases"


def objections_of_release(ask: Ask, table: Table, target: Target) -> list[CountedObjection]:
    """What stands against the checkpoint in the target's release. `ask` gives that for a checked one."""
    if table.release(target.version):
        return ask(target)
    before, after = table.neighbours(target.version)
    if before and after:
        return _between(ask, target, before, after)
    nearest = table.nearest(target.version)
    found = ask(replace(target, version=nearest.version))
    if _is_patch_of(target, nearest):
        return found
    if before:
        # A later release may have gained whatever the newest table lacks.
        found = [counted for counted in found if counted.objection.evidence != "table"]
    if status_of(counted.objection for counted in found) != "served":
        return found
    doubt = unknown(f"this release was not checked, and the nearest that was is {nearest.version}", _SOURCE)
    return [*found, CountedObjection(doubt, 1)]


def _between(ask: Ask, target: Target, before: Release, after: Release) -> list[CountedObjection]:
    """The earlier neighbour's objections if both neighbours come to one verdict, and else a doubt."""
    earlier = ask(replace(target, version=before.version))
    later = ask(replace(target, version=after.version))
    earlier_status = status_of(counted.objection for counted in earlier)
    later_status = status_of(counted.objection for counted in later)
    if earlier_status == later_status:
        return earlier
    verdicts = f'{before.version} gives "{earlier_status}" and {after.version} gives "{later_status}"'
    reasons = [counted.objection.reason for counted in earlier + later if not counted.objection.is_caution]
    doubt = unknown(f"this release was not checked, while {verdicts}: {reasons[0]}", _SOURCE)
    return [CountedObjection(doubt, 1)]


def _is_patch_of(target: Target, release: Release) -> bool:
    return (target.version.major, target.version.minor) == (release.version.major, release.version.minor)


def version_notes(table: Table, target: Target) -> Iterator[Fault]:
    """Warn of a version outside the table's range. A patch of a series that is in it counts as known."""
    before, after = table.neighbours(target.version)
    nearest = table.nearest(target.version)
    if table.release(target.version) or (before and after) or _is_patch_of(target, nearest):
        return
    data = {"nearest": str(nearest.version)}
    if before:
        message = f"{target} is newer than {nearest.version}, the newest known."
        yield Fault(ENGINE_VERSION_UNKNOWN, message, cause=f"{target}: newer", data=data)
    else:
        message = f"{target} is older than {nearest.version}, the oldest known."
        yield Fault(ENGINE_VERSION_UNKNOWN, message, cause=f"{target}: older", data=data)
