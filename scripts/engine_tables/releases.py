"""Fetch the source of a release, without installing it."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

# The engines' wheels have been built for many ages of glibc.
_PLATFORMS = ["manylinux1_x86_64", "manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(24, 40))]
_KEPT = (".py", ".dist-info/METADATA")


def unpacked(package: str, release: str, sources: Path) -> Path:
    """The folder that holds the release's Python files and metadata. pip fetches its wheel if there is none yet."""
    folder = sources / package / release
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        # Only a wheel: to fetch an sdist, pip would run its setup.py.
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary", ":all:"]
        command += [f"--platform={platform}" for platform in _PLATFORMS]
        subprocess.run([*command, "--dest", scratch, f"{package}=={release}"], check=True)
        (wheel,) = Path(scratch).glob("*.whl")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(Path(scratch, "files"), [name for name in archive.namelist() if name.endswith(_KEPT)])
        Path(scratch, "files").rename(folder)
    return folder
