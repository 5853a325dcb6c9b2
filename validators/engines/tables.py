"""Read an engine's table: the facts that scripts/generate_engine_tables.py drew from each release's source.

A table lists its releases, oldest first. Under `topics`, each key has a history: a value stands under the release in
which it began, and holds until the next entry. A null ends it.
"""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.version import Version

from gptqkit.validators.engines.target import parse_version


def table_path(engine: str) -> Path:
    """Where the package keeps this engine's table."""
    return Path(__file__).with_name(engine) / "table.json"


@functools.cache
def table_of(engine: str) -> "Table":
    """The table that ships for this engine."""
    return Table(json.loads(table_path(engine).read_bytes()))


class Table:
    """What each tabled release of one engine has."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self._topics: dict[str, dict[str, dict[str, Any]]] = stored["topics"]
        self._positions = {name: position for position, name in enumerate(stored["releases"])}
        self.releases = tuple(Release(self, name, parse_version(name)) for name in stored["releases"])

    def release(self, version: Version) -> "Release | None":
        """The tabled release that a version names. One without its last number names the latest of its series."""
        stated = version.release
        matching = [release for release in self.releases if release.version.release[: len(stated)] == stated]
        return matching[-1] if matching else None

    def neighbours(self, version: Version) -> "tuple[Release | None, Release | None]":
        """The nearest tabled releases before and after a version that is not tabled itself."""
        before = [release for release in self.releases if release.version < version]
        after = [release for release in self.releases if release.version > version]
        return (before[-1] if before else None, after[0] if after else None)

    def nearest(self, version: Version) -> "Release":
        """The release itself if it is tabled, or else the last before it, or else the oldest."""
        return self.release(version) or self.neighbours(version)[0] or self.releases[0]

    def releases_with(self, topic: str, key: str) -> "list[Release]":
        """The releases that have this key, oldest first."""
        return [release for release in self.releases if release.has(topic, key)]

    def keys(self, topic: str) -> list[str]:
        """The keys that any release has under this topic."""
        return list(self._topics[topic])

    def value(self, release: str, topic: str, key: str) -> Any:
        """A key's value in one release, or None if that release lacks it."""
        current = None
        for since, value in self._topics[topic].get(key, {}).items():
            if self._positions[since] > self._positions[release]:
                break
            current = value
        return current


@dataclass(frozen=True)
class Release:
    """One release's column of a table."""

    table: Table
    name: str  # as it was published, such as 0.6.6.post1
    version: Version  # without any suffix

    def get(self, topic: str, key: str) -> Any:
        """A key's value, or None if this release lacks it."""
        return self.table.value(self.name, topic, key)

    def has(self, topic: str, key: str) -> bool:
        return self.get(topic, key) is not None

    def all(self, topic: str) -> dict[str, Any]:
        """Every key that this release has under the topic, with its value."""
        return {key: self.get(topic, key) for key in self.table.keys(topic) if self.has(topic, key)}
