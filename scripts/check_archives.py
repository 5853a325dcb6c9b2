"""Compare the files of a wheel and an sdist with git's. Usage, in the checkout: check_archives.py WHEEL SDIST"""

import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

# What serves only the repository, and so is in neither archive.
REPOSITORY_ONLY = (".ci/", ".github/", ".gitignore")


def checkout_files() -> set[str]:
    """Every file that git tracks or would track."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    listing = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return {name for name in listing.split("\0") if Path(name).is_file()}


def is_in_package(name: str) -> bool:
    """Whether a file of the checkout is a top-level module, or lies anywhere under a subpackage."""
    top, *below = Path(name).parts
    if below:
        return top != "tests" and Path(top, "__init__.py").exists()
    return name.endswith(".py") or name == "py.typed"


def wheel_files(wheel: str) -> set[str]:
    """What a wheel installs, apart from its metadata."""
    with zipfile.ZipFile(wheel) as archive:
        return {name for name in archive.namelist() if ".dist-info/" not in name}


def sdist_files(sdist: str) -> set[str]:
    """What an sdist holds, relative to its one folder."""
    with tarfile.open(sdist) as archive:
        return {member.name.partition("/")[2] for member in archive if member.isfile()}


def main(wheel: str, sdist: str) -> None:
    checkout = checkout_files()
    package = {f"gptqkit/{name}" for name in checkout if is_in_package(name)}
    source = {name for name in checkout if not name.startswith(REPOSITORY_ONLY)}
    in_wheel = wheel_files(wheel)

    faults = []
    for name in sorted(package - in_wheel):
        faults.append(f"The wheel lacks {name}. See package_data in setup.cfg.")
    for name in sorted(in_wheel - package):
        faults.append(f"The wheel holds {name}, which is no part of the package.")
    for name in sorted(source - sdist_files(sdist)):
        faults.append(f"The sdist lacks {name}. See MANIFEST.in.")
    if faults:
        sys.exit("\n".join(faults))
    print(f"The wheel holds the package's {len(package)} files, and the sdist all {len(source)} source files.")


if __name__ == "__main__":
    main(*sys.argv[1:])
