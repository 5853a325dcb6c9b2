"""Open a PEFT adapter, and say what each of its tensors is."""

import os
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from gptqkit.formats.adapters.files import ADAPTER_CONFIG, WEIGHTS_NAMES
from gptqkit.formats.adapters.history import Step, marked_steps
from gptqkit.formats.adapters.rules import ADAPTER_INVALID
from gptqkit.formats.adapters.settings import AdapterSettings
from gptqkit.formats.containers.json_file import read_object
from gptqkit.formats.containers.weight_files import read_contents
from gptqkit.formats.faults import CheckpointError, Fault, unreadable
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.sources.resolve import Source, resolve
from gptqkit.formats.tensor import Tensor

_PEFT_PREFIX = "base_model.model."


class Part(Enum):
    """What a tensor is to its module, which has K inputs and N outputs."""

    A = auto()  # [rank, K]
    B = auto()  # [N, rank]
    B_BIAS = auto()  # [N]
    MAGNITUDE = auto()  # [N]: DoRA gives each output's weights this length
    WEIGHT = auto()  # replaces the module's own
    BIAS = auto()  # likewise
    UNKNOWN = auto()


# The first ending that fits decides.
_ENDINGS = {
    ".lora_A.weight": Part.A,
    ".lora_B.weight": Part.B,
    ".lora_B.bias": Part.B_BIAS,
    ".lora_embedding_A": Part.A,
    ".lora_embedding_B": Part.B,
    ".lora_magnitude_vector": Part.MAGNITUDE,
    ".lora_magnitude_vector.weight": Part.MAGNITUDE,
    ".base_layer.weight": Part.WEIGHT,
    ".base_layer.bias": Part.BIAS,
    ".weight": Part.WEIGHT,
    ".bias": Part.BIAS,
}


class Entry(NamedTuple):
    """One tensor of an adapter. For one that is not understood, `module` is all of its name within the model."""

    prefix: str
    module: str
    ending: str
    part: Part
    tensor: Tensor

    @property
    def name(self) -> str:
        """The name that it is stored under."""
        return self.prefix + self.module + self.ending


@dataclass(frozen=True)
class Adapter:
    """An adapter's config and tensors. No values are read yet."""

    folder: Folder
    weights_file: str
    settings: AdapterSettings
    entries: tuple[Entry, ...]
    metadata: dict[str, str]
    steps: tuple[Step, ...] | None  # the moves of channels that it was carried through. None if it never was

    @cached_property
    def modules(self) -> dict[str, dict[Part, Entry]]:
        """The tensors of each module."""
        modules: dict[str, dict[Part, Entry]] = {}
        for entry in self.entries:
            modules.setdefault(entry.module, {})[entry.part] = entry
        return modules


def find_adapter(source: Source, headers_only: bool = False) -> Folder:
    """An adapter's folder, given that, one of its two files or its Hub id. Raises CannotRunError if there is none."""
    if os.path.isfile(source) and Path(source).name in (ADAPTER_CONFIG, *WEIGHTS_NAMES):
        source = Path(source).parent
    return resolve(source, None, headers_only)


def open_adapter(folder: Folder) -> Adapter:
    """Read the config and the header. Raises CheckpointError, whose messages name the adapter's file."""
    try:
        return _read(folder)
    except CheckpointError as error:
        raise CheckpointError(*(_in_words(folder, fault) for fault in error.faults)) from None


def _in_words(folder: Folder, fault: Fault) -> Fault:
    """Move the file into the message, since a report takes a finding's file to be the model's."""
    place = f"{folder.title.rstrip('/')}/{fault.file}" if fault.file else folder.title
    return replace(fault, message=f"{place}: {fault.message}", file=None)


def _read(folder: Folder) -> Adapter:
    weights_file = next((name for name in WEIGHTS_NAMES if name in folder.files), None)
    if ADAPTER_CONFIG not in folder.files or weights_file is None:
        raise _incomplete(folder)
    settings = AdapterSettings(read_object(folder.files[ADAPTER_CONFIG], ADAPTER_INVALID))
    contents = read_contents(folder.files[weights_file])
    if not contents.tensors:
        raise unreadable(ADAPTER_INVALID, "The adapter has no tensors.", weights_file, cause="no tensors")
    entries = tuple(_entry(name, tensor, settings) for name, tensor in contents.tensors.items())
    return Adapter(folder, weights_file, settings, entries, contents.metadata, marked_steps(contents.metadata))


def _incomplete(folder: Folder) -> CheckpointError:
    missing = WEIGHTS_NAMES[0] if ADAPTER_CONFIG in folder.files else ADAPTER_CONFIG
    fix = "Give --adapter the folder that PEFT saved, or finish its download."
    if inner := [name.rpartition("/")[0] for name in folder.files if name.endswith(f"/{ADAPTER_CONFIG}")]:
        fix = f"Give --adapter the folder that PEFT saved, such as its subfolder {inner[-1]}."
    return unreadable(ADAPTER_INVALID, f"There is no {missing}.", fix=fix, cause="file missing")


def _entry(name: str, tensor: Tensor, settings: AdapterSettings) -> Entry:
    prefix = _PEFT_PREFIX if name.startswith(_PEFT_PREFIX) else ""
    inner = name.removeprefix(prefix)
    ending = next((ending for ending in _ENDINGS if inner.endswith(ending)), "")
    module = inner.removesuffix(ending)
    if not ending or ".lora_" in module or not settings.is_plain_lora:
        return Entry(prefix, inner, "", Part.UNKNOWN, tensor)
    return Entry(prefix, module, ending, _ENDINGS[ending], tensor)
