"""Find the release of an engine that a Python has installed."""

import functools
import os
import shutil
import sys
from dataclasses import dataclass

from packaging.version import Version

from gptqkit.formats.faults import CannotRunError
from gptqkit.validators.engines.target import parse_version

_PRINT_VERSION = "import sys, importlib.metadata as m; print(m.version(sys.argv[1]))"
_TIMEOUT_SECONDS = 60
_FIX = "Give the Python of the environment that serves, such as .venv/bin/python."


@dataclass(frozen=True)
class Installation:
    """An engine's version, and the Python that has it."""

    python: str
    version: str

    def is_release(self, named: Version) -> bool:
        """Whether this is the named release, or one of the named series."""
        return parse_version(self.version).release[: len(named.release)] == named.release


def installed_here(package: str) -> Installation | None:
    """The package in the Python that runs gptqkit, if it is there."""
    from importlib import metadata  # slow to import, and most commands need none of it

    try:
        return Installation(sys.executable, metadata.version(package))
    except metadata.PackageNotFoundError:
        return None


def installed_in(python: str, package: str) -> Installation:
    """The package in the Python that --engine-python names. Raises CannotRunError if it is not there."""
    program = shutil.which(python)
    if program is None:
        raise CannotRunError(f"--engine-python {python} does not exist, or is not a program.", _FIX)
    # A venv's Python is a link, and following it would leave the venv.
    program = os.path.abspath(program)
    return Installation(program, _version_in(program, package))


@functools.cache
def _version_in(python: str, package: str) -> str:
    import subprocess
    import tempfile

    command = [python, "-c", _PRINT_VERSION, package]
    try:
        # Python imports from its working folder, and ours may be a stranger's checkpoint.
        with tempfile.TemporaryDirectory() as empty:
            answer = subprocess.run(
                command, cwd=empty, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS
            )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CannotRunError(f"--engine-python {python} could not be run: {error}.", _FIX) from error
    words = answer.stdout.decode(errors="replace").split()
    if answer.returncode or not words or not words[-1][0].isdigit():
        raise CannotRunError(f"--engine-python {python} has no {package} installed.", _FIX)
    return words[-1]
