"""Ask this machine's GPU driver what cards it has."""

import csv
import json
import os
import re
import shutil
import subprocess
from collections.abc import Callable
from typing import NamedTuple

from gptqkit.formats.containers.json_file import as_int, as_object
from gptqkit.formats.faults import CannotRunError

_SECONDS_TO_ANSWER = 30
_MIB = 2**20


class Device(NamedTuple):
    """A GPU as its driver describes it. Old drivers leave out the architecture, and shared memory has no size."""

    name: str
    architecture: str | None
    memory: int | None  # in bytes


def devices() -> list[Device]:
    """The visible GPUs, from the first of the drivers' programs that lists any."""
    readers: dict[str, Callable[[], list[Device]]] = {
        "nvidia-smi": _from_nvidia_smi,
        "amd-smi": _from_amd_smi,
        "rocm-smi": _from_rocm_smi,
    }
    failures = []
    for program in filter(shutil.which, readers):
        try:
            if found := readers[program]():
                return found
            failures.append(f"{program} lists none that is visible")
        except subprocess.CalledProcessError as error:
            said = (error.stderr or error.stdout).strip().partition("\n")[0].rstrip(".")
            failures.append(f"{program} failed ({said or f'exit code {error.returncode}'})")
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            failures.append(f"{program} gave no usable answer ({error})")
    cause = "; ".join(failures) or f"none of {', '.join(readers)} is on the PATH"
    raise CannotRunError(f"--gpu auto found no GPU: {cause}.", "Name the card instead, as in `--gpu h100`.")


def _output_of(*command: str) -> str:
    return subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=True,
        timeout=_SECONDS_TO_ANSWER,
    ).stdout


def _from_nvidia_smi() -> list[Device]:
    command = ["nvidia-smi", "--format=csv,noheader,nounits"]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    # nvidia-smi itself pays no heed to that variable. It takes the numbers and ids of whole cards only.
    if re.fullmatch(r"[\d,]+|GPU-[\w,-]+", visible):
        command.append(f"--id={visible.rstrip(',')}")
    try:
        table = _output_of(*command, "--query-gpu=name,memory.total,compute_cap")
    except subprocess.CalledProcessError:
        table = _output_of(*command, "--query-gpu=name,memory.total")  # older drivers lack the last field
    return [_nvidia_device(*row[:3]) for row in csv.reader(table.splitlines(), skipinitialspace=True) if row]


def _nvidia_device(name: str, mebibytes: str = "", capability: str = "") -> Device:
    architecture = f"sm{capability.replace('.', '')}" if re.fullmatch(r"\d+\.\d", capability) else None
    return Device(name, architecture, int(mebibytes) * _MIB if mebibytes.isdecimal() else None)


def _from_amd_smi() -> list[Device]:
    answer = json.loads(_output_of("amd-smi", "static", "--asic", "--vram", "--json"))
    # Newer releases wrap the list.
    entries = answer if isinstance(answer, list) else as_object(answer).get("gpu_data") or []
    found = []
    for entry in map(as_object, entries):
        asic = as_object(entry.get("asic"))
        mebibytes = as_int(as_object(as_object(entry.get("vram")).get("size")).get("value"))
        memory = mebibytes * _MIB if mebibytes else None
        found.append(_amd_device(asic.get("market_name"), asic.get("target_graphics_version"), memory))
    return _visible_to_rocm(found)


def _from_rocm_smi() -> list[Device]:
    answer = json.loads(_output_of("rocm-smi", "--showproductname", "--showmeminfo", "vram", "--json"))
    found = []
    for key, entry in as_object(answer).items():
        if key.startswith("card"):
            # Releases differ in how they capitalise these.
            facts = {label.lower(): str(value) for label, value in as_object(entry).items()}
            memory = facts.get("vram total memory (b)", "")
            size = int(memory) if memory.isdecimal() else None
            found.append(_amd_device(facts.get("card series"), facts.get("gfx version"), size))
    return _visible_to_rocm(found)


def _amd_device(name: object, architecture: object, memory: int | None) -> Device:
    return Device(str(name), str(architecture) if str(architecture).startswith("gfx") else None, memory)


def _visible_to_rocm(found: list[Device]) -> list[Device]:
    """Those that the environment picks by number. The second variable counts among what the first has left."""
    for variable in ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        numbers = os.environ.get(variable, "").split(",")
        if all(number.isdecimal() for number in numbers):
            found = [device for number, device in enumerate(found) if str(number) in numbers]
    return found
