"""The kinds of rewrite that a conversion makes and a receipt records. docs/rewrites.md describes each."""

from enum import Enum


class RewriteKind(Enum):
    """The values are public: reports and receipts hold them."""

    ABSORB = "absorb"
    CAST = "cast"
    DROP_INERT = "drop-inert"
    FOLD = "fold"
    LEGACY_ROPE = "legacy-rope"
    MIRROR = "mirror"
    PAD = "pad"
    RELABEL = "relabel"
    RENAME = "rename"
    REQUANTIZE = "requantize"
    RESCALE = "rescale"
    SPLIT_GROUPS = "split-groups"
    STACK_EXPERTS = "stack-experts"
    STORE_DENSE = "store-dense"
    WIDEN = "widen"

    @property
    def leaves_a_trace(self) -> bool:
        """Whether the proof finds it from the tensors alone.

        The others change no weight that the proof compares, or show only as its rounding error.
        """
        return self in _TRACEABLE


# These reorder, widen or scale an MLP's hidden channels. The model stays the same, but its adapters no longer fit.
MOVES_CHANNELS = (RewriteKind.ABSORB, RewriteKind.FOLD, RewriteKind.PAD, RewriteKind.RESCALE)

_TRACEABLE = {
    RewriteKind.ABSORB,
    RewriteKind.DROP_INERT,
    RewriteKind.FOLD,
    RewriteKind.PAD,
    RewriteKind.RESCALE,
    RewriteKind.SPLIT_GROUPS,
    RewriteKind.STACK_EXPERTS,
    RewriteKind.STORE_DENSE,
    RewriteKind.WIDEN,
}
