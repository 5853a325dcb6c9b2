"""Judge by a library of which an engine allows a range of releases, without knowing which one is installed."""

from collections.abc import Iterator

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from gptqkit.validators.engines.objections import Objection, caution
from gptqkit.validators.engines.rules import ENGINE_LIBRARY_RELEASE


def in_releases(objection: Objection, affected: SpecifierSet, allowed: SpecifierSet | None) -> Iterator[Objection]:
    """The objection if it holds in every allowed release, a caution if in only some, and else nothing."""
    if allowed is None:
        return
    verdicts = {release in affected for release in allowed.filter(_around_bounds(affected & allowed))}
    if verdicts == {True}:
        yield objection
    elif True in verdicts:
        reason = f"loading depends on which release of a library is installed, since {objection.reason}"
        yield caution(ENGINE_LIBRARY_RELEASE, reason, objection.source)


def _around_bounds(ranges: SpecifierSet) -> list[Version]:
    """A release on each bound and one just after it, so that every stretch between the bounds has one."""
    releases = [Version("0")]
    for specifier in ranges:
        bound = Version(specifier.version.removesuffix(".*"))
        releases.append(bound)
        releases.append(Version(f"{bound.major}.{bound.minor}.{bound.micro + 1}"))
        releases.append(Version(f"{bound.major}.{bound.minor + 1}"))
    return releases
