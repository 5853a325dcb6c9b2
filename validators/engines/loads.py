"""What a dry load showed, and how that is weighed against the tables."""

from collections.abc import Sequence
from dataclasses import dataclass

from gptqkit.validators.engines.objections import CountedObjection, Objection


@dataclass(frozen=True)
class Load:
    """The engine's own word on one checkpoint."""

    decided: bool = False  # it ran, and either loaded the checkpoint or refused it
    objection: Objection | None = None  # why it did not load whole
    cautions: tuple[Objection, ...] = ()  # about the draft model, or about the dry load itself
    kernels: tuple[str, ...] = ()
    float_type: str | None = None
    draft_loads: bool | None = None

    @property
    def reached_the_end(self) -> bool:
        """Whether the engine's loader ran through without an error."""
        return self.decided and (self.objection is None or self.objection.status != "refused")

    def overrules(self, objection: Objection) -> bool:
        """Whether the load shows that an objection of the tables does not hold, or settles its doubt."""
        if not self.decided or not objection.shown_by_load:
            return False
        if objection.status == "refused":
            return self.reached_the_end
        return objection.status == "unknown"

    def before(self, tabled: Sequence[CountedObjection]) -> list[CountedObjection]:
        """The engine's objection, and after it those of the tables that still stand."""
        standing = [counted for counted in tabled if not self.overrules(counted.objection)]
        standing += [CountedObjection(caution, 1) for caution in self.cautions]
        if self.objection is None:
            return standing
        return [CountedObjection(_under_tabled_rule(self.objection, tabled), 1), *standing]


NOT_ASKED = Load()


def _under_tabled_rule(objection: Objection, tabled: Sequence[CountedObjection]) -> Objection:
    """An engine's error names no rule. Where the tables foresaw trouble, theirs gives the better advice."""
    for foreseen, _ in tabled:
        if foreseen.stops_serving and foreseen.shown_by_load and foreseen.status in ("refused", objection.status):
            return objection._replace(rule=foreseen.rule)
    return objection
