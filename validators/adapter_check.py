"""`validate --adapter`: open the adapter once, and check it against each model."""

from collections.abc import Callable, Sequence

from gptqkit.formats.adapters.reader import find_adapter, open_adapter
from gptqkit.formats.faults import CheckpointError, Fault
from gptqkit.formats.layouts.reading import ReadOptions
from gptqkit.formats.model import Model
from gptqkit.formats.receipt import read_receipt
from gptqkit.formats.sources.resolve import Source
from gptqkit.validators.engines.adapters import unserved
from gptqkit.validators.engines.target import Target
from gptqkit.validators.rules.adapters import misfits, own_faults


def adapter_check(source: Source, options: ReadOptions, targets: Sequence[Target]) -> Callable[[Model], list[Fault]]:
    """The adapter's check against any model. Raises CannotRunError if there is no such path or repository."""
    folder = find_adapter(source, options.headers_only)
    try:
        adapter = open_adapter(folder)
        own = list(own_faults(adapter, options.headers_only))
    except CheckpointError as error:
        unreadable = list(error.faults)
        return lambda _: unreadable

    def check(model: Model) -> list[Fault]:
        try:
            return [*own, *misfits(adapter, model, read_receipt(model.folder)), *unserved(adapter, targets, model)]
        except CheckpointError as error:
            return [*own, *error.faults]

    return check
