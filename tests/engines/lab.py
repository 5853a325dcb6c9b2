"""Run a command among real engines, as the `lab` fixture does, for a script that pytest does not run."""

import os
import subprocess

from support import SHARED


def run_in_lab(*command, env, timeout):
    """Run `command`, whose first word names the engine. What it prints is shown only if it fails."""
    arguments = ["bash", SHARED / "tools" / "lab", *command]
    done = subprocess.run(arguments, env=os.environ | env, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stdout[-1000:] + done.stderr[-4000:]
