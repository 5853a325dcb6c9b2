"""What vLLM's readers of the different labels have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import ClassVar, TypeVar

from gptqkit.formats.config import CONFIG
from gptqkit.formats.model import Model
from gptqkit.formats.quantization_config import QuantizationConfig
from gptqkit.formats.quantization_keys import normalise
from gptqkit.formats.quantization_schemes import Scheme
from gptqkit.validators.engines.objections import Objection
from gptqkit.validators.engines.target import Target
from gptqkit.validators.engines.vllm.names import BuiltLayer, VllmNames

Answer = TypeVar("Answer")


class UnbuildableError(Exception):
    """vLLM raises an error as it applies the label to a layer. The message is a clause that says why."""


class Label(ABC):
    """The settings in config.json, as one release reads them for one architecture. It reads no other copy."""

    source: ClassVar[str]  # vLLM's file

    def __init__(self, model: Model, target: Target, names: VllmNames) -> None:
        self.model = model
        self.names = names
        self.since = target.since
        self.written = model.quantization.copies.get(CONFIG, {})
        self.quantization = QuantizationConfig(normalise(self.written, CONFIG), {CONFIG: self.written})
        self.settings = self.quantization.settings

    @abstractmethod
    def scheme(self, layer: BuiltLayer) -> Scheme | None:
        """The settings with which it builds the layer, or None if it builds it dense. Raises UnbuildableError."""

    def check_settings(self) -> Iterator[Objection]:
        """Refuse what it rejects as it parses the label, whether or not any layer is concerned."""
        yield from ()

    @property
    def has_headers(self) -> bool:
        """Whether it can learn the tensors' names before it builds the model, which it does from safetensors alone."""
        return any(name.endswith(".safetensors") for name in self.model.weight_files)


def agreed(answers: Iterable[Answer]) -> Answer:
    """The one answer that a label gives for all the parts of a layer. Raises UnbuildableError if they differ."""
    first, *others = answers
    if any(other != first for other in others):
        raise UnbuildableError("vLLM joins modules into one layer, but the config gives them different settings")
    return first
