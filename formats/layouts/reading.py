"""The records by which a layout recognises and reads a checkpoint, and the loop over its modules."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from gptqkit.formats.config import ModelConfig
from gptqkit.formats.containers.weight_files import StoredWeights
from gptqkit.formats.faults import CONFIG_INVALID, LIMIT_EXCEEDED, CheckpointError, Fault
from gptqkit.formats.layouts.codec import KernelCodec
from gptqkit.formats.layouts.rules import MISSING_TENSOR
from gptqkit.formats.layouts.stored import Claimed, StoredModule
from gptqkit.formats.model import Linear
from gptqkit.formats.quantization_config import QuantizationConfig
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.tensor import Tensor
from gptqkit.formats.zero_points import ZeroRule

if TYPE_CHECKING:
    from gptqkit.formats.layouts.base import Layout

# These are faults of the config, which every other module would meet again.
_RULES_THAT_END_READING = (LIMIT_EXCEEDED, CONFIG_INVALID)


@dataclass(frozen=True)
class ReadOptions:
    """What the user says about how to read a checkpoint."""

    zero_rule: ZeroRule | None = None
    zero_format: str | None = None  # "v1" or "v2", whatever the config says
    headers_only: bool = False
    parts_beside: bool = True  # read a tower or draft layers from a file that the index does not name


class Signs(NamedTuple):
    """What a layout knows its own checkpoints by."""

    method: str | None  # the declared `quant_method`
    format: str | None  # which of that method's formats
    suffixes: set[str]  # the last word of every tensor's name
    is_bare: bool  # there is no quantization config, and no suffix that only packed modules have


@dataclass(frozen=True)
class StoredCheckpoint:
    """All that a layout is given to read."""

    folder: Folder
    config: ModelConfig
    quantization: QuantizationConfig
    weights: StoredWeights  # empty for a layout that recognised the folder, and finds its own files
    options: ReadOptions
    kernel_codecs: Mapping[str, KernelCodec]  # those that a config may name


@dataclass(frozen=True)
class Contents:
    """What a layout found in a checkpoint."""

    layout: "Layout"  # the one that the tensors are really in
    linears: dict[str, Linear]
    tensors: dict[str, Tensor]  # those that belong to no packed module
    faults: list[Fault] = field(default_factory=list)
    unreadable: set[str] = field(default_factory=set)  # modules that are present but have a fatal fault
    zero_rule: ZeroRule | None = None
    own_files: Sequence[str] = ()  # weights files that the layout found by itself


def read_modules(
    layout: "Layout", stored: StoredCheckpoint, claimed: Claimed, describe: Callable[[StoredModule], Linear]
) -> Contents:
    """Describe every claimed module. One that cannot be read leaves its faults, and the rest go on."""
    linears = {}
    faults: list[Fault] = []
    unreadable = set()
    for module in claimed.modules:
        try:
            module.require_codes_and_scales()
            linears[module.name] = describe(module)
        except CheckpointError as error:
            if error.faults[0].rule in _RULES_THAT_END_READING:
                raise CheckpointError(*faults, *error.faults) from None
            unreadable.add(module.name)
            # With a shard unread, absent tensors are that fault's echo.
            faults += [fault for fault in error.faults if stored.weights.complete or fault.rule is not MISSING_TENSOR]
    return Contents(layout, linears, claimed.rest, faults, unreadable)
