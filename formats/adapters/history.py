"""What conversions have done to a model's hidden channels, since the checkpoint that its producer saved.

Each receipt hands the whole history on, and a carried adapter holds a copy of it in its header. An adapter fits a model
only if the two agree on every step that concerns the adapter's modules.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gptqkit.formats.adapters.rules import ADAPTER_INVALID
from gptqkit.formats.adapters.sites import Role, Site
from gptqkit.formats.architectures import roles
from gptqkit.formats.containers.json_file import Json, as_object
from gptqkit.formats.faults import unreadable
from gptqkit.formats.receipt import RECEIPT, RECEIPT_MISMATCH
from gptqkit.formats.rewrite_kinds import MOVES_CHANNELS, RewriteKind

RECEIPT_KEY = "channels"
_METADATA_KEY = "gptqkit.channels"
_EVERY_MLP = "*"
# The other kinds change every module of an MLP.
_ROLES_CHANGED = {
    RewriteKind.ABSORB: (Role.DOWN,),
    RewriteKind.RESCALE: (Role.DOWN, Role.UP, Role.GATE_UP),
}


@dataclass(frozen=True)
class Step:
    """One conversion's moves of one kind."""

    kind: RewriteKind
    mlps: tuple[str, ...]  # as in `Site.mlps`, with `*` for a number where every such MLP was changed
    digest: str  # of where each channel went, or of its factor

    def concerns(self, site: Site) -> bool:
        """Whether it changed what this module's inputs or outputs mean."""
        if not changes_role(self.kind, site.role):
            return False
        return any(not self._names.isdisjoint((mlp, roles.wildcard(mlp), _EVERY_MLP)) for mlp in site.mlps)

    @cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(self.mlps)


def changes_role(kind: RewriteKind, role: Role | None) -> bool:
    """Whether a move of this kind changes the module that has this role in the MLP."""
    return role in _ROLES_CHANGED.get(kind, tuple(Role))


def kinds_of(steps: Iterable[Step]) -> list[str]:
    """The name of each kind among the steps, once."""
    return list(dict.fromkeys(step.kind.value for step in steps))


def as_entries(steps: Iterable[Step]) -> list[Json]:
    """The steps as a receipt holds them."""
    return [{"kind": step.kind.value, "mlps": list(step.mlps), "digest": step.digest} for step in steps]


def recorded_steps(receipt: Json | None) -> tuple[Step, ...]:
    """The history in a model's receipt. Raises CheckpointError if that is malformed."""
    if receipt is None:
        return ()
    if RECEIPT_KEY not in receipt:
        return _from_rewrites(receipt)
    steps = _parse(receipt[RECEIPT_KEY])
    if steps is None:
        raise unreadable(RECEIPT_MISMATCH, f"`{RECEIPT_KEY}` is malformed.", RECEIPT, cause=f"malformed {RECEIPT_KEY}")
    return steps


def _from_rewrites(receipt: Json) -> tuple[Step, ...]:
    """An older receipt names only its own conversion's kinds of rewrite, so each counts for every MLP."""
    done = [rewrite.get("kind") for rewrite in receipt["rewrites"]]
    source = str(as_object(receipt.get("source")).get("fingerprint"))
    return tuple(Step(kind, (_EVERY_MLP,), source) for kind in MOVES_CHANNELS if kind.value in done)


def mark(steps: Iterable[Step]) -> dict[str, str]:
    """The metadata of an adapter that was carried through these steps."""
    return {_METADATA_KEY: json.dumps(as_entries(steps))}


def marked_steps(metadata: Mapping[str, str]) -> tuple[Step, ...] | None:
    """The history in an adapter's header, if it has one. Raises CheckpointError if that is malformed."""
    if _METADATA_KEY not in metadata:
        return None
    try:
        steps = _parse(json.loads(metadata[_METADATA_KEY]))
    except (ValueError, RecursionError):
        steps = None
    if steps is None:
        message = f"`{_METADATA_KEY}` in the header of the adapter's weights is malformed."
        raise unreadable(ADAPTER_INVALID, message, fix="Carry the adapter again.", cause="malformed history")
    return steps


def _parse(entries: Any) -> tuple[Step, ...] | None:
    """The inverse of `as_entries`, or None for anything else."""
    if not isinstance(entries, list):
        return None
    steps = []
    for entry in map(as_object, entries):
        kind = next((kind for kind in MOVES_CHANNELS if kind.value == entry.get("kind")), None)
        if kind is None or not isinstance(entry.get("mlps"), list):
            return None
        steps.append(Step(kind, tuple(map(str, entry["mlps"])), str(entry.get("digest"))))
    return tuple(steps)
