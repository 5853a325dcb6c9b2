"""What a rewrite did to an MLP's hidden channels, so that an adapter can follow it."""

from collections.abc import Callable
from typing import NamedTuple

from gptqkit.formats.dtypes import Array
from gptqkit.formats.rewrite_kinds import RewriteKind


class Rearrangement(NamedTuple):
    """A fold or a padding. New channel r is old channel `channels()[r]`, or a new one where that is -1."""

    kind: RewriteKind
    down: str  # the MLP's down projection
    width: int  # afterwards
    channels: Callable[[], Array]


class Scaling(NamedTuple):
    """A rescale or absorbed activation scales. Each channel now reaches the down projection times its factor."""

    kind: RewriteKind
    down: str
    factors: Array


ChannelMove = Rearrangement | Scaling
