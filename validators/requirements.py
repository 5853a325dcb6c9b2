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

_NAME_AN_ENGINE = "Name the engine, such as with `--for vllm`."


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
    targets = every_combination(engine, gpu, tp, engine_options)
    if engine_options.need_a_target and not (targets or project.targets):
        message = "--engine-python and --expert-parallel describe an engine's setting."
        raise CannotRunError(message, _NAME_AN_ENGINE)
    policy = Policy(
        selected=rules_named(select) or rules_named(project.select),
        ignored=rules_named(ignore) | rules_named(project.ignore),
    )
    return Requirements(policy, targets or project.targets, strict or project.strict)


def every_combination(
    engine: Names, gpu: Names, tp: int | Sequence[int] | None, options: EngineOptions
) -> list[Target]:
    """A target for each engine on each GPU at each TP size."""
    engines = as_list(engine)
    gpus = as_list(gpu)
    tp_sizes = as_list(tp)
    if (gpus or tp_sizes) and not engines:
        raise CannotRunError("--gpu and --tp describe an engine's setting.", _NAME_AN_ENGINE)
    gpus_or_default: Sequence[str | None] = gpus or [None]
    sizes_or_default: Sequence[int | None] = tp_sizes or [None]
    combinations = itertools.product(engines, gpus_or_default, sizes_or_default)
    return [parse_target(*combination, options) for combination in combinations]


def as_list(given: Value | Sequence[Value] | None) -> list[Value]:
    """The values of an argument that may be one, several or none."""
    if isinstance(given, str | int):
        return [given]
    return list(given or ())
