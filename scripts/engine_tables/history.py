"""Store every release's facts as one history for each key, a line each, so that a diff shows what a release changed."""

import json
from pathlib import Path
from typing import Any, TypeAlias

from packaging.version import Version

from gptqkit.validators.engines.tables import Table

Facts: TypeAlias = dict[str, dict[str, Any]]  # one release's, by topic and key


def read_table(path: Path) -> dict[str, Facts]:
    """Each release's facts, as the table holds them."""
    stored = json.loads(path.read_bytes())
    return {
        release.name: {topic: release.all(topic) for topic in stored["topics"]} for release in Table(stored).releases
    }


def write_table(path: Path, facts: dict[str, Facts]) -> None:
    """Write the table of these releases."""
    releases = sorted(facts, key=Version)
    blocks = []
    for topic in sorted({topic for release in releases for topic in facts[release]}):
        by_release = {release: facts[release].get(topic, {}) for release in releases}
        keys = sorted({key for values in by_release.values() for key in values if values[key] is not None})
        lines = [f"   {json.dumps(key)}: {json.dumps(_history(by_release, key))}" for key in keys]
        blocks.append(f"  {json.dumps(topic)}: {{\n" + ",\n".join(lines) + "\n  }")
    path.write_text(f'{{\n "releases": {json.dumps(releases)},\n "topics": {{\n' + ",\n".join(blocks) + "\n }\n}\n")


def _history(by_release: dict[str, dict[str, Any]], key: str) -> dict[str, Any]:
    """The releases in which a key's value changed, with the new value."""
    changes = {}
    previous = None
    for release, values in by_release.items():
        value = json.loads(json.dumps(values.get(key)))  # so that a tuple equals the list that was stored for it
        if value != previous:
            changes[release] = value
        previous = value
    return changes
