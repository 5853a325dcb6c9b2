"""An engine at a version, on a GPU, at a tensor-parallel size."""

import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache

from packaging.version import Version

from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.kernels.gpu import Gpu, parse_gpu
from gptqkit.validators.pasting import quoted

# Up to three numbers. What follows them names a build of that release, and need not follow PEP 440.
_RELEASE = r"v?(\d{1,6}(?:\.\d{1,6}){0,2})(?:$|[.+a-z-])"


@dataclass(frozen=True)
class Target:
    """What a verdict is about."""

    engine: str
    version: Version
    version_from: str  # "named", "installed" or "newest known"
    gpu: Gpu
    tp: int
    expert_parallel: bool = False  # each rank holds whole experts, and not a slice of every one
    # The Python whose engine is asked by a dry load. With None, the tables decide.
    python: str | None = field(default=None, repr=False)
    # Versions 0.10 and 0.10.0 compare equal, but name different releases here. This keeps their targets apart.
    _stated_numbers: tuple[int, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_stated_numbers", self.version.release)

    def since(self, first: str) -> bool:
        """Whether it is this release or a later one.

        A version given without its last number stands for the latest of that series, so only the numbers that it
        has are compared.
        """
        stated = self._stated_numbers
        return stated >= _numbers_of(first)[: len(stated)]

    @property
    def on_each_rank(self) -> str:
        """The words that follow a rank's sizes in a reason. One rank needs none."""
        return f" on each of {self.tp} ranks" if self.tp > 1 else ""

    @property
    def probe_flags(self) -> str:
        """The flags that name the engine, the GPU and the TP size again. Defaults are left out."""
        flags = [f"--for {self.engine}@{self.version}" if self.version_from == "named" else f"--for {self.engine}"]
        if self.gpu != parse_gpu(None):
            flags.append(f"--gpu {self.gpu.flag}")
        if self.tp > 1:
            flags.append(f"--tp {self.tp}")
        return " ".join(flags)

    @property
    def flags(self) -> str:
        """The flags that name this target again to `validate` or `convert`, which take more than `probe` does."""
        flags = [self.probe_flags]
        if self.expert_parallel:
            flags.append("--expert-parallel")
        if self.python and self.python != sys.executable:
            flags.append(f"--engine-python {quoted(self.python)}")
        return " ".join(flags)

    def __str__(self) -> str:
        return f"{self.engine} {self.version}"


@cache
def _numbers_of(version: str) -> tuple[int, ...]:
    return Version(version).release


def names_of(targets: Iterable[Target]) -> str:
    """The targets' engines and releases, each once, as the subject of a sentence."""
    return " or ".join(dict.fromkeys(str(target) for target in targets))


@dataclass(frozen=True)
class EngineOptions:
    """The flags that hold for every target of a command."""

    python: str | os.PathLike[str] | None = None  # where the engine is installed, if not beside gptqkit
    dry_load: bool = False
    expert_parallel: bool = False

    @property
    def need_a_target(self) -> bool:
        """Whether any was given that means nothing without an engine."""
        return self.python is not None or self.expert_parallel


TABLES_ONLY = EngineOptions()


def parse_version(text: str) -> Version:
    """The release that a version belongs to: 0.29.1 for 0.29.1+cu128, and for 0.29.1rc2."""
    match = re.match(_RELEASE, text)
    if not match:
        raise CannotRunError(f"{text!r} is not a version.", "Give one such as vllm@0.29 or lmdeploy@0.7.3.")
    return Version(match[1])
