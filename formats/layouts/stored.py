"""A packed module as it lies in a checkpoint: its tensors, gathered by name and not yet checked."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from gptqkit.formats.faults import CheckpointError, Fault
from gptqkit.formats.layouts.rules import MISSING_TENSOR, PACKING_MISMATCH
from gptqkit.formats.model import Place
from gptqkit.formats.rule import Rule
from gptqkit.formats.tensor import Tensor


class StoredModule(NamedTuple):
    """A module's tensors by part, such as "codes" and "scales"."""

    name: str
    parts: Mapping[str, Tensor]
    suffixes: Mapping[str, str]  # each part's tensor name, after the module's

    def place(self, part: str) -> Place:
        """Where a part is stored. An absent one is placed in the file of the module's first tensor."""
        tensor = self.parts.get(part) or next(iter(self.parts.values()), None)
        return Place(tensor.file if tensor else None, f"{self.name}.{self.suffixes[part]}")

    def fault(
        self,
        rule: Rule,
        part: str,
        message: str,
        cause: str,
        fix: str | None = None,
        data: Mapping[str, object] | None = None,
    ) -> Fault:
        """A fault at one part, which makes the module unreadable."""
        place = self.place(part)
        return Fault(rule, message, place.file, place.tensor, fix, fatal=True, cause=cause, data=data or {})

    def lacks(self, part: str) -> Fault:
        return self.fault(MISSING_TENSOR, part, "The packed module lacks this tensor.", "part of a packed module")

    def misshapen(self, part: str, message: str, cause: str) -> CheckpointError:
        """The error for a part whose shape or dtype no layer could have."""
        data = {"shape": list(self.parts[part].shape)}
        return CheckpointError(self.fault(PACKING_MISMATCH, part, message, cause, data=data))

    def require_codes_and_scales(self) -> None:
        """Raise unless it has the two parts that every layout has."""
        if "codes" not in self.parts or "scales" not in self.parts:
            raise CheckpointError(*(self.lacks(part) for part in ("codes", "scales") if part not in self.parts))


class Claimed(NamedTuple):
    """A checkpoint's tensors, sorted into packed modules and the rest."""

    modules: list[StoredModule]
    rest: dict[str, Tensor]


def claim_modules(tensors: Mapping[str, Tensor], suffixes: Mapping[str, str], telling: Collection[str]) -> Claimed:
    """Gather the tensors of every module that has one of the `telling` parts.

    Not every part tells: an ordinary module may have a tensor called "scales".
    """
    part_of = {suffix: part for part, suffix in suffixes.items()}
    candidates: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        module, _, suffix = name.rpartition(".")
        if suffix in part_of and module:
            candidates.setdefault(module, {})[part_of[suffix]] = tensor
    modules = []
    rest = dict(tensors)
    for module, parts in candidates.items():
        if parts.keys().isdisjoint(telling):
            continue
        modules.append(StoredModule(module, parts, suffixes))
        for part in parts:
            del rest[f"{module}.{suffixes[part]}"]
    return Claimed(modules, rest)
