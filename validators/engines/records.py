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
class Memory:
    """What one rank holds, worked out from the headers. Sizes are bytes, and contexts are tokens.

    `kv_bytes_per_token` covers every layer that caches keys and values. `windowed_bytes_per_token` is the part of it
    in the layers that see only `sliding_window` tokens. `state_bytes` is what the recurrent layers keep for one
    sequence, whatever its length. All are None where the cache is not known, and `assumptions` then says why.

    The fields from `card` to `fits_at_tp` are None unless the card is known. `fits` is about the weights alone.
    `max_context` is the longest single sequence that fits beside them, and never more than `model_max_context`.
    `fits_at_tp` is the smallest TP size, from this verdict's up, at which the weights fit and the model can be split.
    """

    weight_bytes: int
    kv_bytes_per_token: int | None = None
    windowed_bytes_per_token: int | None = None
    sliding_window: int | None = None
    state_bytes: int | None = None
    model_max_context: int | None = None
    card: str | None = None
    card_bytes: int | None = None
    overhead_bytes: int | None = None
    fits: bool | None = None
    max_context: int | None = None
    fits_at_tp: int | None = None
    assumptions: tuple[str, ...] = ()


@dataclass(frozen=True)
class Verdict:
    """What one engine does with a checkpoint.

    `version_from` is "named", "installed" or "newest known".

    `evidence` is the best source that decided whether it loads: "engine", "table" or "source".

    `remedies` holds the conversions that would cure a refusal or a misreading, each found by planning it.

    `memory` is None only if some of the weights could not be read.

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
    memory: Memory | None = None
