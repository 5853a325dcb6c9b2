"""A model on its way to the output, with the record of what was done to it."""

from collections import Counter
from dataclasses import dataclass, replace

from gptqkit.formats.architectures.table import blueprint_of
from gptqkit.formats.model import Model


@dataclass(frozen=True)
class Rewrite:
    """`count` is how many modules or tensors it touched."""

    kind: str
    detail: str
    count: int


class Draft:
    def __init__(self, model: Model) -> None:
        self.model = replace(model, linears=dict(model.linears), tensors=dict(model.tensors))
        self.lossy: set[str] = set()
        self._done: Counter[tuple[str, str]] = Counter()
        self.refresh()

    def refresh(self) -> None:
        """Call after changing names or sizes."""
        self.blueprint = blueprint_of(self.model)

    def copy(self) -> "Draft":
        other = Draft(self.model)
        other.lossy, other._done = set(self.lossy), self._done.copy()
        return other

    def note(self, kind: str, detail: str, count: int = 1) -> None:
        if count:
            self._done[kind, detail] += count

    @property
    def rewrites(self) -> tuple[Rewrite, ...]:
        return tuple(Rewrite(kind, detail, count) for (kind, detail), count in self._done.items())

    @property
    def size(self) -> int:
        packed = sum(linear.spec.packed_bytes for linear in self.model.linears.values())
        return packed + sum(tensor.nbytes for tensor in self.model.tensors.values())
