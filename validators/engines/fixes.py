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
from gptqkit.validators.reports.words import size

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
    fix = ways_to_convert(advice.remedies) if advice.remedies else advice.otherwise
    if fault.rule is not TP_MISALIGNED or not verdict.working_tp:
        return replace(fault, fix=fix)
    if not advice.remedies:
        fix = f"No conversion makes it work at TP {verdict.tp}."
    sizes = " or ".join(map(str, verdict.working_tp))
    return replace(fault, fix=f"As it is, the checkpoint works at TP {sizes}. {fix}")


def ways_to_convert(remedies: Sequence[Remedy]) -> str:
    """A sentence with each remedy's command, exactness and size."""
    if len(remedies) == 1:
        return f"Run {_described(remedies[0])}."
    return f"Run one of these: {'; '.join(map(_described, remedies))}."


def _described(remedy: Remedy) -> str:
    doubt = ", with an unknown verdict" if remedy.status == "unknown" else ""
    return f"`{remedy.command}` ({_EXACTNESS[remedy.exactness]}, {size(remedy.bytes)}{doubt})"
