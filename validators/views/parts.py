"""The parts that several commands' documents share: verdicts, a layout's name and the summary of a proof."""

from collections.abc import Iterable, Sequence

from gptqkit.validators.engines.records import Verdict
from gptqkit.validators.proof.records import Proof
from gptqkit.validators.reports.document import VerdictRow
from gptqkit.validators.reports.words import count
from gptqkit.validators.views.memory import memory_summary

_NAMES_SHOWN = 5


def verdict_rows(verdicts: Iterable[Verdict]) -> list[VerdictRow]:
    """The verdicts, as the rows of a table."""
    return [_verdict_row(verdict) for verdict in verdicts]


def _verdict_row(verdict: Verdict) -> VerdictRow:
    return VerdictRow(
        engine=f"{verdict.engine} {verdict.version} ({verdict.version_from})",
        gpu=verdict.gpu,
        tp=f"{verdict.tp}, expert parallel" if verdict.expert_parallel else str(verdict.tp),
        status=verdict.status,
        evidence=_evidence(verdict),
        kernels=", ".join(verdict.kernels) or "-",
        working_tp=", ".join(str(tp) for tp in verdict.working_tp) or "none",
        reason=verdict.reason or "",
        memory=memory_summary(verdict),
    )


def _evidence(verdict: Verdict) -> str:
    """What the verdict rests on, with what only the engine itself can tell."""
    facts: list[str] = [verdict.evidence]
    if verdict.float_type:
        facts.append(f"in {verdict.float_type}")
    if verdict.draft_loads:
        facts.append("with its draft")
    return ", ".join(facts)


def layout_as_read(layout: str | None, zero_rule: str | None, ambiguous_zero_points: int) -> str:
    """The layout's name, with the zero rule if that decided any value."""
    if zero_rule and ambiguous_zero_points:
        return f"{layout}, with {count(ambiguous_zero_points, 'zero point')} read by `--zero-rule {zero_rule}`"
    return f"{layout}"


def proof_summary(proof: Proof) -> str:
    """What the proof found, and how much it compared."""
    scope = (
        f"{count(proof.modules, 'module')} ({count(proof.weights, 'weight')}),"
        f" {count(proof.tensors, 'other tensor')} and {count(proof.settings, 'setting')}"
    )
    match proof.verdict:
        case "equal":
            return f"Proved equal: compared {scope}."
        case "equal after one rounding":
            return f"Proved equal after one rounding (largest error {proof.largest_error:.3g}): compared {scope}."
        case "tensors equal":
            rounded = " after one rounding" if proof.largest_error else ""
            doubt = f"the models may differ in {_some_of(proof.unsettled)}"
            return f"The tensors are equal{rounded}, but {doubt}. Compared {scope}."
        case "lossy":
            return f"Lossy: {count(len(proof.losses), 'module')} requantized, the rest unchanged. Compared {scope}."
        case "different":
            return f"Different: compared {scope}."


def _some_of(names: Sequence[str]) -> str:
    shown = ", ".join(f"`{name}`" for name in names[:_NAMES_SHOWN])
    if len(names) > _NAMES_SHOWN:
        return f"{shown} and {len(names) - _NAMES_SHOWN:,} more"
    return shown
