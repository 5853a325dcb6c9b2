"""Put a conversion's moves of hidden channels on the output's record, and warn of them."""

import hashlib
from collections.abc import Collection, Sequence

import numpy as np

from gptqkit.converter.rewrites.moves import ChannelMove, Rearrangement
from gptqkit.formats.adapters.files import CARRIED_FOLDER
from gptqkit.formats.adapters.history import Step, kinds_of
from gptqkit.formats.adapters.sites import Sites
from gptqkit.formats.architectures import roles
from gptqkit.formats.dtypes import FLOAT64
from gptqkit.formats.faults import Fault
from gptqkit.formats.model import Model
from gptqkit.validators.rules.side_files import CHANNELS_MOVED

_DIGEST_DIGITS = 32


def steps_of(moves: Sequence[ChannelMove], source: Model, dry_run: bool) -> tuple[Step, ...]:
    """A step for each kind of move, in the order done. A dry run reads no values, so its digests only hold a place."""
    if not moves:
        return ()
    sites = Sites(source)
    every_mlp = {mlp for site in sites for mlp in site.mlps}
    steps = []
    for kind in dict.fromkeys(move.kind for move in moves):
        by_mlp = {sites.key(move.down): move for move in moves if move.kind is kind}
        digest = _digest({} if dry_run else by_mlp)
        steps.append(Step(kind, _in_brief(by_mlp, every_mlp), digest))
    return tuple(steps)


def _digest(by_mlp: dict[str, ChannelMove]) -> str:
    """The same for two conversions only if they move every channel alike."""
    digest = hashlib.sha256()
    for mlp, move in sorted(by_mlp.items()):
        values = move.channels() if isinstance(move, Rearrangement) else move.factors
        digest.update(mlp.encode(errors="replace"))
        digest.update(np.asarray(values, FLOAT64).tobytes())
    return digest.hexdigest()[:_DIGEST_DIGITS]


def _in_brief(changed: Collection[str], every_mlp: Collection[str]) -> tuple[str, ...]:
    """The names, with one wildcard for all those that differ only in their numbers, if none such was left out."""
    left_out = {roles.wildcard(mlp) for mlp in every_mlp if mlp not in changed}
    names = (mlp if roles.wildcard(mlp) in left_out else roles.wildcard(mlp) for mlp in changed)
    return tuple(dict.fromkeys(names))


def warn_of(steps: Sequence[Step], carries_one: bool) -> list[Fault]:
    """The warning that the source's adapters do not fit the output, if they do not."""
    if not steps:
        return []
    kinds = kinds_of(steps)
    message = (
        f"This conversion changes the MLPs' hidden channels ({', '.join(kinds)}). The model's answers stay the same,"
        " but a LoRA adapter that was trained on the source's MLPs does not fit the output."
    )
    fix = None
    if carries_one:
        fix = (
            f"Serve the copy in the output's folder `{CARRIED_FOLDER}`, and not the original. Any other adapter needs"
            " a conversion with --adapter too, or one with --keep-channels."
        )
    return [Fault(CHANNELS_MOVED, message, fix=fix, cause="channels moved", data={"rewrites": kinds})]
