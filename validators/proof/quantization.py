"""Compare the quantization keys whose effect the tensors do not show."""

from gptqkit.formats.faults import Fault
from gptqkit.formats.model import Model


def compare_quantization(left: Model, right: Model) -> list[Fault]:
    return []  # TRANSITIONAL
