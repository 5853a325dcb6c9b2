"""Read one module from the tensors that vLLM's loader handed over, with the readers that every command uses."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from gptqkit.formats.dtypes import Array
from gptqkit.formats.kernels import plugin
from gptqkit.formats.layer import Groups, Layer, Spec
from gptqkit.formats.layouts.codec import KernelCodec
from gptqkit.formats.model import Linear
from gptqkit.formats.module_reader import ModuleReader
from gptqkit.formats.quantization_config import QuantizationConfig
from gptqkit.formats.survey import survey
from gptqkit.formats.tensor import Tensor, row_ranges
from gptqkit.serving.errors import FOR_PLUGIN, Errors


@dataclass(frozen=True)
class LoadedModule:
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


class ModuleLoader:
    """Loads the modules of one checkpoint."""

    def __init__(self, quantization: QuantizationConfig) -> None:
        self._quantization = quantization
        self._reader = ModuleReader(quantization)

    def load(self, name: str, tensors: Mapping[str, Array], part_of: Mapping[str, str], errors: Errors) -> LoadedModule:
        """Check a module's tensors against each other and the config. Both mappings go by suffix."""
        parts = {part_of[suffix]: values for suffix, values in tensors.items()}
        if absent := [part for part in ("codes", "scales") if part not in parts]:
            raise errors.damaged(name, f"The checkpoint has no {' or '.join(absent)} for this packed module.")
        held = {suffix: _HeldTensor(values) for suffix, values in tensors.items()}
        with errors.reading():
            linear, codec = self._reader.describe(name, held)
            groups = linear.groups()

        def layer() -> Layer:
            with errors.reading():
                return linear.layer()

        # A kernel's layout has the tensors that its spec calls for. Plain GPTQ may differ from its config.
        spec = linear.spec if codec else self._measured(linear, groups, errors)
        return LoadedModule(name, codec, spec, parts, groups.g_idx, layer)

    def _measured(self, linear: Linear, groups: Groups, errors: Errors) -> Spec:
        """A plain GPTQ module's spec, from its values."""
        if linear.spec.act_order and linear.places("g_idx") is None:
            raise errors.damaged(f"{linear.name}.g_idx", "`desc_act` is true, but the checkpoint lacks this tensor.")
        if groups.all_ones_fields and not plugin.reads_all_ones_zeros(self._quantization):
            cause = "The stored zero points have several readings, and the config does not say which is meant."
            raise errors.refusal(f"{linear.name}.qzeros", cause, FOR_PLUGIN)
        spec = survey(linear.spec, groups).spec
        if not spec.full_groups:
            raise errors.damaged(f"{linear.name}.g_idx", "The groups are not of one size.")
        return spec
