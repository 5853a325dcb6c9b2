"""The commands that only read: `validate`, `verify` and `inspect`."""

import itertools
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.sources.hub import Source, is_remote, resolve
from gptqkit.formats.workers import Workers
from gptqkit.validators.arguments import read_options, system_errors
from gptqkit.validators.engines.verdict import PROFILES, parse_target
from gptqkit.validators.findings import rules_named
from gptqkit.validators.inspect import InspectReport, inspect_folder
from gptqkit.validators.project_settings import ProjectSettings, read_settings
from gptqkit.validators.rules.catalogue import RULES
from gptqkit.validators.validate import Gate, ValidateReport, combine, validate_folder
from gptqkit.validators.verify import VerifyReport, verify_folders

Names = str | Sequence[str] | None


def make_gate(
    engine: Names,
    gpu: Names,
    tp: int | Sequence[int] | None,
    strict: bool,
    select: Iterable[str],
    ignore: Iterable[str],
    settings: Source | None,
) -> Gate:
    """Arguments replace the project's targets and selection, and add to its ignored rules."""
    project = read_settings(Path(settings)) if settings else ProjectSettings()
    engines, gpus = ([names] if isinstance(names, str) else list(names or ()) for names in (engine, gpu))
    sizes = [tp] if isinstance(tp, int) else list(tp or ())
    if (gpus or sizes) and not engines:
        raise CannotRunError("--gpu and --tp describe an engine's setting.", "Add --for ENGINE, such as --for vllm.")
    combinations = itertools.product(engines, gpus or [None], sizes or [None])  # type: ignore[list-item]
    targets = [parse_target(*combination) for combination in combinations] or project.targets
    chosen = rules_named(select) or rules_named(project.select) or frozenset(RULES)
    return Gate(chosen - rules_named(ignore) - rules_named(project.ignore), targets, strict or project.strict)


def validate(
    source: Source | Sequence[Source],
    *,
    engine: Names = None,
    gpu: Names = None,
    tp: int | Sequence[int] | None = None,
    headers_only: bool = False,
    strict: bool = False,
    select: Iterable[str] = (),
    ignore: Iterable[str] = (),
    zero_rule: str | None = None,
    zero_format: str | None = None,
    revision: str | None = None,
    settings: Source | None = None,
    statistics: bool = False,
    jobs: int | None = None,
    progress: bool = False,
) -> ValidateReport:
    """Find the faults of one or more checkpoints, and judge each for every `engine`, `gpu` and `tp` together.

    `settings` is a gptqkit.toml or pyproject.toml. Raises CannotRunError for a bad argument or a missing path.
    """
    sources = [source] if isinstance(source, str | os.PathLike) else list(source)
    if not sources:
        raise CannotRunError("No checkpoint was given.", "Give a folder, a weights file or a Hub id.")
    options, workers = read_options(zero_rule, zero_format, headers_only), Workers(jobs, progress)
    with system_errors():
        gate = replace(make_gate(engine, gpu, tp, strict, select, ignore, settings), statistics=statistics)
        folders = [resolve(each, revision, headers_only) for each in sources]
        return combine([validate_folder(folder, options, gate, workers) for folder in folders])


def verify(
    a: Source,
    b: Source,
    *,
    ignore: Iterable[str] = (),
    zero_rule: str | None = None,
    zero_format: str | None = None,
    revision: str | None = None,
    jobs: int | None = None,
    progress: bool = False,
) -> VerifyReport:
    """Prove two checkpoints equal, in any layouts. Raises CannotRunError for a bad argument or a missing path."""
    options, ignored, workers = read_options(zero_rule, zero_format), rules_named(ignore), Workers(jobs, progress)
    with system_errors():
        return verify_folders(resolve(a, revision), resolve(b, revision), options, ignored, workers)


def inspect(
    source: Source,
    *,
    gpu: str | None = None,
    tp: int | None = None,
    ignore: Iterable[str] = (),
    zero_rule: str | None = None,
    zero_format: str | None = None,
    revision: str | None = None,
    progress: bool = False,
) -> InspectReport:
    """Say what a checkpoint is and which engines serve it. It reads no codes, and on the Hub only headers."""
    options, ignored = read_options(zero_rule, zero_format), rules_named(ignore)
    targets = [parse_target(engine, gpu, tp) for engine in PROFILES]
    with system_errors():
        folder = resolve(source, revision, headers_only=True)
        options = replace(options, headers_only=is_remote(folder))
        return inspect_folder(folder, options, ignored, targets, Workers(progress=progress))
