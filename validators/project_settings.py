"""What a project requires of its checkpoints, from gptqkit.toml or `[tool.gptqkit]` in pyproject.toml."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gptqkit.formats.faults import CannotRunError
from gptqkit.validators.engines.choice import parse_target
from gptqkit.validators.engines.target import TABLES_ONLY, EngineOptions, Target

_OWN_FILE = "gptqkit.toml"
_PYPROJECT = "pyproject.toml"
_SETTING_TYPES = {"targets": list, "ignore": list, "select": list, "strict": bool}
# No setting names a Python: the file may come with a stranger's repository, which must not choose what is run.
_TARGET_TYPES = {"engine": str, "gpu": str, "tp": int, "expert_parallel": bool}


@dataclass(frozen=True)
class ProjectSettings:
    """A project's defaults for --for, --ignore, --select and --strict."""

    targets: tuple[Target, ...] = ()
    ignore: tuple[str, ...] = ()
    select: tuple[str, ...] = ()
    strict: bool = False


def find_settings(start: Path) -> Path | None:
    """The nearest settings file in `start` or above it, within the repository."""
    for folder in (start, *start.parents):
        own_file = folder / _OWN_FILE
        if own_file.is_file():
            return own_file
        pyproject = folder / _PYPROJECT
        if pyproject.is_file() and b"tool.gptqkit" in pyproject.read_bytes():
            return pyproject
        if (folder / ".git").exists():
            break
    return None


def read_settings(path: Path, options: EngineOptions = TABLES_ONLY) -> ProjectSettings:
    """Read a settings file. Raises CannotRunError for a setting that is unknown or of the wrong type."""
    table = _our_table(path, _parse_toml(path))
    _check_table(path, table, _SETTING_TYPES)
    return ProjectSettings(
        targets=tuple(_target(path, entry, options) for entry in table.get("targets", ())),
        ignore=tuple(str(name) for name in table.get("ignore", ())),
        select=tuple(str(name) for name in table.get("select", ())),
        strict=table.get("strict", False),
    )


def _parse_toml(path: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise CannotRunError(f"{path} is not valid TOML: {error}.", "Correct it.", str(path)) from None


def _our_table(path: Path, document: dict[str, Any]) -> Any:
    """`[tool.gptqkit]` if the file has it. Otherwise the whole file, unless that belongs to other tools."""
    tools = document.get("tool")
    if isinstance(tools, dict) and "gptqkit" in tools:
        return tools["gptqkit"]
    if path.name == _PYPROJECT:
        return {}
    return document


def _target(path: Path, entry: Any, options: EngineOptions) -> Target:
    """One entry of `targets`: an engine's name, or a table."""
    if isinstance(entry, str):
        entry = {"engine": entry}
    _check_table(path, entry, _TARGET_TYPES)
    if entry.get("expert_parallel"):
        options = replace(options, expert_parallel=True)
    return parse_target(entry.get("engine", ""), entry.get("gpu"), entry.get("tp"), options)


def _check_table(path: Path, table: Any, types: dict[str, type]) -> None:
    """Raise unless this is a table that has only these keys, each with a value of its type."""
    allowed = ", ".join(f"{key} ({wanted.__name__})" for key, wanted in types.items())
    fix = f"The table takes {allowed}."
    if not isinstance(table, dict):
        raise CannotRunError(f"{path} has {table!r} where a table belongs.", fix, str(path))
    for key, value in table.items():
        # Not isinstance, for which true is a whole number.
        if type(value) is not types.get(key):
            raise CannotRunError(f"{path} has an unknown or mistyped setting, `{key}`.", fix, str(path))
