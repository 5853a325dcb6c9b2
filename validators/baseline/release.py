"""Open a release, as far as it can be read."""

import os
from dataclasses import dataclass, replace

from gptqkit.formats.config import ModelConfig
from gptqkit.formats.config_files import read_config
from gptqkit.formats.faults import CannotRunError, CheckpointError, Fault
from gptqkit.formats.layouts.reading import ReadOptions
from gptqkit.formats.layouts.registry import LAYOUTS
from gptqkit.formats.model import Model
from gptqkit.formats.quantization_config import QuantizationConfig
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.sources.resolve import Source, is_remote, resolve
from gptqkit.formats.sources.suffixes import PICKLE_SUFFIXES, SAFETENSORS_SUFFIX
from gptqkit.formats.tokenizer.stored import StoredTokenizer
from gptqkit.formats.workers import Workers
from gptqkit.validators.audit import Audit, audit_folder


@dataclass(frozen=True)
class Release:
    """One side of a comparison. If its weights cannot all be listed, `problem` says why and `audit` is None."""

    model: Model
    tokenizer: StoredTokenizer
    audit: Audit | None
    problem: str = ""

    @property
    def folder(self) -> Folder:
        return self.model.folder

    @property
    def is_checkpoint(self) -> bool:
        """Whether its config or its weights can be read, so that there is a model to compare."""
        return self.audit is not None or not self.model.config.is_empty


def resolve_baseline(source: Source) -> Folder:
    """List a folder, or HUB_ID[@REVISION] without downloading its weights. A local path wins over a Hub id."""
    if isinstance(source, str) and not os.path.lexists(source):
        repo, _, revision = source.partition("@")
        if revision and not os.path.lexists(repo):
            return replace(resolve(repo, revision, headers_only=True), title=source)
    return resolve(source, headers_only=True)


def open_baseline(source: Source, options: ReadOptions, workers: Workers) -> Release:
    """Open what --baseline names. Raises CannotRunError if there is nothing in it to compare with."""
    release = open_release(resolve_baseline(source), options, workers)
    if not release.is_checkpoint:
        message = f"{release.folder.title} holds no checkpoint that can be read. {release.problem}"
        raise CannotRunError(message, "Give --baseline the last release's folder, or its Hub id.")
    return release


def open_release(folder: Folder, options: ReadOptions, workers: Workers) -> Release:
    """Audit a release, by its headers if it is on the Hub. If that fails, its other files can still be compared."""
    if is_remote(folder):
        options = replace(options, headers_only=True)
    if _has_only_remote_pickles(folder):
        return _without_weights(folder, "Its weights are pickles, which have no header to read alone.")
    try:
        audit = audit_folder(folder, options, workers)
    except CheckpointError as error:
        return _without_weights(folder, describe(error.faults[-1]))
    model = audit.model
    if model.unreadable or not model.complete:
        cause = next((fault for fault in audit.faults if fault.fatal), None)
        problem = describe(cause) if cause else "Some of its weights cannot be read."
        return Release(model, StoredTokenizer(folder), None, problem=problem)
    return Release(audit.standard.model, StoredTokenizer(folder), audit)


def describe(fault: Fault) -> str:
    """A fault's file and message."""
    return f"{fault.file}: {fault.message}" if fault.file else fault.message


def _has_only_remote_pickles(folder: Folder) -> bool:
    names = [name for name in folder.files if "/" not in name]
    has_pickles = any(name.endswith(PICKLE_SUFFIXES) for name in names)
    return is_remote(folder) and has_pickles and not any(name.endswith(SAFETENSORS_SUFFIX) for name in names)


def _without_weights(folder: Folder, problem: str) -> Release:
    try:
        config, quantization, _ = read_config(folder)
    except CheckpointError:
        config, quantization = ModelConfig(), QuantizationConfig()
    model = Model(folder, LAYOUTS["dense"], config, quantization, complete=False)
    return Release(model, StoredTokenizer(folder), None, problem=problem)
