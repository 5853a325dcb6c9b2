"""Compare the files beside the weights."""

from gptqkit.formats.faults import Fault
from gptqkit.formats.model import Model
from gptqkit.formats.workers import Workers


def compare_side_files(left: Model, right: Model, workers: Workers) -> list[Fault]:
    return []  # TRANSITIONAL
