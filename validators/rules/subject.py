"""What a check looks at."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from gptqkit.formats.architectures.blueprint import Blueprint
from gptqkit.formats.architectures.standard_names import standard_names, with_names
from gptqkit.formats.architectures.table import blueprint_of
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
    checks_architecture: bool = field(default=True, kw_only=True)

    @property
    def ambiguous_zero_points(self) -> int:
        """How many stored zero points were seen to have every bit set. The zero rules agree on all others."""
        return sum(survey.zeros.all_ones_fields for survey in self.surveys.values() if survey.zeros)

    @cached_property
    def standard(self) -> "Subject":
        """The checkpoint under its standard names, if its family's blueprint does not know those that it has.

        A wrong name has a rule of its own, and must not make every tensor look missing as well.
        """
        model = self.model
        blueprint = self.blueprint
        if blueprint is None:
            return self
        names = standard_names(model)
        modules = {name.removesuffix(".weight") for name in names if not name.endswith(".bias")}
        if not names or blueprint.count_among(modules) >= len(modules):
            return self
        renamed = with_names(model, names)
        return Subject(renamed, self.options, self.surveys, blueprint_of(renamed) or blueprint)


Check: TypeAlias = Callable[[Subject], Iterable[Fault]]
