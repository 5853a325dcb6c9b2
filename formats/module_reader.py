"""Describe packed modules one at a time, for an engine that hands over tensors and no folder."""

from collections.abc import Mapping
from typing import NamedTuple

from gptqkit.formats.layouts import gptq, gptq_zeros, marlin, prepacked
from gptqkit.formats.layouts.base import QuantMethod
from gptqkit.formats.layouts.codec import KernelCodec
from gptqkit.formats.layouts.dialects import declared_format
from gptqkit.formats.layouts.registry import KERNEL_CODECS
from gptqkit.formats.layouts.stored import StoredModule
from gptqkit.formats.model import Linear
from gptqkit.formats.quantization_config import QuantizationConfig
from gptqkit.formats.tensor import Tensor


class Described(NamedTuple):
    """A module, with the kernel's codec that it is stored in. That is None for plain GPTQ."""

    linear: Linear
    codec: KernelCodec | None


class ModuleReader:
    """Reads the modules of one checkpoint in a kernel layout, in `B` and `s`, or in plain GPTQ.

    As in `open_model`, the first GPTQ module settles whether the zero points of all are v1 or v2.
    """

    def __init__(self, quantization: QuantizationConfig) -> None:
        self._quantization = quantization
        self._zero_format: str | None = None

    def describe(self, name: str, tensors: Mapping[str, Tensor]) -> Described:
        """Check a module's tensors, given by suffix, and raise CheckpointError if they make no layer."""
        quantization = self._quantization
        if quantization.method == QuantMethod.GPTQKIT.value:
            prepacked.check_version(quantization.settings, quantization.file)
            table = prepacked.ModulesTable(quantization, KERNEL_CODECS)
            codec = table.codec_of(name)
            module = _module(name, tensors, codec.suffixes)
            return Described(table.describe(module), codec)
        if marlin.ORIGINAL.suffixes["codes"] in tensors:
            module = _module(name, tensors, marlin.ORIGINAL.suffixes)
            return Described(marlin.describe(module, quantization), marlin.ORIGINAL)
        return Described(self._describe_gptq(_module(name, tensors, gptq.SUFFIXES)), None)

    def _describe_gptq(self, module: StoredModule) -> Linear:
        if self._zero_format is None:
            stated = "v2" if declared_format(self._quantization).format == gptq.GPTQ_V2.checkpoint_format else "v1"
            spec = gptq.declared_spec(module, self._quantization)
            self._zero_format = gptq_zeros.shown_format(module, spec, stated)
        return gptq.describe(module, gptq_zeros.ZeroReadings(self._quantization, self._zero_format), self._quantization)


def _module(name: str, tensors: Mapping[str, Tensor], suffixes: Mapping[str, str]) -> StoredModule:
    """The module that those of the tensors with these suffixes make. It must have codes and scales."""
    parts = {part: tensors[suffix] for part, suffix in suffixes.items() if suffix in tensors}
    module = StoredModule(name, parts, suffixes)
    module.require_codes_and_scales()
    return module
