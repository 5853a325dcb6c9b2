"""Our own checkpoint format for kernel layouts. No stock engine reads it, and each fails loudly on it.

`quantization_config.modules` maps a module's name, or its name with `*` for every number, to its codec and sizes.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from gptqkit.formats import limits
from gptqkit.formats.architectures import roles
from gptqkit.formats.containers.json_file import Json, as_object
from gptqkit.formats.dtypes import DType
from gptqkit.formats.faults import FORMAT_UNSUPPORTED, CheckpointError, unreadable
from gptqkit.formats.kernels.reasons import joined
from gptqkit.formats.layer import BIT_WIDTHS, ONE_GROUP, Spec
from gptqkit.formats.layouts.base import Layout, QuantMethod, refusals_of
from gptqkit.formats.layouts.codec import Codec, KernelCodec
from gptqkit.formats.layouts.dense_modules import unpacked_weights
from gptqkit.formats.layouts.gptq_config import provenance
from gptqkit.formats.layouts.reading import Contents, Signs, StoredCheckpoint, read_modules
from gptqkit.formats.layouts.rules import CONFIG_TENSOR_MISMATCH
from gptqkit.formats.layouts.shapes import checked_linear
from gptqkit.formats.layouts.stored import Claimed, StoredModule, claim_modules
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.quantization_config import QuantizationConfig
from gptqkit.formats.tensor import Tensor

METHOD = "gptqkit"
FORMAT_VERSION = 1
PLUGIN = "vLLM with gptqkit installed beside it: `vllm serve DST`. Stock engines stop with an error."
_SHOWN_CHARACTERS = 20


class Entry(NamedTuple):
    """A row of the `modules` table. The fields' names and types are those on disk."""

    codec: str
    bits: int
    group_size: int
    sym: bool
    act_order: bool
    in_features: int
    out_features: int

    @classmethod
    def of(cls, codec: Codec, spec: Spec) -> "Entry":
        return cls(codec.name, spec.bits, spec.group_size, spec.symmetric, spec.act_order, spec.inputs, spec.outputs)

    def spec(self, scale_dtype: DType) -> Spec:
        sizes = (self.in_features, self.out_features, self.group_size)
        return Spec(self.bits, *sizes, scale_dtype, self.sym, self.act_order)


_ENTRY_TYPES = list(Entry.__annotations__.values())


class Prepacked(Layout):
    """A kernel layout. A subclass gives its `name` and `kernel_codecs`, and overrides `codec` if it has several."""

    method = QuantMethod.GPTQKIT

    def recognises(self, signs: Signs) -> bool:
        return signs.method == METHOD and signs.format == self.name

    def read(self, stored: StoredCheckpoint) -> Contents:
        quantization = stored.quantization
        codecs = stored.kernel_codecs
        check_version(quantization.settings, quantization.file)
        claimed = _claim_for_every_codec(stored.weights.tensors, codecs)
        return read_modules(self, stored, claimed, ModulesTable(quantization, codecs).describe)

    def codec(self, module: str, spec: Spec) -> Codec:
        (only,) = self.kernel_codecs
        return only

    def quantization_config(self, model: Model) -> Json:
        return {
            "quant_method": METHOD,
            "format_version": FORMAT_VERSION,
            "layout": self.name,
            "modules": self._table(model),
            "meta": provenance(model),
        }

    def _table(self, model: Model) -> Json:
        """The `modules` table: the commonest entry under each wildcard, and the exceptions by name."""
        by_wildcard: dict[str, dict[str, Spec]] = defaultdict(dict)
        for name, linear in model.linears.items():
            by_wildcard[roles.wildcard(name)][name] = linear.spec
        table: Json = {}
        for wildcard, specs in by_wildcard.items():
            entries = self._entries(specs)
            counts = Counter(entries.values())
            usual = max(counts, key=counts.__getitem__)
            table[wildcard] = usual._asdict()
            table |= {name: entry._asdict() for name, entry in entries.items() if entry != usual}
        # A wildcard must not claim a module that stays dense.
        for name in unpacked_weights(model):
            if roles.wildcard(name) in by_wildcard:
                table[name] = None
        return table

    def _entries(self, specs: Mapping[str, Spec]) -> dict[str, Entry]:
        """The entry of each module under one wildcard, where only a module's spec decides its codec."""
        example_of = {spec: name for name, spec in specs.items()}
        entry_of = {spec: Entry.of(self.codec(name, spec), spec) for spec, name in example_of.items()}
        return {name: entry_of[spec] for name, spec in specs.items()}

    def loaded_by(self, model: Model) -> list[str]:
        return [PLUGIN]


def check_version(settings: Json, file: str | None) -> None:
    """Raise unless this release reads the config's `format_version`."""
    stated = settings.get("format_version")
    if stated != FORMAT_VERSION:
        message = f"`format_version` is {str(stated)[:_SHOWN_CHARACTERS]}; this release reads {FORMAT_VERSION}."
        raise unreadable(FORMAT_UNSUPPORTED, message, file, fix="Upgrade gptqkit.", cause="format_version")


def entry_for(settings: Json, module: str) -> Json | None:
    """A module's row of the table as it is written, or None if it is dense."""
    rows = as_object(settings.get("modules"))
    return as_object(rows.get(_key_for(module, rows))) or None


def _key_for(module: str, rows: Json) -> str:
    return module if module in rows else roles.wildcard(module)


class ModulesTable:
    """Reads modules by a config's `modules` table. Thousands of experts share a row, which is checked once."""

    def __init__(self, quantization: QuantizationConfig, codecs: Mapping[str, KernelCodec]) -> None:
        self._quantization = quantization
        self._codecs = codecs
        self._rows = as_object(quantization.settings.get("modules"))
        self._checked: dict[Hashable, tuple[KernelCodec, Spec]] = {}

    def codec_of(self, module: str) -> KernelCodec:
        """The codec that the table names for a module."""
        return self._codecs[self._valid_entry(module, module).codec]

    def describe(self, module: StoredModule) -> Linear:
        """The module as the table describes it, if its tensors agree."""
        kind = (_key_for(module.name, self._rows), module.suffixes["codes"], module.parts["scales"].dtype)
        if kind not in self._checked:
            self._checked[kind] = self._possible_layer(module)
        codec, spec = self._checked[kind]
        return checked_linear(codec, module, spec)

    def _possible_layer(self, module: StoredModule) -> tuple[KernelCodec, Spec]:
        """The codec and the spec of a module's row. Raises CheckpointError unless the one can hold the other."""
        tensor = f"{module.name}.{module.suffixes['codes']}"
        entry = self._valid_entry(module.name, tensor)
        codec = self._codecs[entry.codec]
        spec = entry.spec(module.parts["scales"].dtype)
        if _has_sane_sizes(entry) and codec.suffixes["codes"] == module.suffixes["codes"]:
            objection = joined(refusals_of(codec, spec))
        else:
            objection = "the sizes or the codec are wrong"
        if objection:
            message = f"`modules` describes a layer that {codec.name} cannot hold: {objection}."
            raise self._mismatch(message, tensor, "modules: impossible layer")
        return codec, spec

    def _valid_entry(self, module: str, tensor: str) -> Entry:
        """A module's entry, which must have every field and name a known codec. A fault is placed at `tensor`."""
        written = entry_for(self._quantization.settings, module) or {}
        entry = Entry._make(map(written.get, Entry._fields))
        if list(map(type, entry)) != _ENTRY_TYPES or entry.codec not in self._codecs:
            raise self._mismatch("`modules` has no valid entry for this module.", tensor, "modules: no valid entry")
        return entry

    def _mismatch(self, message: str, tensor: str, cause: str) -> CheckpointError:
        return unreadable(CONFIG_TENSOR_MISMATCH, message, self._quantization.file, tensor, cause=cause)


def _has_sane_sizes(entry: Entry) -> bool:
    """Whether a codec can be asked about these sizes without dividing by zero or planning a huge tensor."""
    return (
        entry.bits in BIT_WIDTHS
        and 0 < entry.in_features <= limits.DIMENSION
        and 0 < entry.out_features <= limits.DIMENSION
        and (entry.group_size == ONE_GROUP or entry.group_size > 0)
    )


def _claim_for_every_codec(tensors: Mapping[str, Tensor], codecs: Mapping[str, KernelCodec]) -> Claimed:
    """Gather the modules that are stored under any codec's names. One checkpoint may mix them."""
    present = {roles.leaf(name) for name in tensors}
    # Codecs that differ only in their padding share their names.
    namings = {codec.suffixes["codes"]: codec.suffixes for codec in codecs.values()}
    claimed = Claimed([], dict(tensors))
    for suffixes in namings.values():
        if not present.isdisjoint(suffixes.values()):
            more = claim_modules(claimed.rest, suffixes, telling=suffixes.keys())
            claimed = Claimed(claimed.modules + more.modules, more.rest)
    return claimed
