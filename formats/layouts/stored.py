"""A packed module as it lies in a checkpoint: its tensors, gathered by name and not yet checked."""

from collections.abc import Callable, Collection, Hashable, Mapping
from functools import wraps
from typing import NamedTuple, TypeVar

from gptqkit.formats.faults import CheckpointError, Fault
from gptqkit.formats.layouts.rules import MISSING_TENSOR, PACKING_MISMATCH
from gptqkit.formats.model import Place
from gptqkit.formats.rule import Rule
from gptqkit.formats.tensor import Tensor

Setting = TypeVar("Setting", bound=Hashable)
Result = TypeVar("Result")

_MOST_FORMS_REMEMBERED = 4096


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


def once_for_each_form(
    work_out: Callable[[StoredModule, Setting], Result],
) -> Callable[[StoredModule, Setting], Result]:
    """Remember the results of a function that looks only at a module's dtypes and shapes, and at one setting.

    Thousands of experts have a few forms. An error names its module, so it is not remembered.
    """
    known: dict[Hashable, Result] = {}

    @wraps(work_out)
    def remembering(module: StoredModule, setting: Setting) -> Result:
        form = (setting, *[(part, tensor.dtype, tensor.shape) for part, tensor in module.parts.items()])
        try:
            return known[form]
        except KeyError:
            pass
        result = work_out(module, setting)
        if len(known) < _MOST_FORMS_REMEMBERED:
            known[form] = result
        return result

    return remembering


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
    rest = {}
    for name, tensor in tensors.items():
        module, _, suffix = name.rpartition(".")
        if suffix not in part_of or not module:
            rest[name] = tensor
        elif module in candidates:
            candidates[module][part_of[suffix]] = tensor
        else:
            candidates[module] = {part_of[suffix]: tensor}
    modules = []
    for module, parts in candidates.items():
        if parts.keys().isdisjoint(telling):
            rest |= {f"{module}.{suffixes[part]}": tensor for part, tensor in parts.items()}
        else:
            modules.append(StoredModule(module, parts, suffixes))
    if len(modules) < len(candidates):
        rest = {name: tensor for name, tensor in tensors.items() if name in rest}  # in their stored order again
    return Claimed(modules, rest)
