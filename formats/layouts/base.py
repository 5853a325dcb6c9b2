"""A layout is a whole checkpoint's form: a codec for each module, tensor names and a config."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache, partial
from typing import NamedTuple

from gptqkit.formats.config import CONFIG
from gptqkit.formats.containers.json_file import Json, dump
from gptqkit.formats.dtypes import Array
from gptqkit.formats.faults import CONFIG_INVALID, LIMIT_EXCEEDED, CheckpointError, Fault
from gptqkit.formats.kernels.reasons import Reason
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.codec import Codec, Outline
from gptqkit.formats.layouts.rules import MISSING_TENSOR
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.tensor import Tensor


class Job(NamedTuple):
    """Output tensors that are made together. `produce` yields each one's blocks in order."""

    outline: Outline
    produce: Callable[[], Iterator[tuple[str, Array]]]
    holds: tuple[str, ...]  # the model's modules and tensors that can be read back once it is done


@dataclass
class Encoding:
    jobs: list[Job]
    documents: dict[str, bytes]
    loaded_by: list[str]
    warnings: list[Fault] = field(default_factory=list)
    raw_folder: str | None = None  # write one headerless file per tensor here, in place of safetensors


class QuantMethod(Enum):
    """The `quant_method` by which loaders choose their code for a layout."""

    GPTQ = "gptq"
    AWQ = "awq"
    COMPRESSED_TENSORS = "compressed-tensors"
    MARLIN = "marlin"  # the first Marlin format, `B` and `s`
    GPTQKIT = "gptqkit"
    NONE = None


class Layout(ABC):
    name: str
    method = QuantMethod.NONE
    is_packed = True  # it holds packed modules, and not floats alone
    is_workspace = False  # an engine's own folder: fused, split for one TP size, in float16, under the engine's names
    zero_format: str | None = None  # "v1" or "v2", for plain GPTQ
    uniform = False  # one bit width and group size for the whole model
    dense_head = False  # the head and any router cannot be packed

    @property
    def is_gptq(self) -> bool:
        """Whether it is plain GPTQ, v1 or v2."""
        return self.method is QuantMethod.GPTQ

    @abstractmethod
    def codec(self, module: str, spec: Spec) -> Codec: ...

    def module_refusals(self, module: str, spec: Spec) -> list[Reason]:
        return refusals_of(self.codec(module, spec), spec)

    def model_refusals(self, model: Model, tp: int) -> list[Fault]:
        """Reasons that concern more than one module."""
        return []

    @abstractmethod
    def quantization_config(self, model: Model) -> Json:
        """The output's `quantization_config`."""

    @abstractmethod
    def loaded_by(self, model: Model) -> list[str]: ...

    def warnings(self, model: Model) -> list[Fault]:
        return []

    def encode(self, model: Model, tp: int) -> Encoding:
        jobs = [pack_job(linear, self.codec(name, linear.spec)) for name, linear in model.linears.items()]
        jobs += [copy_job(name, tensor) for name, tensor in model.tensors.items()]
        return Encoding(jobs, self.documents(model), self.loaded_by(model), self.warnings(model))

    def documents(self, model: Model) -> dict[str, bytes]:
        label = self.quantization_config(model)
        documents = {CONFIG: dump(model.config.to_json(label))}
        if label.get("quant_method") == "gptq":
            documents["quantize_config.json"] = dump(label)
        return documents


@lru_cache(maxsize=4096)
def refusals_of(codec: Codec, spec: Spec) -> list[Reason]:
    return codec.refusals(spec)


@lru_cache(maxsize=4096)
def outline_of(codec: Codec, spec: Spec) -> Outline:
    """Thousands of experts share a few specs."""
    return codec.outline(spec)


def pack_job(linear: Linear, codec: Codec) -> Job:
    def produce() -> Iterator[tuple[str, Array]]:
        for part, values in codec.pack(linear.layer(), linear.spec).items():
            yield f"{linear.name}.{codec.suffixes[part]}", values

    outline = {f"{linear.name}.{codec.suffixes[part]}": form for part, form in outline_of(codec, linear.spec).items()}
    return Job(outline, produce, (linear.name,))


def copy_job(name: str, tensor: Tensor) -> Job:
    return Job({name: (tensor.dtype, tensor.shape)}, partial(_named_blocks, name, tensor), (name,))


def _named_blocks(name: str, tensor: Tensor) -> Iterator[tuple[str, Array]]:
    return ((name, block) for block in tensor.blocks())


def claim_modules(
    model: Model,
    suffixes: Mapping[str, str],
    describe: Callable[[str, dict[str, Tensor]], Linear],
    telling: tuple[str, ...] = ("codes", "zeros", "g_idx"),
) -> None:
    """Move each packed module's tensors out of `model.tensors`, and add the module or its faults.

    Any of the `telling` parts marks a module as packed. Ordinary modules may have a tensor called "scales".
    """
    parts = {suffix: part for part, suffix in suffixes.items()}
    modules: dict[str, dict[str, Tensor]] = {}
    for name, tensor in model.tensors.items():
        module, _, suffix = name.rpartition(".")
        if suffix in parts and module:
            modules.setdefault(module, {})[parts[suffix]] = tensor
    for module, stored in modules.items():
        if stored.keys().isdisjoint(telling):
            continue
        for part in stored:
            del model.tensors[f"{module}.{suffixes[part]}"]
        try:
            absent = [suffixes[part] for part in ("codes", "scales") if part not in stored]
            if absent:
                file, message = next(iter(stored.values())).file, "The packed module lacks this tensor."
                raise CheckpointError(
                    *(Fault(MISSING_TENSOR, message, file, f"{module}.{s}", fatal=True) for s in absent)
                )
            model.linears[module] = describe(module, stored)
        except CheckpointError as error:
            if error.faults[0].rule in (LIMIT_EXCEEDED, CONFIG_INVALID):
                raise
            model.unreadable.add(module)
            # With a shard unread, absent tensors are that fault's echo.
            model.faults += [fault for fault in error.faults if model.complete or fault.rule != MISSING_TENSOR]
