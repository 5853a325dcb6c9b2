"""Ask a profile about a checkpoint."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from gptqkit.formats.config import CONFIG
from gptqkit.formats.faults import CheckpointError, Fault, errors_among
from gptqkit.formats.kernels.reasons import Limit
from gptqkit.formats.layouts.base import Encoding
from gptqkit.formats.model import Model, Place
from gptqkit.formats.rule import InEngines
from gptqkit.validators.audit import Audit
from gptqkit.validators.engines.dry_loads import dry_load
from gptqkit.validators.engines.loads import NOT_ASKED, Load
from gptqkit.validators.engines.memory.fit import memory_of
from gptqkit.validators.engines.memory.warning import weights_do_not_fit
from gptqkit.validators.engines.objections import CountedObjection, Objection, deciding
from gptqkit.validators.engines.records import Evidence, Status, Verdict
from gptqkit.validators.engines.registry import profile_of
from gptqkit.validators.engines.releases import objections_of_release
from gptqkit.validators.engines.rules import DRY_LOAD_FAILED, TP_MISALIGNED
from gptqkit.validators.engines.summary import ModelSummary
from gptqkit.validators.engines.tables import Table, table_of
from gptqkit.validators.engines.target import Target
from gptqkit.validators.engines.wording import finding_fix, finding_message, verdict_reason

TP_SIZES = (1, 2, 3, 4, 6, 8, 16)


# Verdicts


def judge_all(
    audit: Audit, targets: Sequence[Target], faults: Iterable[Fault]
) -> tuple[tuple[Verdict, ...], list[Fault]]:
    """Each target's verdict on a checkpoint that has these faults, and the faults that the engines add."""
    summary = audit.summary
    errors = errors_among(faults)
    verdicts = []
    added = []
    for target in targets:
        try:
            verdict, found = judge(summary, target, errors)
        except CheckpointError as error:
            return (), list(error.faults)
        verdicts.append(verdict)
        added += found
    return tuple(verdicts), added


def judge(
    summary: ModelSummary, target: Target, errors: Iterable[Fault] = (), planned: Encoding | None = None
) -> tuple[Verdict, list[Fault]]:
    """One target's verdict and the faults behind it.

    `errors` are those that the checkpoint has in any engine. For a dry load of a model that is not written yet,
    `planned` gives its files.
    """
    load = _load(summary, target, planned)
    found = load.before(objections_to(summary, target, load))
    damage = [fault for fault in errors if _stops_every_engine(fault)]
    objections = [counted.objection for counted in found]
    # An engine that has met the damage itself knows best what comes of it.
    if load.objection is None:
        objections = [*map(_as_objection, damage), *objections]
    worst = deciding(objections)
    status = worst.status if worst else "served"
    working_tp = () if damage else _working_tp(summary, target, load, planned)
    memory = memory_of(summary, target, partial(_can_split, summary, target, load, working_tp))
    verdict = Verdict(
        engine=target.engine,
        version=str(target.version),
        version_from=target.version_from,
        gpu=target.gpu.name,
        tp=target.tp,
        status=status,
        reason=verdict_reason(worst, found, len(summary.model.linears)) if worst else None,
        kernels=() if status == "refused" else load.kernels or _kernels(summary, target),
        working_tp=working_tp,
        evidence=_evidence(worst, target, load),
        expert_parallel=target.expert_parallel,
        float_type=load.float_type,
        draft_loads=load.draft_loads,
        memory=memory,
    )
    faults = []
    for counted in _merged(found):
        # The risks of serving do not matter where nothing is served.
        is_risk = counted.objection.is_caution and counted.objection.rule is not DRY_LOAD_FAILED
        if not (is_risk and status == "refused"):
            faults.append(_as_fault(counted, summary.model, target))
    if memory and memory.fits is False:
        faults.append(weights_do_not_fit(summary, target, memory))
    return verdict, faults


def objections_to(summary: ModelSummary, target: Target, load: Load = NOT_ASKED) -> list[CountedObjection]:
    """Everything that the tables hold against the checkpoint in the target's release."""

    def ask(checked: Target) -> list[CountedObjection]:
        return list(_ask_profile(summary, checked, load))

    return objections_of_release(ask, _table(target), target, load)


def _load(summary: ModelSummary, target: Target, planned: Encoding | None) -> Load:
    """The engine's own word. With a weights file unread, there is nothing whole to show it."""
    if not summary.model.complete:
        return NOT_ASKED
    return dry_load(profile_of(target.engine)(summary, target), planned)


def _ask_profile(summary: ModelSummary, target: Target, load: Load) -> Iterator[CountedObjection]:
    profile = profile_of(target.engine)(summary, target)
    if objection := profile.cannot_open():
        yield CountedObjection(objection, 1)
        # If the engine opens it after all, it may still misread the layers.
        if not load.overrules(objection):
            return
    for objection in (*profile.check_quantization_keys(), *profile.check_model()):
        yield CountedObjection(objection, 1)
    for modules in summary.like_modules:
        for objection in profile.check_modules(modules):
            yield CountedObjection(objection._replace(module=modules.first.name), modules.size)


def _stops_every_engine(error: Fault) -> bool:
    """Whether no engine serves a checkpoint with this error. Each profile judges a faulty config for itself."""
    if error.config_only:
        return error.rule.in_engines is InEngines.REFUSED_EVEN_IF_CONFIG_ONLY
    return error.rule.in_engines is not InEngines.NO_EFFECT


def _as_objection(damage: Fault) -> Objection:
    """What any engine does about an error of the checkpoint itself."""
    status: Status = "silently wrong" if damage.rule.in_engines is InEngines.MISREAD else "refused"
    return Objection(status, damage.rule, f"the checkpoint has an error ({damage.rule})", "checkpoint")


def _evidence(worst: Objection | None, target: Target, load: Load) -> Evidence:
    """What decided whether the checkpoint loads."""
    if worst and worst.status == "refused":
        return worst.evidence
    if load.decided:
        return "engine"
    return "table" if _table(target).release(target.version) else "source"


def _table(target: Target) -> Table:
    return table_of(profile_of(target.engine).package)


def _kernels(summary: ModelSummary, target: Target) -> tuple[str, ...]:
    """The names of the kernels that would run, in the order of their first layers."""
    profile = profile_of(target.engine)(summary, target)
    kernels = [profile.kernel(linear.name, linear.spec) for linear in summary.samples]
    return tuple(kernel.value for kernel in dict.fromkeys(kernels) if kernel)


def _working_tp(summary: ModelSummary, target: Target, load: Load, planned: Encoding | None) -> tuple[int, ...]:
    """Those of the usual TP sizes, and the target's own, at which nothing is known to stop it."""
    sizes = sorted({*TP_SIZES, target.tp})
    obstacles = {size: _obstacles(summary, replace(target, tp=size), load) for size in sizes}
    # What the engine has shown to be untrue at this size is no truer at another.
    overruled = {objection for objection in obstacles[target.tp] if load.overrules(objection)}
    working = [size for size in sizes if obstacles[size] <= overruled]
    if load.objection is None or target.tp not in working:
        return tuple(working)
    # The tables missed what stops it here, so they cannot vouch for the other sizes.
    loads = {size: _load(summary, replace(target, tp=size), planned) for size in working}
    return tuple(size for size in working if loads[size].decided and loads[size].objection is None)


def _can_split(summary: ModelSummary, target: Target, load: Load, working_tp: Sequence[int], tp: int) -> bool:
    """Whether this TP size works. For a checkpoint that none serves: whether the size adds no obstacle of its own."""
    if working_tp and tp in TP_SIZES:
        return tp in working_tp
    on_one_rank = {objection.rule for objection in _obstacles(summary, replace(target, tp=1), load)}
    on_many = {objection.rule for objection in _obstacles(summary, replace(target, tp=tp), load)}
    return on_many <= on_one_rank - {TP_MISALIGNED}


def _obstacles(summary: ModelSummary, target: Target, load: Load) -> set[Objection]:
    return {objection for objection, _ in objections_to(summary, target, load) if objection.stops_serving}


# Faults


def _merged(found: list[CountedObjection]) -> list[CountedObjection]:
    """One objection for each reason, placed at its first module and counting them all."""
    firsts: dict[Objection, Objection] = {}
    counts: Counter[Objection] = Counter()
    for objection, modules in found:
        anywhere = objection._replace(module=None, limit=Limit.OTHER)
        firsts.setdefault(anywhere, objection)
        counts[anywhere] += modules
    return [CountedObjection(firsts[anywhere], count) for anywhere, count in counts.items()]


def _as_fault(counted: CountedObjection, model: Model, target: Target) -> Fault:
    objection = counted.objection
    file, tensor = _place(model, objection.module) or (CONFIG, objection.module)
    data = {
        "target": target,
        "status": objection.status,
        "source": objection.source,
        "limit": objection.limit,
        "modules": counted.modules,
    }
    message = finding_message(counted, target)
    fix = finding_fix(objection, target)
    return Fault(objection.rule, message, file, tensor, fix=fix, cause=f"{target}: {objection.reason}", data=data)


def _place(model: Model, module: str | None) -> Place | None:
    """Where a module's codes are stored, if it is packed."""
    if module is None or module not in model.linears:
        return None
    return model.linears[module].places("codes")
