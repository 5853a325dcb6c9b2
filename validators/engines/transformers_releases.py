"""What the releases of transformers that an engine allows have, by the table of transformers."""

from functools import cache

from packaging.specifiers import SpecifierSet

from gptqkit.validators.engines.tables import Release, table_of


@cache
def _allowed(versions: SpecifierSet) -> list[Release]:
    return [release for release in table_of("transformers").releases if release.version in versions]


def first_with(topic: str, key: str, versions: SpecifierSet) -> Release | None:
    """The oldest of these releases that has the key."""
    return next((release for release in _allowed(versions) if release.has(topic, key)), None)


def oldest_has(topic: str, key: str, versions: SpecifierSet) -> bool:
    """Whether the oldest of these releases has the key, so that the engine can count on it."""
    return any(release.has(topic, key) for release in _allowed(versions)[:1])
