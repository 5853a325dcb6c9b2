"""What `validate` and `upload` ask of a checkpoint, from their arguments and the project's settings."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias, TypeVar

from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.sources.resolve import Source
from gptqkit.validators.engines.choice import parse_target
from gptqkit.validators.engines.target import EngineOptions, Target
from gptqkit.validators.findings import Policy, rules_named
from gptqkit.validators.project_settings import ProjectSettings, read_settings

Names: TypeAlias = str | Sequence[str] | None
Value = TypeVar("Value", str, int)


@dataclass(frozen=True)
class Requirements:
    """The rules that count, the engines that must serve it, and whether warnings fail."""

    policy: Policy
    targets: Sequence[Target] = ()
    strict: bool = False


def gather_requirements(
    engine: Names,
    gpu: Names,
    tp: int | Sequence[int] | None,
    engine_options: EngineOptions,
    strict: bool,
    select: Iterable[str],
    ignore: Iterable[str],
    settings: Source | None,
) -> Requirements:
    """Merge arguments with the project's settings. They replace its targets and selection, and add ignored rules."""
    project = read_settings(Path(settings), engine_options) if settings else ProjectSettings()
    targets = _every_combination(_as_list(engine), _as_list(gpu), _as_list(tp), engine_options)
    if engine_options.need_a_target and not (targets or project.targets):
        message = "--engine-python and --expert-parallel describe an engine's setting."
        raise CannotRunError(message, "Add --for ENGINE, such as --for vllm.")
    policy = Policy(
        selected=rules_named(select) or rules_named(project.select),
        ignored=rules_named(ignore) | rules_named(project.ignore),
    )
    return Requirements(policy, targets or project.targets, strict or project.strict)


def _every_combination(
    engines: list[str], gpus: list[str], tp_sizes: list[int], options: EngineOptions
) -> list[Target]:
    if (gpus or tp_sizes) and not engines:
        raise CannotRunError("--gpu and --tp describe an engine's setting.", "Add --for ENGINE, such as --for vllm.")
    gpus_or_default: Sequence[str | None] = gpus or [None]
    sizes_or_default: Sequence[int | None] = tp_sizes or [None]
    combinations = itertools.product(engines, gpus_or_default, sizes_or_default)
    return [parse_target(engine, gpu, tp, options) for engine, gpu, tp in combinations]


def _as_list(given: Value | Sequence[Value] | None) -> list[Value]:
    if isinstance(given, str | int):
        return [given]
    return list(given or ())
