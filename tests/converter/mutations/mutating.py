"""Plant a mistake in one of gptqkit's functions, for every caller at once."""

import pkgutil
import sys
from dataclasses import replace

import numpy as np


def plant(monkeypatch, target, mistake):
    """Replace `target`, such as "formats.fields:transposed", by `mistake(real, *arguments)`.

    It is replaced wherever it is bound, so a function that the proof shares with a writer is wrong for both.
    Returns a list that grows with each call.
    """
    module_name, _, path = target.partition(":")
    class_name, _, name = path.rpartition(".")
    holder = pkgutil.resolve_name(f"gptqkit.{module_name}:{class_name}")
    real = getattr(holder, name)
    calls = []

    def mutant(*arguments, **options):
        calls.append(target)
        return mistake(real, *arguments, **options)

    monkeypatch.setattr(holder, name, mutant)
    modules = [module for title, module in sys.modules.items() if title.startswith("gptqkit.")]
    for module in modules:
        for alias, value in list(vars(module).items()):
            if value is real:
                monkeypatch.setattr(module, alias, mutant)
    return calls


def then(change):
    """The mistake of changing what the function returns."""
    return lambda real, *arguments, **options: change(real(*arguments, **options))


def does_nothing(real, first, *arguments, **options):
    """The mistake that is its own inverse, and so the one that a shared function would hide."""
    return first


def one_bit_off(values):
    """A copy with the lowest bit of its first byte flipped."""
    changed = np.array(values, order="C")
    changed.reshape(-1).view(np.uint8)[0] ^= 1
    return changed


def first_two_swapped(values):
    changed = values.copy()
    changed[[0, 1]] = values[[1, 0]]
    return changed


def one_code_off(layer):
    return replace(layer, codes=one_bit_off(layer.codes))


def in_part(part, change=one_bit_off):
    """The mistake of changing one of the parts that a codec packs."""
    return then(lambda parts: parts | {part: change(parts[part])})


def stating(**changes):
    """The mistake of writing other values into a config."""
    return then(lambda config: config | changes)


def without(*keys):
    """The mistake of leaving keys out of a config."""
    return then(lambda config: {key: value for key, value in config.items() if key not in keys})
