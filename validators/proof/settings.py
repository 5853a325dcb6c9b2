"""Compare the settings that define two models' functions."""

import math
from collections.abc import Collection
from typing import NamedTuple

from gptqkit.formats.architectures.settings import is_essential
from gptqkit.formats.config import CONFIG, ModelConfig
from gptqkit.formats.faults import Fault
from gptqkit.validators.proof.rules import SETTING_DIFFERS, SETTING_ONE_SIDED

_SHOWN_CHARACTERS = 80


class ComparedSettings(NamedTuple):
    total: int
    faults: list[Fault]


def compare_settings(left: ModelConfig, right: ModelConfig, padded: Collection[str]) -> ComparedSettings:
    """Compare every setting but the widths of `padded` MLPs, which the tensors account for."""
    keys = sorted((left.effective.keys() | right.effective.keys()) - set(padded))
    faults = []
    for key in keys:
        first = left.effective.get(key)
        second = right.effective.get(key)
        if first != second and not (_is_nan(first) and _is_nan(second)):
            faults.append(_difference(key, first, second))
    return ComparedSettings(len(keys), faults)


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _difference(key: str, first: object, second: object) -> Fault:
    message = f"`{key}` is {_shown(first)} in the first checkpoint and {_shown(second)} in the second."
    data = {"key": key, "first": first, "second": second}
    stated_by_both = first is not None and second is not None
    if stated_by_both or is_essential(key):
        return Fault(SETTING_DIFFERS, message, CONFIG, fatal=True, cause=key, data=data)
    return Fault(SETTING_ONE_SIDED, message, CONFIG, cause=key, data=data)


def _shown(value: object) -> str:
    return "absent" if value is None else str(value)[:_SHOWN_CHARACTERS]
