"""A layout is a whole checkpoint's form: a codec for each module, tensor names and a config."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache, partial
from typing import NamedTuple

from gptqkit.formats.config import CONFIG
from gptqkit.formats.containers.json_file import Json, dump
from gptqkit.formats.dtypes import Array
from gptqkit.formats.faults import Fault
from gptqkit.formats.kernels.reasons import Reason
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.carried_keys import with_carried_keys
from gptqkit.formats.layouts.codec import Codec, KernelCodec, Outline
from gptqkit.formats.layouts.reading import Contents, Signs, StoredCheckpoint
from gptqkit.formats.model import Linear, Model, bound
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.tensor import ComputedTensor, Tensor


class Job(NamedTuple):
    """Output tensors that are made together. `produce` yields each one's blocks in order."""

    outline: Outline
    produce: Callable[[], Iterator[tuple[str, Array]]]
    holds: tuple[str, ...]  # the model's modules and tensors that can be read back once it is done
    held: int = 0  # the bytes of the packed modules that it has in memory


@dataclass
class Encoding:
    """A model as a layout will write it. No value has been computed yet."""

    jobs: list[Job]
    documents: dict[str, bytes]  # the config files, by name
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
    """One form of checkpoint. Other code asks for its traits, and never for its name."""

    name: str
    method = QuantMethod.NONE
    is_selectable = True  # `--to` takes its name
    is_packed = True  # it holds packed modules, and not floats alone
    is_workspace = False  # an engine's own folder: fused, split for one TP size, in float16, under the engine's names
    zero_format: str | None = None  # "v1" or "v2", for plain GPTQ
    uniform = False  # one bit width and group size for the whole model
    dense_head = False  # the head and any router cannot be packed
    kernel_codecs: tuple[KernelCodec, ...] = ()  # those that its config can name

    @property
    def is_gptq(self) -> bool:
        """Whether it is plain GPTQ, v1 or v2."""
        return self.method is QuantMethod.GPTQ

    # Recognising and reading

    def packed_suffixes(self) -> set[str]:
        """The suffixes of its packed codes, if no ordinary tensor could have them."""
        return {codec.suffixes["codes"] for codec in self.kernel_codecs}

    def recognises_folder(self, folder: Folder) -> bool:
        """Whether the file names alone show a checkpoint of its own. Then no weights files are looked for."""
        return False

    @abstractmethod
    def recognises(self, signs: Signs) -> bool:
        """Whether the config and the tensor names show a checkpoint of its own."""

    @abstractmethod
    def read(self, stored: StoredCheckpoint) -> Contents:
        """Describe the modules of a checkpoint that it has recognised."""

    # What it can hold

    @abstractmethod
    def codec(self, module: str, spec: Spec) -> Codec:
        """The codec that it writes this module with."""

    def module_refusals(self, module: str, spec: Spec) -> list[Reason]:
        """Every reason why it cannot hold this module."""
        return refusals_of(self.codec(module, spec), spec)

    def model_refusals(self, model: Model, tp: int) -> list[Fault]:
        """The reasons against a model that concern more than one module."""
        return []

    # Writing

    @abstractmethod
    def quantization_config(self, model: Model) -> Json:
        """The output's `quantization_config`."""

    @abstractmethod
    def loaded_by(self, model: Model) -> list[str]:
        """Sentences that tell the user what loads the output."""

    def warnings(self, model: Model) -> list[Fault]:
        """Where some version of a kernel or an engine would misread the output."""
        return []

    def encode(self, model: Model, tp: int) -> Encoding:
        """Plan the output for a model that it does not refuse."""
        jobs = [pack_job(linear, self.codec(name, linear.spec)) for name, linear in model.linears.items()]
        jobs += [copy_job(name, tensor) for name, tensor in model.tensors.items()]
        return Encoding(jobs, self.documents(model), self.loaded_by(model), self.warnings(model))

    def documents(self, model: Model) -> dict[str, bytes]:
        """The output's config files."""
        quantization = with_carried_keys(self.quantization_config(model), model)
        documents = {CONFIG: dump(model.config.to_json(quantization))}
        if quantization.get("quant_method") == QuantMethod.GPTQ.value:
            # Older GPTQ loaders read only this copy.
            documents["quantize_config.json"] = dump(quantization)
        return documents


@lru_cache(maxsize=4096)
def refusals_of(codec: Codec, spec: Spec) -> list[Reason]:
    """`codec.refusals`, remembered: thousands of experts share a few specs. Do not change the result."""
    return codec.refusals(spec)


@lru_cache(maxsize=4096)
def outline_of(codec: Codec, spec: Spec) -> Outline:
    """`codec.outline`, remembered likewise."""
    return codec.outline(spec)


def pack_job(linear: Linear, codec: Codec) -> Job:
    """The job that writes one module's tensors."""
    outline = {f"{linear.name}.{codec.suffixes[part]}": form for part, form in outline_of(codec, linear.spec).items()}
    return Job(outline, bound(_packed_blocks, (linear, codec)), (linear.name,), linear.spec.packed_bytes)


def _packed_blocks(packing: tuple[Linear, Codec]) -> Iterator[tuple[str, Array]]:
    linear, codec = packing
    for part, values in codec.pack_in_blocks(linear):
        yield f"{linear.name}.{codec.suffixes[part]}", values


def copy_job(name: str, tensor: Tensor) -> Job:
    """The job that writes a tensor as it is."""
    held = tensor.held if isinstance(tensor, ComputedTensor) else 0
    return Job({name: (tensor.dtype, tensor.shape)}, partial(_named_blocks, name, tensor), (name,), held)


def _named_blocks(name: str, tensor: Tensor) -> Iterator[tuple[str, Array]]:
    return ((name, block) for block in tensor.blocks())
