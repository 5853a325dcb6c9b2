"""One rank's share of one expert's projection, in the form that an expert kernel reads."""

from typing import Any, NamedTuple

import numpy as np

from gptqkit.formats.dtypes import Array
from gptqkit.formats.layer import Spec, sorting_order
from gptqkit.formats.layouts.codec import PERM, Codec, KernelCodec
from gptqkit.formats.transforms import take_outputs, widen
from gptqkit.serving import packed, unpacked
from gptqkit.serving.compatibility import LoadError
from gptqkit.serving.errors import FOR_PLUGIN, Errors, tp_flag
from gptqkit.serving.kernels import PARAMETER_NAMES
from gptqkit.serving.loaded import LoadedModule
from gptqkit.serving.notes import log_unpacking, log_widening
from gptqkit.serving.packed import Parts, Window

# vLLM's names for an expert's projections.
GATE = "w1"
UP = "w3"
DOWN = "w2"


class ExpertForm(NamedTuple):
    """What an expert kernel reads."""

    coding: Spec  # without its sizes
    gate_up_codec: Codec
    down_codec: Codec

    def codec(self, projection: str) -> Codec:
        return self.down_codec if projection == DOWN else self.gate_up_codec


class ExpertCutter:
    """Cuts this rank's share from the experts of one of vLLM's layers."""

    def __init__(self, errors: Errors, layer: Any, form: ExpertForm) -> None:
        self._errors = errors
        self._layer = layer
        self._form = form

    def stored_shape(self, projection: str) -> tuple[int, int]:
        """The inputs and outputs that a stored module must have."""
        moe = self._layer.moe_config
        channels = moe.intermediate_size_per_partition * moe.tp_size
        if projection == DOWN:
            return channels, moe.hidden_dim
        return moe.hidden_dim, channels

    def window(self, projection: str) -> Window:
        """This rank's share: all of the model's width, and its own run of the expert's channels."""
        moe = self._layer.moe_config
        width = moe.intermediate_size_per_partition
        hidden = range(moe.hidden_dim)
        channels = range(moe.tp_rank * width, (moe.tp_rank + 1) * width)
        if projection == DOWN:
            return Window(channels, hidden)
        return Window(hidden, channels)

    def check(self, module: LoadedModule, projection: str) -> None:
        """Require a module of the model's sizes, which can be split and widened to the kernel's form."""
        spec = module.spec
        inputs, outputs = self.stored_shape(projection)
        if (spec.inputs, spec.outputs) != (inputs, outputs):
            sizes = f"{spec.inputs} x {spec.outputs}, but the model needs {inputs} x {outputs}"
            raise self._errors.damaged(module.name, f"The module's inputs and outputs are {sizes}.")
        coding = self._form.coding
        groups_fit = spec.groups == 1 or (coding.group_size > 0 and spec.group_size % coding.group_size == 0)
        zeros_fit = spec.symmetric or not coding.symmetric
        codes_fit = spec.bits < coding.bits or (spec.bits == coding.bits and zeros_fit)
        if not groups_fit or not codes_fit:
            cause = "The module differs in bits, group size or symmetry from what the config gives the first expert."
            raise self._refusal(module, cause)

    def share(self, module: LoadedModule, projection: str, output_order: Array | None) -> Parts:
        """The kernel's parts for this rank, with the rows sorted and the outputs in `output_order` if one is given."""
        codec = self._form.codec(projection)
        window = self.window(projection)
        spec = self._form.coding._replace(inputs=len(window.inputs), outputs=len(window.outputs))
        if isinstance(codec, KernelCodec) and module.codec is codec:
            keeps_form = output_order is None and _is_stored_as(module, spec)
            if keeps_form and packed.can_cut(codec, module.spec, window, is_last=True):
                return packed.join(codec, spec, [packed.cut(codec, module.spec, module.parts, window)])
            log_unpacking(f"the experts' {codec.name} tensors cannot be cut or reordered as needed")
        elif module.codec:
            log_unpacking(f"no expert kernel here reads {module.codec.name} tensors")
        return self._repacked(module, codec, spec, window, output_order)

    def _repacked(
        self, module: LoadedModule, codec: Codec, spec: Spec, window: Window, output_order: Array | None
    ) -> Parts:
        layer = module.layer()
        if output_order is not None:
            layer = take_outputs(layer, output_order)
        layer = unpacked.cut(layer, window, spec.group_size)
        if layer.bits < spec.bits:
            log_widening(layer.bits, spec.bits)
            layer = widen(layer, spec.bits)
        if unpacked.has_zero_past_top(layer):
            raise self._refusal(module, f"No expert kernel can hold the module's zero point of {1 << layer.bits}.")
        # Marlin is packed here, not by vLLM, which orders the scales wrongly where a rank's width is one group.
        parts = codec.pack(layer, spec)
        return {part: values for part, values in parts.items() if part in PARAMETER_NAMES}

    def _refusal(self, module: LoadedModule, cause: str) -> LoadError:
        return self._errors.refusal(module.name, cause, FOR_PLUGIN + tp_flag(self._layer.moe_config.tp_size))


def _is_stored_as(module: LoadedModule, spec: Spec) -> bool:
    """Whether a module in a kernel's layout has this coding already, and its rows in the order that sorting gives."""
    stored = module.spec
    if (stored.bits, stored.group_size, stored.symmetric) != (spec.bits, spec.group_size, spec.symmetric):
        return False
    return not stored.act_order or np.array_equal(module.parts[PERM], sorting_order(module.g_idx))
