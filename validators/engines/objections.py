"""What a profile holds against a checkpoint, and the objections that several engines have."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gptqkit.formats.kernels.reasons import Limit, Reason
from gptqkit.formats.layer import Spec
from gptqkit.formats.rule import Rule
from gptqkit.validators.engines.records import Evidence, Status
from gptqkit.validators.engines.rules import ENGINE_VERDICT_UNKNOWN, FP16_OVERFLOW, SCHEME_UNSUPPORTED

# A load that fails never gets as far as answering wrongly, and what is known to be wrong outweighs a doubt.
_WORST_FIRST: tuple[Status, ...] = ("refused", "silently wrong", "unknown")


class Objection(NamedTuple):
    """One thing that an engine does badly with a checkpoint. With the status "served" it is only a caution."""

    status: Status
    rule: Rule
    reason: str  # a clause that names who does what, and can be read with nothing around it
    source: str  # where in the engine the fact comes from
    module: str | None = None
    limit: Limit = Limit.OTHER  # the property of the layer that stands in the way, for the planner
    evidence: Evidence = "source"
    shown_by_load: bool = True  # a refusal that loading the weights would meet, so that a clean dry load overrules it

    @property
    def is_caution(self) -> bool:
        return self.status == "served"

    @property
    def stops_serving(self) -> bool:
        """Whether the checkpoint is known not to be served."""
        return self.status in ("refused", "silently wrong")

    def from_table(self) -> "Objection":
        """The same objection, resting on the engine's generated table."""
        return self._replace(evidence="table")

    def unseen_by_load(self) -> "Objection":
        """The same objection, about something that comes before or after the loading of the weights."""
        return self._replace(shown_by_load=False)


class CountedObjection(NamedTuple):
    """An objection, with the number of modules that it concerns."""

    objection: Objection
    modules: int


def deciding(objections: Iterable[Objection]) -> Objection | None:
    """The first objection of the worst status. None if there are only cautions."""
    serious = [objection for objection in objections if not objection.is_caution]
    return min(serious, key=lambda objection: _WORST_FIRST.index(objection.status), default=None)


def status_of(objections: Iterable[Objection]) -> Status:
    """The verdict that these objections come to."""
    worst = deciding(objections)
    return worst.status if worst else "served"


def refused(rule: Rule, reason: str, source: str, module: str | None = None, limit: Limit = Limit.OTHER) -> Objection:
    """The engine stops with an error."""
    return Objection("refused", rule, reason, source, module, limit)


def wrong(rule: Rule, reason: str, source: str, module: str | None = None, limit: Limit = Limit.OTHER) -> Objection:
    """The engine loads the checkpoint without a word, and answers wrongly."""
    return Objection("silently wrong", rule, reason, source, module, limit)


def unknown(reason: str, source: str, module: str | None = None) -> Objection:
    """It is not known what the engine does. The reason says what is missing."""
    return Objection("unknown", ENGINE_VERDICT_UNKNOWN, reason, source, module)


def caution(rule: Rule, reason: str, source: str) -> Objection:
    """The engine serves the checkpoint, at some risk."""
    return Objection("served", rule, reason, source)


def refused_for(reasons: Iterable[Reason], who: str, source: str) -> Iterator[Objection]:
    """A refusal of the layer's scheme for each reason. `who` is the loader or the kernel that has the limits."""
    for reason in reasons:
        yield refused(SCHEME_UNSUPPORTED, f"for {who}, {reason}", source, limit=reason.limit)


def check_words(spec: Spec) -> Iterator[Objection]:
    """For a loader that reads only int32 words."""
    if spec.word_bits != 32:
        reason = f"the engine reads only codes that are packed in int32 words, not in int{spec.word_bits}"
        yield refused(SCHEME_UNSUPPORTED, reason, "weight loader")


def check_unwrapped_zeros(spec: Spec, source: str) -> Iterator[Objection]:
    """For a kernel that adds one to each v1 field, with no wrap and no carry."""
    if spec.zero_at_floor:
        reason = f"the checkpoint has a zero point of 0, which the kernel reads as {1 << spec.bits}"
        yield wrong(SCHEME_UNSUPPORTED, reason, source)


def check_exllama_overflow(spec: Spec, tokens: int) -> Iterator[Objection]:
    """For an exllama kernel that sums unscaled products for up to so many tokens."""
    if spec.bits != 8:
        reason = f"large activations may overflow, as the exllama kernel sums in float16 for up to {tokens} tokens"
        yield caution(FP16_OVERFLOW, reason, "q_gemm.cu")


def misread_zero_format(who: str, source: str, *, stored_v2: bool) -> Objection:
    """For a loader that reads v2 zero points as v1, or the reverse."""
    stored, read = ("v2", "v1") if stored_v2 else ("v1", "v2")
    reason = f"{who} reads the checkpoint's {stored} zero points as {read}, so every weight is one step off"
    return wrong(SCHEME_UNSUPPORTED, reason, source)


def has_all_ones_zeros(spec: Spec) -> bool:
    """Whether a layer stored as v1 has zero points that readers disagree about."""
    return spec.zero_at_floor or spec.zero_past_top
