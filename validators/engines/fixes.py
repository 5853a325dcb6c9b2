"""The next step after an engine's objection. A conversion is suggested only once it has been planned."""

from collections.abc import Sequence
from dataclasses import replace

from gptqkit.formats.faults import Fault
from gptqkit.validators.advice import ADVISER, Advice
from gptqkit.validators.audit import Audit
from gptqkit.validators.engines.records import Remedy, Verdict
from gptqkit.validators.engines.rules import TP_MISALIGNED
from gptqkit.validators.engines.target import Target
from gptqkit.validators.engines.verdict import judge_all
from gptqkit.validators.engines.wording import told_apart
from gptqkit.validators.findings import Policy
from gptqkit.validators.reports.words import any_of, size

_EXACTNESS = {"exact": "exact", "one rounding": "equal after one rounding", "lossy": "lossy"}


def judge_and_advise(
    audit: Audit, targets: Sequence[Target], faults: Sequence[Fault], policy: Policy
) -> tuple[tuple[Verdict, ...], list[Fault]]:
    """As `judge_all`, with the remedies for each target that does not serve the checkpoint."""
    policy = policy.without_selection()
    verdicts, found = judge_all(audit, targets, policy.apply(faults))
    adviser = ADVISER.get()
    if adviser is None:
        return verdicts, told_apart(found)
    advised = []
    for verdict in verdicts:
        if verdict.status in ("served", "unknown"):
            advised.append(verdict)
            continue
        target = next(target for target in targets if _is_about(verdict, target))
        advice = adviser(audit, faults, policy, target)
        advised.append(replace(verdict, remedies=advice.remedies))
        found = [_with_fix(fault, verdict, advice) if _stops(fault, target) else fault for fault in found]
    return tuple(advised), told_apart(found)


def _is_about(verdict: Verdict, target: Target) -> bool:
    setting = (target.engine, str(target.version), target.gpu.name, target.tp, target.expert_parallel)
    return setting == (verdict.engine, verdict.version, verdict.gpu, verdict.tp, verdict.expert_parallel)


def _stops(fault: Fault, target: Target) -> bool:
    return fault.is_error and fault.data.get("target") == target


def _with_fix(fault: Fault, verdict: Verdict, advice: Advice) -> Fault:
    """The fault with the remedies as its fix. If only the TP size is at fault, those that work come first."""
    if fault.rule is TP_MISALIGNED and verdict.working_tp:
        fix = ways_to_convert(advice.remedies) if advice.remedies else f"No conversion helps at TP {verdict.tp}."
        return replace(fault, fix=f"As it is, the checkpoint works at TP {any_of(verdict.working_tp)}. {fix}")
    if advice.remedies:
        return replace(fault, fix=ways_to_convert(advice.remedies))
    if advice.other_tp and fault.rule is not TP_MISALIGNED:
        ways = ways_to_convert(advice.remedies_at_other_tp)
        return replace(
            fault, fix=f"No conversion helps at TP {verdict.tp}, but one does at TP {advice.other_tp}. {ways}"
        )
    return replace(fault, fix=advice.otherwise)


def ways_to_convert(remedies: Sequence[Remedy]) -> str:
    """A sentence for each remedy, with its command, its exactness and its size."""
    first, *others = map(_described, remedies)
    return " ".join([f"Run {first}.", *(f"Or run {other}." for other in others)])


def _described(remedy: Remedy) -> str:
    notes = [_EXACTNESS[remedy.exactness], size(remedy.bytes)]
    if remedy.choice == "--act-order plugin":
        notes.append("to be served with gptqkit installed beside vLLM")
    if remedy.status == "unknown":
        notes.append("with an unknown verdict")
    return f"`{remedy.command}` ({', '.join(notes)})"
