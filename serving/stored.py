"""Read one module from the tensors that vLLM's loader handed over, with the readers that every command uses."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from gptqkit.formats.config import ModelConfig
from gptqkit.formats.dtypes import Array
from gptqkit.formats.faults import CheckpointError
from gptqkit.formats.kernels import plugin
from gptqkit.formats.layer import Groups, Layer, Spec
from gptqkit.formats.layouts import gptq, marlin, prepacked
from gptqkit.formats.layouts.codec import KernelCodec
from gptqkit.formats.layouts.registry import KERNEL_CODECS
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.quantization_config import QuantizationConfig
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.survey import survey
from gptqkit.formats.tensor import Tensor, row_ranges
from gptqkit.serving.errors import FOR_PLUGIN, Errors


@dataclass(frozen=True)
class StoredModule:
    """A whole stored module, checked. Its scales are the bits of the model's dtype, typed float16 to be moved."""

    name: str
    codec: KernelCodec | None  # None for plain GPTQ
    spec: Spec
    parts: Mapping[str, Array]
    g_idx: Array
    layer: Callable[[], Layer]


class _HeldTensor(Tensor):
    """A tensor that is in memory already."""

    def __init__(self, values: Array) -> None:
        super().__init__(values.dtype, values.shape, None)
        self._values = values

    def read(self) -> Array:
        return self._values

    def blocks(self) -> Iterator[Array]:
        return (self._values[start:stop] for start, stop in row_ranges(self.shape))


class ModuleReader:
    """Reads the modules of one checkpoint."""

    def __init__(self, quantization: QuantizationConfig, errors: Errors) -> None:
        self._quantization = quantization
        self._errors = errors
        layout = gptq.GPTQ_V2 if quantization.format == "gptq_v2" else gptq.GPTQ
        self._model = Model(Folder("", {}), layout, ModelConfig(), quantization)
        self._gptq = gptq.GptqReader(self._model, None, None)

    def read(self, name: str, codec: KernelCodec | None, parts: Mapping[str, Array]) -> StoredModule:
        """Check a module's parts against each other and the config. `codec` is None for plain GPTQ."""
        if absent := [part for part in ("codes", "scales") if part not in parts]:
            raise self._errors.damaged(name, f"The checkpoint has no {' or '.join(absent)} for this packed module.")
        with self._errors.reading():
            linear = self._describe(name, codec, {part: _HeldTensor(values) for part, values in parts.items()})
            groups = linear.groups()
        if linear.spec.act_order and "g_idx" not in parts:
            raise self._errors.damaged(f"{name}.g_idx", "`desc_act` is true, but the checkpoint lacks this tensor.")

        def layer() -> Layer:
            with self._errors.reading():
                return linear.layer()

        # A kernel's layout has the tensors that its spec calls for. Plain GPTQ may differ from its config.
        spec = linear.spec if codec else self._measured(linear, groups)
        return StoredModule(name, codec, spec, parts, groups.g_idx, layer)

    def _describe(self, name: str, codec: KernelCodec | None, stored: dict[str, Tensor]) -> Linear:
        if codec is None:
            return self._gptq.describe(name, stored, headers_only=False)
        if codec is marlin.ORIGINAL:
            return marlin.describe_original(self._model, name, stored)
        model = replace(self._model, linears={}, faults=[], unreadable=set())
        model.tensors = {f"{name}.{codec.suffixes[part]}": tensor for part, tensor in stored.items()}
        prepacked.claim(model, KERNEL_CODECS)
        if model.faults:
            raise CheckpointError(*model.faults)
        return model.linears[name]

    def _measured(self, linear: Linear, groups: Groups) -> Spec:
        """A plain GPTQ module's spec, from its values."""
        if groups.all_ones_fields and not plugin.reads_all_ones_zeros(self._quantization):
            cause = "Its stored zero points have several readings, and the config does not say which is meant."
            raise self._errors.refusal(f"{linear.name}.qzeros", cause, FOR_PLUGIN)
        spec = survey(linear.spec, groups).spec
        if not spec.full_groups:
            raise self._errors.damaged(f"{linear.name}.g_idx", "Its groups are not of one size.")
        return spec
