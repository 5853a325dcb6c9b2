"""Name a place for the output of a conversion that a message suggests."""

import itertools
import os
from pathlib import Path

from gptqkit.formats.sources.hub_cache import is_in_hub_cache


def free_destination(source: Path, *, is_local: bool) -> Path:
    """A path that nothing has yet: beside the checkpoint if that is a place to write, and otherwise right here."""
    if source.name in ("", ".."):
        source = source.resolve()
    is_ours_to_write = is_local and os.access(source.parent, os.W_OK) and not is_in_hub_cache(source)
    parent = source.parent if is_ours_to_write else Path()
    numbered = (f"{source.name}-fixed-{number}" for number in itertools.count(2))
    names = itertools.chain([f"{source.name}-fixed"], numbered)
    return next(parent / name for name in names if not os.path.lexists(parent / name))
