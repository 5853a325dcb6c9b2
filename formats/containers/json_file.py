"""Read JSON as people save it, within limits, and write it."""

import json
from typing import Any, TypeAlias

from gptqkit.formats import limits
from gptqkit.formats.faults import CONFIG_INVALID, LIMIT_EXCEEDED, CheckpointError, unreadable
from gptqkit.formats.rule import Rule
from gptqkit.formats.sources.failed_downloads import PROBE_BYTES, refuse_failed_download
from gptqkit.formats.sources.folder import File

Json: TypeAlias = dict[str, Any]

_TRUTH_BY_WORD = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def read_object(file: File, rule: Rule = CONFIG_INVALID) -> Json:
    """Parse a file that must hold one JSON object, or raise a fault of `rule`."""
    value = read_value(file, rule)
    if not isinstance(value, dict):
        message = f"The file holds a JSON {type(value).__name__}, not an object."
        raise unreadable(rule, message, file.name, cause="not an object")
    return value


def read_value(file: File, rule: Rule = CONFIG_INVALID) -> Any:
    """Parse a JSON file, or raise a fault of `rule`.

    A byte-order mark and UTF-16 are accepted.
    """
    if file.size > limits.JSON_BYTES:
        message = f"The file is over {limits.JSON_BYTES:,} bytes of JSON."
        raise unreadable(LIMIT_EXCEEDED, message, file.name, cause="JSON too large")
    text = file.read()
    refuse_failed_download(file, bytes(text[:PROBE_BYTES]), rule)
    refuse_too_many_values(text, file.name)
    try:
        value = json.loads(text)
    except RecursionError:
        raise _too_deep(file) from None
    except ValueError as error:
        raise unreadable(rule, f"The file is not valid JSON: {error}.", file.name, cause="not JSON") from None
    if _deeper_than(value, limits.JSON_DEPTH):
        raise _too_deep(file)
    return value


def refuse_too_many_values(text: bytearray, name: str) -> None:
    """Raise if this JSON holds too many values. Parsing costs far more memory than the text, so count first."""
    containers = text.count(b"[") + text.count(b"{")
    if containers > limits.JSON_CONTAINERS or text.count(b",") > limits.JSON_VALUES:
        message = "The JSON holds millions more values than any real model's."
        raise unreadable(LIMIT_EXCEEDED, message, name, cause="too many JSON values")


def _too_deep(file: File) -> CheckpointError:
    message = f"The JSON is nested over {limits.JSON_DEPTH} levels deep."
    return unreadable(LIMIT_EXCEEDED, message, file.name, cause="JSON too deep")


def _deeper_than(value: Any, depth: int) -> bool:
    """Whether objects and lists nest more than `depth` deep. It goes level by level, so it needs no recursion."""
    level = [value]
    for _ in range(depth + 1):
        containers = [item for item in level if type(item) in (dict, list)]
        if not containers:
            return False
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
    return True


def dump(value: Json) -> bytes:
    """The content of a JSON file, indented as transformers writes it."""
    return (json.dumps(value, indent=2) + "\n").encode()


def as_int(value: Any) -> int | None:
    """The whole number that a value means, if any: 4, 4.0 and "4" are all 4."""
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
    """The truth that a value means, if any: true, "True" and 1 are all true."""
    return _TRUTH_BY_WORD.get(str(value).strip().lower())


def as_object(value: Any) -> Json:
    """The value if it is a JSON object, and otherwise an empty one."""
    return value if isinstance(value, dict) else {}
