"""A project's own settings for its gates, from gptqkit.toml or `[tool.gptqkit]` in pyproject.toml."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gptqkit.formats.faults import CannotRunError
from gptqkit.validators.engines.target import Target
from gptqkit.validators.engines.verdict import parse_target

_KEYS = {"targets": list, "ignore": list, "select": list, "strict": bool}
_TARGET_KEYS = {"engine": str, "gpu": str, "tp": int}


@dataclass(frozen=True)
class ProjectSettings:
    targets: tuple[Target, ...] = ()
    ignore: tuple[str, ...] = ()
    select: tuple[str, ...] = ()
    strict: bool = False


def find_settings(start: Path) -> Path | None:
    """The nearest file in `start` or above it, within the repository."""
    for folder in (start, *start.parents):
        if (folder / "gptqkit.toml").is_file():
            return folder / "gptqkit.toml"
        shared = folder / "pyproject.toml"
        if shared.is_file() and b"tool.gptqkit" in shared.read_bytes():
            return shared
        if (folder / ".git").exists():
            break
    return None


def read_settings(path: Path) -> ProjectSettings:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise CannotRunError(f"{path} is not valid TOML: {error}.", "Correct it.", str(path)) from None
    tool = table.get("tool")
    if isinstance(tool, dict) and "gptqkit" in tool or path.name == "pyproject.toml":
        table = tool.get("gptqkit", {}) if isinstance(tool, dict) else {}
    _check(path, table, _KEYS)
    targets: list[Any] = [{"engine": entry} if isinstance(entry, str) else entry for entry in table.get("targets", ())]
    for entry in targets:
        _check(path, entry, _TARGET_KEYS)
    return ProjectSettings(
        tuple(parse_target(entry.get("engine", ""), entry.get("gpu"), entry.get("tp")) for entry in targets),
        tuple(map(str, table.get("ignore", ()))),
        tuple(map(str, table.get("select", ()))),
        table.get("strict", False),
    )


def _check(path: Path, table: Any, keys: dict[str, type]) -> None:
    fix = f"It takes {', '.join(f'{key} ({kind.__name__})' for key, kind in keys.items())}."
    if not isinstance(table, dict):
        raise CannotRunError(f"{path} has {table!r} where a table belongs.", fix, str(path))
    for key, value in table.items():
        if type(value) is not keys.get(key):
            raise CannotRunError(f"{path} has an unknown or mistyped setting, `{key}`.", fix, str(path))
