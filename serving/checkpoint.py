"""The checkpoint as vLLM presents it: a config now, and each module's tensors later, under vLLM's names."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.tower_nesting import nested_name
from gptqkit.formats.config import CONFIG
from gptqkit.formats.config_files import completed
from gptqkit.formats.containers.json_file import Json, as_object
from gptqkit.formats.containers.weight_files import StoredWeights
from gptqkit.formats.dtypes import FLOAT16, Array
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts import gptq, marlin, prepacked
from gptqkit.formats.layouts.base import QuantMethod
from gptqkit.formats.layouts.codec import KernelCodec
from gptqkit.formats.layouts.packed_embedding import is_embedding
from gptqkit.formats.layouts.registry import KERNEL_CODECS
from gptqkit.formats.quantization_config import QuantizationConfig
from gptqkit.formats.quantization_keys import normalise, stated_format
from gptqkit.formats.quantization_unknown import find_unknown_keys
from gptqkit.serving.errors import FOR_PLUGIN, TO_DENSE, Errors
from gptqkit.serving.loaded import LoadedModule, ModuleLoader

SECOND_COPY = "quantize_config.json"
# Stands in for a table's `*` while a name passes through renaming rules that expect digits.
_ANY_NUMBER = "987654321"
_ORIGINAL_MARLIN_CODES = marlin.ORIGINAL.suffixes["codes"]
_PACKED_CODES = (gptq.SUFFIXES["codes"], _ORIGINAL_MARLIN_CODES)


class ModuleSettings(NamedTuple):
    """What the config says of a packed module."""

    codec: KernelCodec | None  # None for plain GPTQ
    bits: int
    group_size: int
    symmetric: bool


class Checkpoint:
    """Answers which modules are packed and how, and reads each once its tensors have arrived."""

    def __init__(self, settings: Json) -> None:
        self.errors = Errors()
        self.model_type = ""
        self._tower_type = ""
        self._is_packed: dict[str, bool] = {}  # by module, from the safetensors headers if there are any
        self._packed_wildcards: set[str] = set()
        self._refuse_unknown_keys(CONFIG, settings)
        self._read_settings(settings)

    # What vLLM tells it, in this order

    def _read_settings(self, settings: Json) -> None:
        with self.errors.reading():
            written = QuantizationConfig(normalise(settings, CONFIG), {CONFIG: settings})
            self._quantization = completed(written, StoredWeights(), headers_only=True)
            # Our own layouts list their modules in a table.
            self.has_table = self._quantization.method == QuantMethod.GPTQKIT.value
            if self.has_table:
                prepacked.check_version(self._quantization.settings, CONFIG)
        self._loader = ModuleLoader(self._quantization)

    def locate(
        self, path: str, model_type: str, tensors: Iterable[str], second_copy: Json, tower_type: str = ""
    ) -> None:
        """Learn where the checkpoint is and which tensors it has.

        `second_copy` is the settings in quantize_config.json, which may say more than config.json does.
        `tower_type` is the model_type of the vision tower, if there is one.
        """
        self.errors = Errors(path)
        self.model_type = model_type
        self._tower_type = tower_type
        if second_copy:
            self._refuse_unknown_keys(SECOND_COPY, second_copy)
            self._read_settings(self._merged_with(second_copy))
        for tensor in tensors:
            module, _, suffix = tensor.rpartition(".")
            if suffix == "weight" or suffix in _PACKED_CODES:
                self._is_packed[module] = suffix in _PACKED_CODES
        self.rename(self.standard_name)
        self._refuse_modules_without_a_place()

    def _refuse_modules_without_a_place(self) -> None:
        """Stop at a packed module that vLLM builds no layer for, or would not ask the plugin about."""
        in_table = [module for module, entry in self._table.items() if entry]
        for module in sorted({*self._packed_wildcards, *in_table}):
            if is_embedding(module):
                raise self.errors.refusal(module, "The plugin has no kernel for a packed embedding.", FOR_PLUGIN)
            if roles.is_unstacked_expert(self.model_type, module.replace("*", _ANY_NUMBER)):
                raise self.errors.refusal(module, "vLLM reads GPT-OSS's experts only stacked and dense.", TO_DENSE)

    def _refuse_unknown_keys(self, file: str, settings: Json) -> None:
        """The plugin applies no rotation, adapter or other key that it does not read."""
        if keys := find_unknown_keys([(file, settings)]):
            raise self.errors.unknown_keys(file, [key.name for key in keys])

    def _merged_with(self, second_copy: Json) -> Json:
        """Both copies of the settings as one, in which config.json's count first."""
        own = self._quantization.settings
        with self.errors.reading():
            other = normalise(second_copy, SECOND_COPY)
        formats_differ = (stated_format(own) == "gptq_v2") != (stated_format(other) == "gptq_v2")
        symmetric = own.get("sym", True) and other.get("sym", True)
        # A symmetric layer's stored zero points show their format. Nothing shows an asymmetric one's.
        if formats_differ and not symmetric:
            cause = f"This file and {CONFIG} disagree on whether the zero points are v1 or v2."
            raise self.errors.damaged(SECOND_COPY, cause)
        return other | own

    def standard_name(self, tensor: str) -> str:
        """A tensor's name without GPTQModel's renaming, and with the tower nested as vLLM has it."""
        return nested_name(self._tower_type, roles.standard_name(self.model_type, tensor))

    def rename(self, new_name: Callable[[str], str | None]) -> None:
        """Follow a rule that renames tensors."""

        def renamed(module: str) -> str:
            tensor = new_name(module.replace("*", _ANY_NUMBER) + ".weight")
            if not tensor:
                return module
            return tensor.removesuffix(".weight").replace(_ANY_NUMBER, "*")

        self._is_packed = {renamed(module): packed for module, packed in self._is_packed.items()}
        self._packed_wildcards = {roles.wildcard(module) for module, packed in self._is_packed.items() if packed}
        self._quantization.settings["modules"] = {renamed(module): entry for module, entry in self._table.items()}

    # What the layers ask

    @property
    def _table(self) -> Json:
        return as_object(self._quantization.settings.get("modules"))

    def _table_entry(self, module: str) -> Json:
        return prepacked.entry_for(self._quantization.settings, self.stored_name(module) or module) or {}

    def stored_name(self, module: str) -> str | None:
        """The checkpoint's name for one of vLLM's modules, or None if it is dense."""
        if not self.has_table and not self._packed_wildcards:
            return module if self._is_declared_packed(module) else None
        # vLLM's name may have a leading part that the stored one lacks.
        names = [module.split(".", dropped)[-1] for dropped in range(module.count(".") + 1)]
        table = self._table
        for name in names:
            if name in self._is_packed:
                return name if self._is_packed[name] else None
            if name in table or roles.wildcard(name) in table:
                return name if prepacked.entry_for(self._quantization.settings, name) else None
        # Taken for dense, a module that is missing altogether would run on uninitialised memory.
        return next((name for name in names if roles.wildcard(name) in self._packed_wildcards), None)

    def _is_declared_packed(self, module: str) -> bool:
        """Whether a module is packed by the config alone, for a checkpoint with no safetensors headers."""
        quantization = self._quantization
        if roles.is_head(module):
            return bool(quantization.settings.get("lm_head"))
        if roles.is_router(module):
            return False
        with self.errors.reading():
            return quantization.scheme(module) is not None and quantization.listed(module) is not False

    def settings_of(self, module: str) -> ModuleSettings:
        """What the config says of a packed module."""
        if not self.has_table:
            with self.errors.reading():
                scheme = self._quantization.scheme(module) or self._quantization.base
            return ModuleSettings(None, scheme.bits or 4, scheme.group_size or -1, scheme.sym is not False)
        entry = self._table_entry(module)
        codec = KERNEL_CODECS.get(str(entry.get("codec")))
        bits = entry.get("bits")
        group_size = entry.get("group_size")
        if codec is None or not isinstance(bits, int) or not isinstance(group_size, int):
            raise self.errors.damaged(module, f"`modules` in {CONFIG} has no valid entry for the module.")
        return ModuleSettings(codec, bits, group_size, bool(entry.get("sym")))

    def parts_by_suffix(self, module: str) -> dict[str, str]:
        """The part that each of the module's possible tensor names holds."""
        if codec := self.settings_of(module).codec:
            return _inverted(codec.suffixes)
        parts = _inverted(gptq.SUFFIXES)
        if QuantMethod.MARLIN.value in (self._quantization.method, self._quantization.format):
            parts |= _inverted(marlin.ORIGINAL.suffixes)
        return parts

    def is_complete(self, module: str, tensors: Mapping[str, Array]) -> bool:
        """Whether no more of the module's tensors can come. `tensors` go by suffix."""
        settings = self.settings_of(module) if self.has_table else None
        if settings and settings.codec:
            act_order = bool(self._table_entry(module).get("act_order"))
            # Any sizes will do: they do not decide which parts there are.
            spec = Spec(4, 128, 128, -1, FLOAT16, settings.symmetric, act_order)
            return len(tensors) >= len(settings.codec.outline(spec))
        if _ORIGINAL_MARLIN_CODES in tensors:
            return len(tensors) == len(marlin.ORIGINAL.suffixes)
        return len(tensors) == len(gptq.SUFFIXES)

    def read(self, module: str, tensors: Mapping[str, Array]) -> LoadedModule:
        """Read a module from its tensors, which go by suffix."""
        name = self.stored_name(module) or module
        return self._loader.load(name, tensors, self.parts_by_suffix(module), self.errors)


def _inverted(suffixes: Mapping[str, str]) -> dict[str, str]:
    return {suffix: part for part, suffix in suffixes.items()}
