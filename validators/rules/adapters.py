"""Check a LoRA adapter against a model."""

from collections.abc import Callable, Iterable

from gptqkit.formats.faults import Fault
from gptqkit.formats.layouts.reading import ReadOptions
from gptqkit.formats.model import Model
from gptqkit.formats.sources.resolve import Source


def adapter_check(adapter: Source, options: ReadOptions) -> Callable[[Model], Iterable[Fault]]:
    """Open the adapter, and return its check against any model."""
    raise NotImplementedError  # TRANSITIONAL
