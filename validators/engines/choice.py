"""Turn the flags that name an engine into a target."""

import os
from dataclasses import replace

from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.kernels.gpu import parse_gpu
from gptqkit.validators.engines.dry_loads import DRY_LOADERS
from gptqkit.validators.engines.installed import Installation, installed_here, installed_in
from gptqkit.validators.engines.registry import ENGINES, profile_of
from gptqkit.validators.engines.tables import table_of
from gptqkit.validators.engines.target import TABLES_ONLY, EngineOptions, Target, parse_version


def parse_target(
    engine: str, gpu: str | None = None, tp: int | None = None, options: EngineOptions = TABLES_ONLY
) -> Target:
    """Read ENGINE or ENGINE@VERSION. With no version it is the installed one, or else the newest known."""
    name, at, named_version = engine.strip().lower().partition("@")
    if name not in ENGINES:
        raise CannotRunError(f"There is no engine {name!r}.", f"Choose from {', '.join(ENGINES)}.")
    if tp is not None and tp < 1:
        raise CannotRunError(f"--tp is {tp}.", "Give 1 or more.")
    package = profile_of(name).package
    installed = _installation(package, options)
    if at:
        version = parse_version(named_version)
        version_from = "named"
    elif installed:
        version = parse_version(installed.version)
        version_from = "installed"
    else:
        version = table_of(package).releases[-1].version
        version_from = "newest known"
    python = None
    if options.dry_load and package in DRY_LOADERS and installed and installed.is_release(version):
        python = installed.python
    return Target(name, version, version_from, parse_gpu(gpu), tp or 1, options.expert_parallel, python)


def with_plugin(target: Target) -> Target | None:
    """The same target with our plugin installed, or None if its engine takes none. One that has it stays as it is."""
    engine = profile_of(target.engine).with_plugin
    if engine is None:
        return None
    return replace(target, engine=engine)


def _installation(package: str, options: EngineOptions) -> Installation | None:
    """Where the engine is installed. --engine-python speaks only for the engines that can be dry-loaded."""
    if options.python is None:
        return installed_here(package)
    # Looking for each of them also refuses a wrong path, whichever engine is named.
    there = {asked: installed_in(os.fspath(options.python), asked) for asked in DRY_LOADERS}
    return there.get(package) or installed_here(package)
