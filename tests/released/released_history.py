"""Take a released commit out of git history, and run a script on it or on today's code."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from support import ROOT

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Release:
    """A line of commits.txt."""

    commit: str
    version: str


@dataclass(frozen=True)
class Recording:
    """What one version of gptqkit did in `folder`. `released_recorder.py` describes `surface` and `outcomes`."""

    folder: Path
    surface: frozenset
    outcomes: dict


def read_releases():
    """The releases that commits.txt lists."""
    releases = []
    for line in (HERE / "commits.txt").read_text().splitlines():
        if line and not line.startswith("#"):
            releases.append(Release(*line.split()))
    return releases


def is_in_history(commit):
    """False in an sdist and in a shallow clone."""
    if not (ROOT / ".git").exists():
        return False
    return subprocess.run(["git", "cat-file", "-e", commit], cwd=ROOT, capture_output=True).returncode == 0


def extract(commit, package):
    """Write the commit's files into the new folder `package`."""
    package.mkdir(parents=True)
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "-x"], cwd=package, input=archive.stdout, check=True)


def record(folder, commands, package=None):
    """Run named command lines in `folder`, in one process of the gptqkit in `package`. The default is today's."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    if package:
        environment["PYTHONPATH"] = str(package.parent)
    (folder / "commands.json").write_text(json.dumps(commands))
    recorder = [sys.executable, HERE / "released_recorder.py", "commands.json", "recording.json"]
    done = subprocess.run(recorder, cwd=folder, env=environment, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr[-4000:]

    recorded = json.loads((folder / "recording.json").read_text())
    # Comparing today's code with itself would pass whatever had changed.
    assert Path(recorded["package"]) == (package or ROOT).resolve()
    return Recording(folder, frozenset(recorded["surface"]), recorded["outcomes"])
