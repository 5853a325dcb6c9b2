"""Judge a release that was never checked, by the checked releases on either side of it."""

from collections.abc import Callable
from dataclasses import replace

from gptqkit.validators.engines.loads import NOT_ASKED, Load
from gptqkit.validators.engines.objections import CountedObjection, Objection, status_of, unknown
from gptqkit.validators.engines.records import Status
from gptqkit.validators.engines.rules import ENGINE_VERSION_UNKNOWN
from gptqkit.validators.engines.tables import Release, Table
from gptqkit.validators.engines.target import Target

Ask = Callable[[Target], list[CountedObjection]]
_SOURCE = "known releases"
_DEEDS: dict[Status, str] = {
    "served": "serves the checkpoint",
    "refused": "refuses the checkpoint",
    "silently wrong": "misreads the checkpoint",
    "unknown": "has no verdict",
}


def objections_of_release(ask: Ask, table: Table, target: Target, load: Load = NOT_ASKED) -> list[CountedObjection]:
    """What stands against the checkpoint in the target's release. `ask` gives that by the engine's profile."""
    if table.release(target.version):
        return ask(target)
    before, after = table.neighbours(target.version)
    if before and after:
        return _between(ask, target, before, after, load)
    found = ask(target)
    nearest = table.nearest(target.version)
    if _is_patch_of(target, nearest):
        return found
    if before:
        # A later release may have gained whatever the newest table lacks.
        found = [counted for counted in found if counted.objection.evidence != "table"]
        reason = f"release {target.version} is newer than {nearest.version}, the newest that gptqkit knows"
    else:
        reason = f"release {target.version} is older than {nearest.version}, the oldest that gptqkit knows"
    # A dry load settles whether it loads. The warning stays, since its silent misreads are not known.
    status: Status = "served" if load.decided else "unknown"
    return [*found, CountedObjection(Objection(status, ENGINE_VERSION_UNKNOWN, reason, _SOURCE), 1)]


def _between(ask: Ask, target: Target, before: Release, after: Release, load: Load) -> list[CountedObjection]:
    """The earlier neighbour's objections if both neighbours come to one verdict, and else a doubt."""
    earlier = ask(replace(target, version=before.version))
    later = ask(replace(target, version=after.version))
    earlier_standing = [objection for objection, _ in earlier if not load.overrules(objection)]
    later_standing = [objection for objection, _ in later if not load.overrules(objection)]
    earlier_status = status_of(earlier_standing)
    later_status = status_of(later_standing)
    neither_serves = {earlier_status, later_status} <= {"refused", "silently wrong"}
    if earlier_status == later_status or neither_serves:
        return earlier
    verdicts = f"{before.version} {_DEEDS[earlier_status]} and {after.version} {_DEEDS[later_status]}"
    reasons = [objection.reason for objection in earlier_standing + later_standing if not objection.is_caution]
    doubt = unknown(f"release {target.version} was not checked, while {verdicts} ({reasons[0]})", _SOURCE)
    # Whatever a dry load could settle was left out above.
    return [CountedObjection(doubt.unseen_by_load(), 1)]


def _is_patch_of(target: Target, release: Release) -> bool:
    return (target.version.major, target.version.minor) == (release.version.major, release.version.minor)
