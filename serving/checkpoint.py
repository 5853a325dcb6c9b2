"""The checkpoint as vLLM presents it: a config now, and each module's tensors later, under vLLM's names."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gptqkit.formats.architectures import roles
from gptqkit.formats.config import CONFIG, ModelConfig
from gptqkit.formats.config_files import complete_label
from gptqkit.formats.containers.json_file import Json, as_object
from gptqkit.formats.containers.weight_files import Weights
from gptqkit.formats.dtypes import FLOAT16, Array
from gptqkit.formats.faults import CheckpointError
from gptqkit.formats.layer import Groups, Layer, Spec, in_order, is_shuffled
from gptqkit.formats.layouts import gptq, marlin, prepacked
from gptqkit.formats.layouts.codec import KernelCodec
from gptqkit.formats.layouts.registry import KERNEL_CODECS
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.quantization_config import QuantizationConfig, normalise, stated_format
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.tensor import Tensor, row_ranges
from gptqkit.serving.compatibility import LoadError

SECOND_COPY = "quantize_config.json"
# Stands in for a table's `*` while a name passes through renaming rules that expect digits.
_ANY_NUMBER = "987654321"


class Declared(NamedTuple):
    """What the config says of a module. `codec` is None for plain GPTQ."""

    codec: KernelCodec | None
    bits: int
    group_size: int
    symmetric: bool


@dataclass(frozen=True)
class Module:
    """A whole stored module, checked. Its scales are the bits of the model's dtype, typed float16 to be moved."""

    name: str
    codec: KernelCodec | None
    spec: Spec
    parts: Mapping[str, Array]
    g_idx: Array
    layer: Callable[[], Layer]


class _Held(Tensor):
    def __init__(self, values: Array) -> None:
        super().__init__(values.dtype, values.shape, None)
        self._values = values

    def read(self) -> Array:
        return self._values

    def blocks(self) -> Iterator[Array]:
        return (self._values[start:stop] for start, stop in row_ranges(self.shape))


class Checkpoint:
    def __init__(self, settings: Json) -> None:
        self.path, self.model_type = "SRC", ""
        self._is_packed: dict[str, bool] = {}  # by module, from the safetensors headers if there are any
        self._packed_kinds: set[str] = set()
        self._adopt(settings)

    def _adopt(self, settings: Json) -> None:
        with self._reading():
            label = QuantizationConfig(normalise(settings, CONFIG), {CONFIG: settings})
            complete_label(label, Weights(), headers_only=True)
            self.has_table = label.method == prepacked.METHOD
            if self.has_table:
                prepacked.check_version(label.settings, CONFIG)
        self._model = Model(
            Folder("", {}), gptq.GPTQ_V2 if label.format == "gptq_v2" else gptq.GPTQ, ModelConfig(), label
        )
        self._reader = gptq.GptqReader(self._model, None, None)
        self._label = label

    def locate(self, path: str, model_type: str, tensors: Iterable[str], second_copy: Json) -> None:
        """`second_copy` is the settings in quantize_config.json, which may say more than config.json does."""
        self.path, self.model_type = path, model_type
        if second_copy:
            self._merge(second_copy)
        for module, _, suffix in (name.rpartition(".") for name in tensors):
            if suffix in ("weight", "qweight", "B"):
                self._is_packed[module] = suffix != "weight"
        self.rename(self.standard_name)

    def _merge(self, second_copy: Json) -> None:
        with self._reading():
            other, own = normalise(second_copy, SECOND_COPY), self._label.settings
        in_v2 = {stated_format(settings) == "gptq_v2" for settings in (own, other)}
        # A symmetric layer's stored zero points show their format. Nothing shows an asymmetric one's.
        if len(in_v2) > 1 and not all(settings.get("sym", True) for settings in (own, other)):
            raise self.damaged(SECOND_COPY, f"It and {CONFIG} disagree on whether the zero points are v1 or v2.")
        self._adopt(other | own)

    def standard_name(self, tensor: str) -> str:
        return roles.standard_name(self.model_type, tensor)

    def rename(self, new_name: Callable[[str], str | None]) -> None:
        """Follow a rule that renames tensors."""

        def renamed(module: str) -> str:
            tensor = new_name(module.replace("*", _ANY_NUMBER) + ".weight")
            return tensor.removesuffix(".weight").replace(_ANY_NUMBER, "*") if tensor else module

        self._is_packed = {renamed(module): packed for module, packed in self._is_packed.items()}
        self._packed_kinds = {roles.wildcard(module) for module, packed in self._is_packed.items() if packed}
        table = as_object(self._label.settings.get("modules"))
        self._label.settings["modules"] = {renamed(module): entry for module, entry in table.items()}

    def stored_name(self, module: str) -> str | None:
        """None if the module is dense. vLLM's name may have a leading part that the stored one lacks."""
        if not self.has_table and not self._packed_kinds:
            label = self._label
            if roles.is_head(module):
                return module if label.settings.get("lm_head") else None
            with self._reading():
                dense = roles.is_router(module) or label.scheme(module) is None or label.listed(module) is False
            return None if dense else module
        table = self._label.settings["modules"]
        names = [module.split(".", dropped)[-1] for dropped in range(module.count(".") + 1)]
        for name in names:
            if name in self._is_packed:
                return name if self._is_packed[name] else None
            if name in table or roles.wildcard(name) in table:
                return name if prepacked.entry_for(self._label.settings, name) else None
        # Taken for dense, a module that is missing altogether would run on uninitialised memory.
        return next((name for name in names if roles.wildcard(name) in self._packed_kinds), None)

    def declared(self, module: str) -> Declared:
        if not self.has_table:
            with self._reading():
                scheme = self._label.scheme(module) or self._label.base
            return Declared(None, scheme.bits or 4, scheme.group_size or -1, scheme.sym is not False)
        entry = prepacked.entry_for(self._label.settings, self.stored_name(module) or module) or {}
        codec, bits, size = KERNEL_CODECS.get(str(entry.get("codec"))), entry.get("bits"), entry.get("group_size")
        if codec is None or not isinstance(bits, int) or not isinstance(size, int):
            raise self.damaged(module, f"`modules` in {CONFIG} has no valid entry for it.")
        return Declared(codec, bits, size, bool(entry.get("sym")))

    def suffixes(self, module: str) -> dict[str, str]:
        """The part that each of the module's possible tensor names holds."""
        codec = self.declared(module).codec
        forms: list[Mapping[str, str]] = [codec.suffixes] if codec else [gptq.SUFFIXES]
        if "marlin" in (self._label.method, self._label.format) and not codec:
            forms.append(marlin.ORIGINAL.suffixes)
        return {suffix: part for form in forms for part, suffix in form.items()}

    def is_complete(self, module: str, tensors: Mapping[str, Array]) -> bool:
        """Whether no more of the module's tensors can come."""
        if not self.has_table:
            return len(tensors) == (2 if "B" in tensors else 4)
        codec, _, _, symmetric = self.declared(module)
        entry = prepacked.entry_for(self._label.settings, self.stored_name(module) or module) or {}
        # The sizes do not decide which parts there are.
        spec = Spec(4, 128, 128, -1, FLOAT16, symmetric, bool(entry.get("act_order")))
        return codec is not None and len(tensors) >= len(codec.outline(spec))

    def read(self, module: str, tensors: Mapping[str, Array]) -> Module:
        """`tensors` go by suffix."""
        name, codec = self.stored_name(module) or module, self.declared(module).codec
        suffixes = self.suffixes(module)
        parts = {suffixes[suffix]: values for suffix, values in tensors.items()}
        if absent := [part for part in ("codes", "scales") if part not in parts]:
            raise self.damaged(name, f"The checkpoint has no {' or '.join(absent)} for this packed module.")
        stored: dict[str, Tensor] = {part: _Held(values) for part, values in parts.items()}
        with self._reading():
            if codec:
                linear = self._from_table(name, {suffix: stored[suffixes[suffix]] for suffix in tensors})
            elif "B" in tensors:
                codec, linear = marlin.ORIGINAL, marlin.describe_original(self._model, name, stored)
            else:
                linear = self._reader.describe(name, stored, headers_only=False)
            groups = linear.groups()
        if linear.spec.act_order and "g_idx" not in parts:
            raise self.damaged(f"{name}.g_idx", "`desc_act` is true, but the checkpoint lacks this tensor.")

        def layer() -> Layer:
            with self._reading():
                return linear.layer()

        spec = linear.spec if codec else self._surveyed(linear, groups)
        return Module(name, codec, spec, parts, groups.g_idx, layer)

    def _from_table(self, name: str, tensors: Mapping[str, Tensor]) -> Linear:
        model = replace(self._model, linears={}, faults=[], unreadable=set())
        model.tensors = {f"{name}.{suffix}": tensor for suffix, tensor in tensors.items()}
        prepacked.claim(model, KERNEL_CODECS)
        if model.faults:
            raise CheckpointError(*model.faults)
        return model.linears[name]

    def _surveyed(self, linear: Linear, groups: Groups) -> Spec:
        """A plain module's spec, from its values."""
        spec, g_idx = linear.spec, groups.g_idx
        if groups.all_ones_fields and self._label.producer.name not in ("gptqmodel", "auto-round"):
            cause = "Its stored zero points have several readings, and the config does not say which is meant."
            raise self.refusal(f"{linear.name}.qzeros", cause, "--for vllm+gptqkit")
        size = spec.group_size if spec.groups == 1 else int(np.count_nonzero(g_idx == 0))
        whole = size and spec._replace(group_size=size).groups == spec.groups
        if not whole or not np.array_equal(np.sort(g_idx), in_order(spec.inputs, size)):
            raise self.damaged(f"{linear.name}.g_idx", "Its groups are not of one size.")
        return spec._replace(group_size=size, symmetric=groups.zeros is None, act_order=is_shuffled(g_idx))

    def command(self, verb: str, arguments: str = "") -> str:
        return f"`gptqkit {verb} {shlex.quote(self.path)} {arguments}".rstrip() + "`"

    def refusal(self, place: str, cause: str, *ways: str) -> LoadError:
        """Each of `ways` is the flags of a conversion that helps."""
        commands = " or ".join(self.command("convert", f"DST {flags}") for flags in ways)
        return LoadError(f"gptqkit: {place}: {cause} Run {commands}, and serve DST.")

    def damaged(self, place: str, cause: str) -> LoadError:
        return LoadError(f"gptqkit: {place}: {cause} Run {self.command('validate')} for the whole diagnosis.")

    def disagreement(self, module: str, other: str, tp_flag: str) -> LoadError:
        cause = (
            f"Its g_idx differs from that of {other}, and vLLM joins the two into a layer with one input order."
            f" First see whether {self.command('validate')} calls that damage."
        )
        return self.refusal(module, cause, f"--for vllm --act-order dense --ignore g-idx-invalid{tp_flag}")

    def surplus(self, tensor: str) -> LoadError:
        return self.damaged(tensor, "The checkpoint has this tensor twice, or its config gives it no place.")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            fault = error.faults[0]
            cause = f"{fault.message} {fault.fix}" if fault.fix else fault.message
            raise self.damaged(fault.tensor or fault.file or CONFIG, cause) from None
