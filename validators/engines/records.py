"""The verdict, as reports hold it."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Status: TypeAlias = Literal["served", "refused", "silently wrong", "unknown"]
# What a verdict rests on: the engine's own run, a table drawn from its source, or a fact read there by hand.
Evidence: TypeAlias = Literal["engine", "table", "source"]


@dataclass(frozen=True)
class Remedy:
    """A conversion after which an engine no longer refuses or misreads the checkpoint."""

    command: str
    choice: str | None  # the flag that picks it, where it is not the one that `--for` makes by itself
    status: Status  # the verdict on its output: "served" or "unknown"
    exactness: Literal["exact", "one rounding", "lossy"]
    layout: str
    rewrites: tuple[str, ...]
    bytes: int


@dataclass(frozen=True)
class Verdict:
    """What one engine does with a checkpoint.

    `version_from` is "named", "installed" or "newest known".

    `evidence` is the best source that decided whether it loads: "engine", "table" or "source".

    `remedies` holds the conversions that would cure a refusal or a misreading, each found by planning it.

    Only the engine itself gives `float_type`, and `draft_loads` for a model that declares draft layers.
    """

    engine: str
    version: str
    version_from: str
    gpu: str
    tp: int
    status: Status
    reason: str | None
    kernels: tuple[str, ...]
    working_tp: tuple[int, ...]
    evidence: Evidence = "source"
    expert_parallel: bool = False
    float_type: str | None = None
    draft_loads: bool | None = None
    remedies: tuple[Remedy, ...] = ()
