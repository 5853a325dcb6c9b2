"""Ask a profile about a checkpoint."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from gptqkit.formats.config import CONFIG
from gptqkit.formats.faults import CannotRunError, CheckpointError, Fault, errors_among
from gptqkit.formats.rule import InEngines, Rule
from gptqkit.validators.engines.exllamav2 import Exllamav2
from gptqkit.validators.engines.lmdeploy import Lmdeploy
from gptqkit.validators.engines.plugin import VllmWithPlugin
from gptqkit.validators.engines.profile import Objection, Profile, Status
from gptqkit.validators.engines.rules import (
    ENGINE_CANNOT_LOAD,
    ENGINE_DEFECT,
    ENGINE_VERSION_UNKNOWN,
    SCHEME_UNSUPPORTED,
    TP_MISALIGNED,
)
from gptqkit.validators.engines.sglang import Sglang
from gptqkit.validators.engines.summary import ModelSummary
from gptqkit.validators.engines.target import Target, dotted, parse_gpu, parse_version
from gptqkit.validators.engines.transformers import Transformers
from gptqkit.validators.engines.vllm import Vllm
from gptqkit.validators.rules.subject import Subject

PROFILES: dict[str, type[Profile]] = {
    "vllm": Vllm,
    "vllm+gptqkit": VllmWithPlugin,
    "lmdeploy": Lmdeploy,
    "exllamav2": Exllamav2,
    "transformers": Transformers,
    "sglang": Sglang,
}
_TP_SIZES = (1, 2, 3, 4, 6, 8, 16)


@dataclass(frozen=True)
class Verdict:
    """`version_from` is "named", "installed" or "newest known"."""

    engine: str
    version: str
    version_from: str
    gpu: str
    tp: int
    status: Status
    reason: str | None
    kernels: tuple[str, ...]
    working_tp: tuple[int, ...]


def parse_target(engine: str, gpu: str | None = None, tp: int | None = None) -> Target:
    name, at, named = engine.strip().lower().partition("@")
    if name not in PROFILES:
        raise CannotRunError(f"There is no engine {name!r}.", f"Choose from {', '.join(PROFILES)}.")
    if tp is not None and tp < 1:
        raise CannotRunError(f"--tp is {tp}.", "Give 1 or more.")
    profile = PROFILES[name]
    stated = named if at else _installed_version(profile.package)
    origin = "named" if at else "installed" if stated else "newest known"
    return Target(name, profile.newest if stated is None else parse_version(stated), origin, parse_gpu(gpu), tp or 1)


def with_plugin(target: Target) -> Target | None:
    """The same target with our plugin installed, or None if its engine takes none. One that has it stays as it is."""
    engine = PROFILES[target.engine].with_plugin
    if engine is None:
        return None
    return replace(target, engine=engine)


def _installed_version(package: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def objections_to(summary: ModelSummary, target: Target) -> Iterator[tuple[Objection, int]]:
    """Each with the number of modules that it concerns."""
    profile = PROFILES[target.engine](summary, target)
    if closed := profile.cannot_open():
        yield closed, 1
        return
    yield from ((objection, 1) for objection in profile.check_model())
    for kind in summary.kinds:
        yield from ((objection._replace(module=kind.first.name), kind.size) for objection in profile.check_kind(kind))


def judge(summary: ModelSummary, target: Target, errors: Iterable[Fault] = ()) -> tuple[Verdict, list[Fault]]:
    """`errors` are those that the checkpoint has whatever the engine."""
    found = list(objections_to(summary, target))
    damage = [
        fault
        for fault in errors
        if not fault.config_only or fault.rule.in_engines is InEngines.REFUSED_EVEN_IF_CONFIG_ONLY
    ]
    damage = [fault for fault in damage if fault.rule.in_engines is not InEngines.NO_EFFECT]
    outcomes: list[tuple[Status, str | None]] = [
        (objection.status, objection.reason) for objection, _ in found if objection.status != "served"
    ]
    outcomes[:0] = [
        (
            "silently wrong" if fault.rule.in_engines is InEngines.MISREAD else "refused",
            f"the checkpoint has an error ({fault.rule})",
        )
        for fault in damage[:100]
    ]
    # A load that fails never gets as far as answering wrongly.
    status, reason = min(outcomes, key=lambda outcome: outcome[0] != "refused", default=("served", None))
    working = [
        size
        for size in sorted({*_TP_SIZES, target.tp})
        if not damage
        and all(objection.status == "served" for objection, _ in objections_to(summary, replace(target, tp=size)))
    ]
    profile = PROFILES[target.engine](summary, target)
    kernels = [profile.kernel(kind.first.name, kind.first.spec) for kind in summary.kinds if status != "refused"]
    verdict = Verdict(
        target.engine,
        dotted(target.version),
        target.version_from,
        target.gpu.name,
        target.tp,
        status,
        reason,
        tuple(dict.fromkeys(filter(None, kernels))),
        tuple(working),
    )
    return verdict, [*_version_notes(target), *_as_faults(summary, target, found, status, working)]


def judge_all(
    subject: Subject, targets: Sequence[Target], faults: Iterable[Fault]
) -> tuple[tuple[Verdict, ...], list[Fault]]:
    """Each target's verdict on a checkpoint that has these faults, and the faults that the engines add."""
    summary = ModelSummary(subject.model, subject.blueprint, subject.options.headers_only)
    errors = errors_among(faults)
    try:
        judged = [judge(summary, target, errors) for target in targets]
    except CheckpointError as error:
        return (), list(error.faults)
    return tuple(verdict for verdict, _ in judged), [fault for _, found in judged for fault in found]


def _version_notes(target: Target) -> Iterator[Fault]:
    profile = PROFILES[target.engine]
    if target.version[:2] > profile.newest[:2]:
        yield Fault(ENGINE_VERSION_UNKNOWN, f"{target} is newer than {dotted(profile.newest)}, the newest known.")
    elif not target.since(*profile.oldest):
        yield Fault(ENGINE_VERSION_UNKNOWN, f"{target} is older than {dotted(profile.oldest)}, the oldest known.")


def _as_faults(
    summary: ModelSummary, target: Target, found: list[tuple[Objection, int]], status: Status, working: list[int]
) -> Iterator[Fault]:
    """One fault for each reason, however many modules it concerns."""
    counts: dict[tuple[str, Rule, str, str], tuple[str | None, int]] = {}
    for objection, size in found:
        first, count = counts.get(objection[:4], (objection.module, 0))
        counts[objection[:4]] = first, count + size
    flags = f"--for {target.engine}@{dotted(target.version)} --gpu {target.gpu.name}" + f" --tp {target.tp}" * (
        target.tp > 1
    )
    for (own_status, rule, reason, source), (module, count) in counts.items():
        if own_status == "served" and status == "refused":
            continue
        verb = {"refused": " refuses it", "silently wrong": " loads it and answers wrongly", "served": ""}[own_status]
        extent = f" That holds for {count:,} modules." if count > 1 else ""
        linear = summary.model.linears.get(module or "")
        file, tensor = (linear and linear.places("codes")) or (CONFIG, module)
        fix = None
        if rule == TP_MISALIGNED:
            sizes = f"Use --tp {' or '.join(map(str, working))}, or run" if working else "Run"
            fix = f"{sizes} `gptqkit convert SRC DST {flags}` to split groups or pad where that helps."
        elif rule in (SCHEME_UNSUPPORTED, ENGINE_CANNOT_LOAD, ENGINE_DEFECT):
            fix = f"`gptqkit convert SRC DST {flags}` rewrites it exactly, where that is possible."
        yield Fault(rule, f"{target}{verb}: {reason} ({source}).{extent}", file, tensor, fix)
