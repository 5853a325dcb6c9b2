"""A model on its way to the output, with the record of what was done to it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from gptqkit.converter.rewrites.moves import ChannelMove
from gptqkit.formats.architectures.blueprint import Blueprint
from gptqkit.formats.architectures.table import blueprint_of
from gptqkit.formats.config import ModelConfig
from gptqkit.formats.dtypes import DType
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.rewrite_kinds import RewriteKind
from gptqkit.formats.tensor import Tensor


@dataclass(frozen=True)
class Rewrite:
    """One change that a conversion makes. `count` is how many modules or tensors it touched."""

    kind: str
    detail: str
    count: int


@dataclass(frozen=True)
class Draft:
    """A model with the rewrites that led to it. It never changes, so a planner can try many from one."""

    model: Model
    blueprint: Blueprint | None
    # How many modules or tensors each rewrite touched, by its kind and detail, in the order done.
    counts: Mapping[tuple[RewriteKind, str], int] = field(default_factory=dict)
    # The modules that were requantized. The proof measures their loss.
    lossy: frozenset[str] = frozenset()
    # The float type that was asked for. Scales take it last, so that a module stored dense is rounded only once.
    dtype: DType | None = None
    # The MLPs' hidden channels must stay as they are, so none is offered for folding or padding.
    keeps_channels: bool = False
    # What was done to the MLPs' hidden channels, in order. An adapter must undergo the same.
    moves: tuple[ChannelMove, ...] = ()

    @classmethod
    def of(cls, model: Model) -> "Draft":
        """A draft with no rewrite yet."""
        return cls(model, blueprint_of(model))

    @property
    def rewrites(self) -> tuple[Rewrite, ...]:
        """The rewrites, as reports and receipts list them."""
        return tuple(Rewrite(kind.value, detail, count) for (kind, detail), count in self.counts.items())

    @property
    def size(self) -> int:
        """The bytes of its weights, whatever the layout."""
        packed = sum(linear.spec.packed_bytes for linear in self.model.linears.values())
        return packed + sum(tensor.nbytes for tensor in self.model.tensors.values())

    def has(self, kind: RewriteKind) -> bool:
        """Whether a rewrite of this kind was done."""
        return any(done is kind for done, _ in self.counts)

    def with_weights(self, linears: dict[str, Linear], tensors: dict[str, Tensor]) -> "Draft":
        """The draft with these modules and tensors, and no others."""
        return replace(self, model=replace(self.model, linears=linears, tensors=tensors))

    def replacing(self, replacements: Mapping[str, Linear | Tensor]) -> "Draft":
        """The draft with some of its modules and tensors replaced, by name."""
        linears = dict(self.model.linears)
        tensors = dict(self.model.tensors)
        for name, replacement in replacements.items():
            if isinstance(replacement, Linear):
                linears[name] = replacement
            else:
                tensors[name] = replacement
        return self.with_weights(linears, tensors)

    def with_config(self, config: ModelConfig) -> "Draft":
        return replace(self, model=replace(self.model, config=config))

    def with_new_blueprint(self) -> "Draft":
        """Work the blueprint out again, after a change of names or sizes."""
        return replace(self, blueprint=blueprint_of(self.model))

    def moving(self, moves: Iterable[ChannelMove]) -> "Draft":
        """The draft with these moves of hidden channels on its record."""
        return replace(self, moves=(*self.moves, *moves))

    def noting(self, kind: RewriteKind, detail: str, count: int = 1) -> "Draft":
        """The draft with one more rewrite on its record, unless that touched nothing."""
        if not count:
            return self
        counts = Counter(self.counts)
        counts[kind, detail] += count
        return replace(self, counts=counts)

    def noting_each(self, kind: RewriteKind, details: Iterable[str]) -> "Draft":
        """As `noting`, given one detail for each module or tensor that was touched."""
        draft = self
        for detail, count in Counter(details).items():
            draft = draft.noting(kind, detail, count)
        return draft
