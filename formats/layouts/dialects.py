"""What a quantization config says that its tensors are, whichever producer's words it uses."""

import re
from typing import NamedTuple

from gptqkit.formats import quantization_auto_round
from gptqkit.formats.layouts.base import QuantMethod
from gptqkit.formats.quantization_config import QuantizationConfig


class DeclaredFormat(NamedTuple):
    """A `quant_method`, and which of that method's formats. Each is None where the config is silent."""

    method: str | None
    format: str | None


_GPTQ_V1 = DeclaredFormat(QuantMethod.GPTQ.value, None)
_GPTQ_V2 = DeclaredFormat(QuantMethod.GPTQ.value, "gptq_v2")
_AWQ = DeclaredFormat(QuantMethod.AWQ.value, None)

# AutoRound names itself as the method, and the layout apart. These are the layouts that its exporters from 0.2 to
# 0.16 write under each name. Its own, and the one that it calls GPTQModel's, store zero points as they are.
_KERNEL = r"(exllama(v[12])?|triton(v2)?|cuda|marlin|gemm)"
_GPTQMODEL_PACKING = re.compile(rf"(auto_round:)?gptqmodel(:{_KERNEL})?")
_PACKINGS = {
    re.compile(rf"(auto_round:)?(auto_)?gptq([:_]{_KERNEL})?|auto"): _GPTQ_V1,
    re.compile(r"auto_round(:(exllamav2|triton(v2)?))?"): _GPTQ_V2,
    _GPTQMODEL_PACKING: _GPTQ_V2,
    re.compile(rf"(auto_round:)?(auto_)?awq([:_]{_KERNEL})?"): _AWQ,
}
_USUAL_PACKING = "auto_round:auto_gptq"  # what AutoRound's loader and vLLM assume
# From 0.5, `backend` may name a kernel alone, and then says nothing of the layout.
_KERNEL_ALONE = re.compile(rf"{_KERNEL}|torch|ipex|itrex|qbits|hpu|ark|gptqmodel")
# 0.5.1 took one from the zero points of that packing too, and 0.7.1 does not.
_RELEASES_OF_UNSURE_PACKING = ("0.5.", "0.6.")


def declared_format(quantization: QuantizationConfig) -> DeclaredFormat:
    """The method and format by which the layouts recognise a checkpoint."""
    if quantization.method in quantization_auto_round.METHODS:
        return _auto_round_format(quantization)
    if quantization.method == QuantMethod.GPTQKIT.value:
        return DeclaredFormat(quantization.method, str(quantization.settings.get("layout")))
    return DeclaredFormat(quantization.method, quantization.format)


def leaves_zero_format_open(quantization: QuantizationConfig) -> bool:
    """Whether the producer has written both v1 and v2 zero points under this config."""
    return (
        quantization.method in quantization_auto_round.METHODS
        and quantization.producer.version.startswith(_RELEASES_OF_UNSURE_PACKING)
        and _GPTQMODEL_PACKING.fullmatch(_auto_round_packing(quantization)) is not None
    )


def _auto_round_format(quantization: QuantizationConfig) -> DeclaredFormat:
    """The layout that AutoRound packed into. An unknown one stays under AutoRound's name, which no layout takes."""
    packing = _auto_round_packing(quantization)
    for names, declared in _PACKINGS.items():
        if names.fullmatch(packing):
            return declared
    return DeclaredFormat(quantization.method, packing)


def _auto_round_packing(quantization: QuantizationConfig) -> str:
    """AutoRound's name for the layout: `packing_format`, which was `backend` before 0.5."""
    settings = quantization.settings
    packing = settings.get("packing_format") or str(settings.get("backend") or "").lower()
    names_kernel_alone = "packing_format" not in settings and _KERNEL_ALONE.fullmatch(packing)
    if not packing or names_kernel_alone:
        return _USUAL_PACKING
    return re.sub("auto-?round", "auto_round", packing)
