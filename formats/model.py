"""A checkpoint in memory, whatever its layout: names and shapes now, values on demand."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import MethodType
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from gptqkit.formats.config import ModelConfig
from gptqkit.formats.dtypes import DType
from gptqkit.formats.faults import Fault
from gptqkit.formats.layer import BandReader, Groups, Layer, Spec, Strip
from gptqkit.formats.quantization_config import QuantizationConfig
from gptqkit.formats.rule import Rule
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.tensor import Tensor

if TYPE_CHECKING:
    from gptqkit.formats.layouts.base import Layout

Argument = TypeVar("Argument")
Result = TypeVar("Result")


class Place(NamedTuple):
    """Where something is stored, for messages."""

    file: str | None
    tensor: str


@dataclass(slots=True)
class Linear:
    """A quantized module. Its bias, if any, is the plain tensor `<name>.bias`."""

    name: str
    spec: Spec
    groups: Callable[[], Groups]  # reads all but the codes
    layer: Callable[[], Layer]  # reads everything. The codes are new each time, so a caller may overwrite them
    # Where "codes", "scales", "zeros" and "g_idx" are stored, if they are.
    places: Callable[[str], Place | None]
    order: int | None = None  # after a survey: a hash of g_idx if it is shuffled, to compare modules by
    strips: Callable[[], Iterator[Strip]] | None = None  # reads a large stored module piece by piece
    bands: Callable[[], BandReader] | None = None  # and any run of its inputs, where its codes are stored so

    @property
    def file(self) -> str | None:
        """The file that holds its codes."""
        place = self.places("codes")
        return place.file if place else None

    def place(self, part: str = "codes") -> Place:
        """Where a part is stored. For one that is not, the nearest thing: the codes, or else the module's name."""
        return self.places(part) or self.places("codes") or Place(None, self.name)

    def fault(
        self,
        rule: Rule,
        message: str,
        part: str = "codes",
        *,
        fix: str | None = None,
        fatal: bool = False,
        config_only: bool = False,
        cause: str = "",
        data: Mapping[str, object] | None = None,
    ) -> Fault:
        """A fault placed at one of the module's stored tensors."""
        place = self.place(part)
        return Fault(rule, message, place.file, place.tensor, fix, fatal, config_only, cause, data or {})

    def measured(self, spec: Spec, order: int | None) -> "Linear":
        """The same module, with what a survey found in place of the config's claims."""
        if spec == self.spec and order == self.order:
            return self
        return Linear(self.name, spec, self.groups, self.layer, self.places, order, self.strips, self.bands)

    def derive(self, spec: Spec, layer: Callable[[], Layer], name: str | None = None) -> "Linear":
        """A module computed from this one."""

        def groups() -> Groups:
            whole = layer()
            return Groups(whole.scales, whole.zeros, whole.g_idx)

        if not spec.act_order:
            order = None
        elif spec.group_size == self.spec.group_size:
            order = self.order
        else:
            # Modules that shared a g_idx still do, if their groups were split alike.
            order = hash((self.order, self.spec.group_size))
        return Linear(name or self.name, spec, groups, layer, self.places, order)


def bound(function: Callable[[Argument], Result], argument: Argument) -> Callable[[], Result]:
    """As `functools.partial`, in a quarter of the memory. It is for what each of a model's modules holds."""
    return MethodType(function, argument)


@dataclass
class Model:
    """A whole checkpoint: its packed modules, its other tensors, its configs, and the faults met in opening it."""

    folder: Folder
    layout: "Layout"
    config: ModelConfig
    quantization: QuantizationConfig
    linears: dict[str, Linear] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)  # those that belong to no packed module
    faults: list[Fault] = field(default_factory=list)
    weight_files: dict[str, dict[str, str]] = field(default_factory=dict)  # each with its metadata
    zero_rule: str | None = None  # how v1 zero points are read; None if nothing says
    unreadable: set[str] = field(default_factory=set)  # modules that are present but have a fatal fault
    complete: bool = True  # every weights file could be read

    @property
    def dtype(self) -> DType:
        """The float type that the config asks engines to compute in."""
        return self.config.dtype

    @property
    def model_type(self) -> str:
        return self.config.model_type

    @property
    def decoder_type(self) -> str:
        """The model_type of the text decoder, whose family names its modules."""
        return self.config.decoder_family.model_type

    @property
    def weight_bytes(self) -> int:
        """The size of the weights files."""
        return sum(self.folder.files[name].size for name in self.weight_files)

    def module(self, name: str) -> Linear | Tensor | None:
        """A module's weight, packed or not."""
        return self.linears.get(name) or self.tensors.get(f"{name}.weight")
