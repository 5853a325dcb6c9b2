"""Decide how a GPTQ checkpoint's zero points are read: as v1 or v2, and by which zero rule."""

from gptqkit.formats import zero_points
from gptqkit.formats.layer import BIT_WIDTHS, Spec
from gptqkit.formats.layouts.stored import StoredModule
from gptqkit.formats.quantization_config import QuantizationConfig
from gptqkit.formats.zero_points import Reading, ZeroRule

# Fewer zero points than this could all be equal by chance.
_ENOUGH_ZERO_POINTS = 32
_RULE_BY_PRODUCER: dict[str | None, ZeroRule] = {"gptqmodel": "carry", "auto-gptq": "wrap", "auto-round": "plain"}
_GPTQMODEL_BEFORE_7 = tuple(f"{major}." for major in range(7))


def shown_format(module: StoredModule, spec: Spec, stated: str) -> str:
    """The zero format, "v1" or "v2": the stated one, unless the module is symmetric in the other."""
    other = "v1" if stated == "v2" else "v2"
    return other if is_symmetric_in(other, module, spec) else stated


def is_symmetric_in(zero_format: str, module: StoredModule, spec: Spec) -> bool:
    """Whether the module's zero points, read as "v1" or "v2", are all the midpoint and too many for chance."""
    if spec.groups * spec.outputs < _ENOUGH_ZERO_POINTS:
        return False
    reading: Reading = "v2" if zero_format == "v2" else "plain"
    return zero_points.decode(module.parts["zeros"].read(), spec.bits, spec.outputs, reading).zeros is None


class ZeroReadings:
    """How one checkpoint's zero points are read at each bit width. `chosen_rule` is the user's, if any."""

    def __init__(self, quantization: QuantizationConfig, zero_format: str, chosen_rule: ZeroRule | None = None) -> None:
        self._quantization = quantization
        self._zero_format = zero_format
        self._chosen_rule = chosen_rule
        self.by_bits = {bits: self._reading(bits) for bits in BIT_WIDTHS}

    def rule(self, bits: int) -> ZeroRule | None:
        """The zero rule that the user or the producer gives. None if neither does, or if the format has no need."""
        if self._zero_format == "v2":
            return None
        if self._is_offset4(bits):
            return "carry"
        if self._chosen_rule:
            return self._chosen_rule
        producer = self._quantization.producer.name
        if producer == "gptqmodel" and bits == 3:
            return "wrap"
        return _RULE_BY_PRODUCER.get(producer)

    def _reading(self, bits: int) -> Reading:
        if self._zero_format == "v2":
            return "v2"
        if self._is_offset4(bits):
            return "offset4"
        return self.rule(bits) or "plain"

    def _is_offset4(self, bits: int) -> bool:
        """Whether these are the 3-bit zero points that GPTQModel wrote before 7.0."""
        producer = self._quantization.producer
        return (
            bits == 3
            and producer.name == "gptqmodel"
            and producer.version.startswith(_GPTQMODEL_BEFORE_7)
            and not self._quantization.written_by_us
            and self._chosen_rule in (None, "carry")
        )
