"""What a check looks at."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from gptqkit.formats.architectures.blueprint import Blueprint
from gptqkit.formats.faults import Fault
from gptqkit.formats.layouts.reading import ReadOptions
from gptqkit.formats.model import Model
from gptqkit.formats.survey import Survey


@dataclass(frozen=True)
class Subject:
    """An opened and surveyed checkpoint."""

    model: Model
    options: ReadOptions
    surveys: Mapping[str, Survey]  # by module; empty if only headers were read
    blueprint: Blueprint | None  # None if the architecture is unknown, or was not asked for


Check: TypeAlias = Callable[[Subject], Iterable[Fault]]
