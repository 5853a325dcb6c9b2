"""What AMD Quark's `pack_method` says about AWQ's packed fields. Its torch/utils/pack.py defines them."""

from collections.abc import Sequence
from typing import NamedTuple

from gptqkit.formats.faults import FORMAT_UNSUPPORTED, unreadable
from gptqkit.formats.layouts.reading import StoredCheckpoint
from gptqkit.formats.layouts.stored import StoredModule
from gptqkit.formats.quantization_config import QuantizationConfig

_IN_SEQUENCE = "order"
_AS_AWQ = "reorder"


class FieldFormat(NamedTuple):
    """How a word's eight fields depart from AutoAWQ's."""

    in_sequence: bool  # they hold outputs 0 to 7, and not the even ones first
    signed: bool  # they are in two's complement

    @property
    def is_standard(self) -> bool:
        return not self.in_sequence and not self.signed


def field_format(quantization: QuantizationConfig) -> FieldFormat:
    """An AWQ checkpoint's fields. Only Quark writes `pack_method`, and its symmetric models have signed fields."""
    is_quark = bool(quantization.pack_methods)
    signed = is_quark and quantization.settings.get("zero_point") is False
    return FieldFormat(_IN_SEQUENCE in quantization.pack_methods, signed)


def check_fields(stored: StoredCheckpoint, modules: Sequence[StoredModule]) -> None:
    """Raise unless the fields have one reading."""
    quantization = stored.quantization
    methods = sorted(quantization.pack_methods)
    if methods not in ([], [_IN_SEQUENCE], [_AS_AWQ]):
        message = f"`pack_method` is {' and '.join(map(repr, methods))}, so the order of the outputs is not known."
        data = {"key": "pack_method", "values": methods}
        raise unreadable(FORMAT_UNSUPPORTED, message, quantization.file, cause="pack_method", data=data)
    if not field_format(quantization).signed or stored.options.headers_only or not modules:
        return
    zeros = modules[0].parts.get("zeros")
    if zeros is not None and zeros.read().any():
        message = "With `pack_method`, `zero_point: false` means signed codes around 0, but the zero points are not 0."
        fix = "If the codes are unsigned, set `zero_point` to true."
        raise unreadable(FORMAT_UNSUPPORTED, message, quantization.file, fix=fix, cause="signed fields")
