"""Weigh what a probe's jobs found, and put it in one report."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gptqkit.formats.faults import Fault, errors_among
from gptqkit.formats.sources.folder import Folder
from gptqkit.validators.audit import Audit
from gptqkit.validators.findings import Policy, passes, to_findings
from gptqkit.validators.pasting import with_real_paths
from gptqkit.validators.probe.base import DivergenceOutcome, WeightsOutcome
from gptqkit.validators.probe.engine import EngineOutcome
from gptqkit.validators.probe.records import ModuleResult, ProbeReport, PromptResult
from gptqkit.validators.probe.reference import ReferenceOutcome
from gptqkit.validators.probe.rules import ACTIVATION_RANGE
from gptqkit.validators.probe.server import ServerOutcome
from gptqkit.validators.rules.skipped import CHECK_SKIPPED
from gptqkit.validators.workable import with_workable_fixes


@dataclass(frozen=True)
class Evidence:
    """The record of each job. Those that were not asked for are None."""

    static_faults: tuple[Fault, ...]  # found without running the model
    reference: ReferenceOutcome
    engine: EngineOutcome | None
    server: ServerOutcome | None
    base_predictions: DivergenceOutcome | None
    base_weights: WeightsOutcome | None
    # A warning for each quantization key that the run did not apply. With any, it may have run another model.
    unapplied_keys: tuple[Fault, ...] = ()

    def checkpoint_faults(self) -> list[Fault]:
        """The faults that lie in the checkpoint. Warnings that need no run are left to `validate`."""
        if self.unapplied_keys:
            skipped = [fault for fault in self.reference.faults if fault.rule is CHECK_SKIPPED]
            return [*errors_among(self.static_faults), *self.unapplied_keys, *skipped]
        faults = [*errors_among(self.static_faults), *self.reference.faults]
        if self.base_predictions:
            faults += self.base_predictions.faults
        if self.base_weights:
            faults += self.base_weights.faults
        return faults

    def engine_faults(self) -> list[Fault]:
        """The faults that lie in the engine or the server."""
        faults: list[Fault] = []
        if self.engine:
            faults += self.engine.faults
        if self.server and not self.unapplied_keys:
            faults += self.server.faults
        return faults


def assemble_report(
    audit: Audit, base: Folder | None, zero_rule: str | None, evidence: Evidence, policy: Policy
) -> ProbeReport:
    """The report of a checkpoint that ran."""
    folder = audit.model.folder
    faults = policy.apply(evidence.checkpoint_faults() + evidence.engine_faults())
    faults = with_workable_fixes(faults, audit, evidence.static_faults, policy)
    findings = to_findings(with_real_paths(faults, folder))
    overall = evidence.base_predictions.overall if evidence.base_predictions else None
    engine = evidence.engine
    return ProbeReport(
        ok=passes(findings),
        findings=findings,
        source=folder.title,
        verdict=_verdict(evidence, policy),
        zero_rule=zero_rule,
        base=base.title if base else None,
        kl_divergence=overall.kl if overall else None,
        top1_agreement=overall.top1_agreement if overall else None,
        engine=engine.verdict if engine else None,
        prompts=_prompt_results(evidence),
        modules=_module_results(evidence),
        rescale=engine.rescales if engine else (),
    )


def report_unrunnable(
    folder: Folder, base: Folder | None, zero_rule: str | None, faults: Sequence[Fault]
) -> ProbeReport:
    """The report of a checkpoint that these faults kept from running. No ignored rule can make it a pass."""
    return ProbeReport(
        ok=False,
        findings=to_findings(with_real_paths(faults, folder)),
        source=folder.title,
        verdict="the checkpoint is at fault, and cannot be run",
        zero_rule=zero_rule,
        base=base.title if base else None,
    )


def _verdict(evidence: Evidence, policy: Policy) -> str:
    """One sentence: a clause on the checkpoint, then those on its activations, the engine and the server."""
    clauses = [_checkpoint_clause(evidence, policy)]
    if any(fault.rule is ACTIVATION_RANGE for fault in policy.apply(evidence.checkpoint_faults())):
        clauses.append("its activations do not fit float16")
    if evidence.engine:
        clauses += evidence.engine.clauses
    if evidence.server and evidence.unapplied_keys:
        clauses.append("the server cannot be judged by that run")
    elif evidence.server:
        clauses.append(evidence.server.clause)
    return "; ".join(clauses)


def _checkpoint_clause(evidence: Evidence, policy: Policy) -> str:
    errors = errors_among(evidence.checkpoint_faults())
    if counted := policy.apply(errors):
        rules = ", ".join(dict.fromkeys(fault.rule.name for fault in counted))
        if all(fault.config_only for fault in counted):
            return f"the checkpoint runs, but its config or index is at fault ({rules})"
        return f"the checkpoint is at fault ({rules})"
    if errors:
        return "the checkpoint has only the faults that were ignored"
    if evidence.unapplied_keys:
        keys = ", ".join(dict.fromkeys(f"`{fault.data['key']}`" for fault in evidence.unapplied_keys))
        return f"the checkpoint ran without {keys}, so the run shows neither that it is sound nor that it is at fault"
    if evidence.reference.vouches:
        return "the checkpoint is sound"
    return "the checkpoint runs, but the run cannot vouch for it"


def _prompt_results(evidence: Evidence) -> tuple[PromptResult, ...]:
    """The reference's figures for each prompt, with the server's and the base's beside them."""
    results = []
    for index, result in enumerate(evidence.reference.prompts):
        if evidence.server and (agreement := evidence.server.by_prompt[index]):
            gap = _finite_or_none(agreement.gap)
            result = replace(result, server_check=agreement.check, server_gap=gap, server_agrees=agreement.agrees)
        if evidence.base_predictions and (divergence := evidence.base_predictions.by_prompt[index]):
            result = replace(result, kl_divergence=divergence.kl, top1_agreement=divergence.top1_agreement)
        results.append(result)
    return tuple(results)


def _module_results(evidence: Evidence) -> tuple[ModuleResult, ...]:
    """The modules that were compared with a base, or else the packed ones, each with its headroom if measured."""
    results = {}
    if evidence.base_weights:
        for distance in evidence.base_weights.distances:
            name = distance.weight.name
            results[name] = ModuleResult(name, _finite_or_none(distance.error), _finite_or_none(distance.expected))
    if not results:
        results = {name: ModuleResult(name) for name in evidence.reference.packed_modules}
    if evidence.engine:
        for name, sums in evidence.engine.sums.items():
            results[name] = replace(results[name], headroom=sums.headroom, emulated=sums.emulated)
    return tuple(results.values())


def _finite_or_none(value: float | None) -> float | None:
    """JSON has no NaN or infinity."""
    if value is None or not math.isfinite(value):
        return None
    return value
