"""Follow a recipe of the docs on a copy of the package: add one file and one line, then run commands on the copy."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import gptqkit

_PACKAGE = Path(gptqkit.__file__).parent
_FILES = ("__init__.py", "__main__.py", "cli.py")
_FOLDERS = ("converter", "formats", "serving", "validators")

# One process runs every command, since starting Python and Numba costs more than the commands do.
_RUNNER = """
import contextlib, io, json, sys
from gptqkit import cli

results = []
for arguments in json.load(sys.stdin):
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed):
        code = cli.run(arguments)
    results.append([code, printed.getvalue()])
with open(sys.argv[1], "w") as file:
    json.dump({"module": cli.__file__, "results": results}, file)
"""


class Outcome(NamedTuple):
    """How a command ended. `output` is parsed if the command asked for `--format json`, and else its text."""

    exit_code: int
    output: object


def extended_package(tmp_path, new_file, content, registry_file=None, after_line=None, new_line=None):
    """A copy of the package with one more file, and `new_line` below `after_line` in the registry, if there is one.

    The paths are relative to the package. Lines are given without their indentation.
    """
    package = tmp_path / "extended" / "gptqkit"
    package.mkdir(parents=True)
    for name in _FILES:
        shutil.copy2(_PACKAGE / name, package / name)
    for name in _FOLDERS:
        # The copies keep their times, so the compiled loops in __pycache__ stay valid.
        shutil.copytree(_PACKAGE / name, package / name)
    assert not (package / new_file).exists(), f"{new_file} is not new"
    (package / new_file).write_text(content)
    if registry_file is not None:
        _insert_line(package / registry_file, after_line, new_line)
    return package


def _insert_line(file, after_line, new_line):
    assert "\n" not in new_line.strip(), "registration must take one line"
    lines = file.read_text().splitlines()
    positions = [number for number, line in enumerate(lines) if line.strip() == after_line.strip()]
    assert len(positions) == 1, f"{file.name} has {len(positions)} lines that read {after_line!r}"
    (position,) = positions
    indentation = lines[position].removesuffix(lines[position].lstrip())
    lines.insert(position + 1, indentation + new_line.strip())
    file.write_text("\n".join(lines) + "\n")


def run_commands(package, commands):
    """Run each list of arguments through the copy's command line, in order. Returns an Outcome for each."""
    commands = [[str(argument) for argument in command] for command in commands]
    record = package.parent / "outcomes.json"
    done = subprocess.run(
        [sys.executable, "-c", _RUNNER, str(record)],
        input=json.dumps(commands),
        cwd=package.parent,
        env=os.environ | {"PYTHONPATH": str(package.parent), "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    assert "Internal error" not in done.stderr, done.stderr
    recorded = json.loads(record.read_text())
    assert Path(recorded["module"]).parent.samefile(package), "the commands ran on another copy of the package"
    outcomes = []
    for command, (exit_code, printed) in zip(commands, recorded["results"], strict=True):
        output = json.loads(printed) if _asks_for_json(command) else printed
        outcomes.append(Outcome(exit_code, output))
    return outcomes


def _asks_for_json(command):
    return "--format=json" in command or ("--format", "json") in zip(command, command[1:], strict=False)
