"""What a quantization config says that its tensors are, whichever producer's words it uses."""

from typing import NamedTuple

from gptqkit.formats.layouts.base import QuantMethod
from gptqkit.formats.quantization_config import QuantizationConfig

_AUTO_ROUND_METHODS = ("auto-round", "auto_round")
# AutoRound names itself as the method, and another's layout in `packing_format`, such as "auto_round:auto_gptq".
# The first of these fragments that occurs there decides.
_AUTO_ROUND_PACKINGS = {"auto_gptq": QuantMethod.GPTQ, "awq": QuantMethod.AWQ}


class DeclaredFormat(NamedTuple):
    """A `quant_method`, and which of that method's formats. Each is None where the config is silent."""

    method: str | None
    format: str | None


def declared_format(quantization: QuantizationConfig) -> DeclaredFormat:
    """The method and format by which the layouts recognise a checkpoint."""
    if quantization.method in _AUTO_ROUND_METHODS:
        return _auto_round_format(quantization)
    if quantization.method == QuantMethod.GPTQKIT.value:
        return DeclaredFormat(quantization.method, str(quantization.settings.get("layout")))
    return DeclaredFormat(quantization.method, quantization.format)


def _auto_round_format(quantization: QuantizationConfig) -> DeclaredFormat:
    """The layout that AutoRound packed into. An unknown one stays under AutoRound's name, which no layout takes."""
    settings = quantization.settings
    packing = str(settings.get("packing_format") or settings.get("backend"))
    for fragment, method in _AUTO_ROUND_PACKINGS.items():
        if fragment in packing:
            return DeclaredFormat(method.value, None)
    return DeclaredFormat(quantization.method, packing)
