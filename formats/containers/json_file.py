"""JSON as people save it, within limits."""

import json
from typing import Any, TypeAlias

from gptqkit.formats import limits
from gptqkit.formats.faults import CONFIG_INVALID, LIMIT_EXCEEDED, unreadable
from gptqkit.formats.rule import Rule
from gptqkit.formats.sources.failed_downloads import PROBE_BYTES, refuse_failed_download
from gptqkit.formats.sources.folder import File

Json: TypeAlias = dict[str, Any]


def read_object(file: File, rule: Rule = CONFIG_INVALID) -> Json:
    """Parse a file that must hold one JSON object. A byte-order mark and UTF-16 are accepted."""
    if file.size > limits.JSON_BYTES:
        raise unreadable(LIMIT_EXCEEDED, f"The file is over {limits.JSON_BYTES:,} bytes of JSON.", file.name)
    data = file.read()
    refuse_failed_download(file, bytes(data[:PROBE_BYTES]), rule)
    refuse_too_many_values(data, file.name)
    try:
        value = json.loads(data)
    except RecursionError:
        value = None
        too_deep = True
    except ValueError as error:
        raise unreadable(rule, f"The file is not valid JSON: {error}.", file.name) from None
    else:
        too_deep = _deeper_than(value, limits.JSON_DEPTH)
    if too_deep:
        raise unreadable(LIMIT_EXCEEDED, f"The JSON is nested over {limits.JSON_DEPTH} levels deep.", file.name)
    if not isinstance(value, dict):
        raise unreadable(rule, f"The file holds a JSON {type(value).__name__}, not an object.", file.name)
    return value


def refuse_too_many_values(data: bytearray, name: str) -> None:
    """Parsing costs far more memory than the text, so count first."""
    if data.count(b"[") + data.count(b"{") > limits.JSON_CONTAINERS or data.count(b",") > 2 * limits.JSON_CONTAINERS:
        raise unreadable(LIMIT_EXCEEDED, "The JSON holds millions more values than any real model's.", name)


def _deeper_than(value: Any, depth: int) -> bool:
    level = [value]
    for _ in range(depth + 1):
        containers = [item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list)]
        if not containers:
            return False
        level = [item for container in containers for item in container]
    return True


def dump(value: Json) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def as_int(value: Any) -> int | None:
    """4, 4.0 and "4" are all 4."""
    if isinstance(value, bool):
        return None
    if isinstance(value, int):
        return value
    try:
        number = float(value)
    except (TypeError, ValueError):
        return None
    return int(number) if number.is_integer() else None


def as_bool(value: Any) -> bool | None:
    """true, "True" and 1 are all true."""
    return {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}.get(
        str(value).strip().lower()
    )


def as_object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}
