"""The command that runs the model: `probe`."""

import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.sources.hub import Source, resolve
from gptqkit.formats.workers import Workers
from gptqkit.validators.arguments import read_options, system_errors
from gptqkit.validators.engines.verdict import parse_target
from gptqkit.validators.findings import rules_named
from gptqkit.validators.probe import text  # noqa: F401 (it registers the text of the report)
from gptqkit.validators.probe.prompts import DEFAULT_LENGTHS
from gptqkit.validators.probe.records import ProbeReport, Thresholds

DEFAULT_TIMEOUT = 120.0
_LONGEST_TIMEOUT = 86400
_MOST_TOKENS, _MOST_CHARACTERS = 1 << 18, 1 << 24
_BASE_DEFAULTS = (Thresholds.max_error_ratio, Thresholds.max_kl, Thresholds.min_agreement)


def probe(
    source: Source,
    *,
    prompt: str | Sequence[str] = (),
    text_file: Source | Sequence[Source] = (),
    length: int | Sequence[int] = (),
    against: Source | None = None,
    engine: str | None = None,
    gpu: str | None = None,
    tp: int | None = None,
    endpoint: str | None = None,
    served_model: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    max_perplexity: float | None = Thresholds.max_perplexity,
    max_error_ratio: float = Thresholds.max_error_ratio,
    max_kl: float = Thresholds.max_kl,
    min_agreement: float = Thresholds.min_agreement,
    server_tolerance: float | None = Thresholds.server_tolerance,
    ignore: Iterable[str] = (),
    zero_rule: str | None = None,
    zero_format: str | None = None,
    revision: str | None = None,
    progress: bool = False,
) -> ProbeReport:
    """Run the checkpoint on the CPU, and hold it against a base model, an engine's kernel or a running server.

    `revision` is the source's. The server's key, if it needs one, is read from GPTQKIT_API_KEY.
    Raises CannotRunError for a bad argument, a model that transformers cannot run, or a server that does not answer.
    """
    from gptqkit.validators.probe.endpoint import Endpoint

    if (gpu or tp is not None) and not engine:
        raise CannotRunError("--gpu and --tp describe an engine's setting.", "Add --for ENGINE, such as --for vllm.")
    if endpoint is None and (served_model or server_tolerance is not None):
        raise CannotRunError("--served-model and --server-tolerance are about a server.", "Add --endpoint URL.")
    if against is None and (max_error_ratio, max_kl, min_agreement) != _BASE_DEFAULTS:
        message = "--max-error-ratio, --max-kl and --min-agreement are limits on the distance from a base."
        raise CannotRunError(message, "Add --against BASE.")
    lengths = [length] if isinstance(length, int) else list(length) or list(DEFAULT_LENGTHS)
    for each in lengths:
        _check_range("--length", each, 2, _MOST_TOKENS)
    _check_range("--timeout", timeout, 0.001, _LONGEST_TIMEOUT)
    _check_range("--max-perplexity", max_perplexity, 1)
    _check_range("--max-error-ratio", max_error_ratio, 1)
    _check_range("--max-kl", max_kl, 0)
    _check_range("--min-agreement", min_agreement, 0, 1)
    _check_range("--server-tolerance", server_tolerance, 0)
    thresholds = Thresholds(max_perplexity, max_error_ratio, max_kl, min_agreement, server_tolerance)
    options, ignored = read_options(zero_rule, zero_format), rules_named(ignore)
    target = parse_target(engine, gpu, tp) if engine else None
    server = None if endpoint is None else Endpoint.parse(endpoint, served_model, timeout)
    with system_errors():
        texts = _texts(prompt, text_file)
        folder, base = resolve(source, revision), None if against is None else resolve(against)
        # Last, so that a bad argument is refused without the seconds that importing torch takes.
        from gptqkit.validators.probe.run import Request, probe_folder

        request = Request(options, ignored, texts, lengths, thresholds, target, server)
        return probe_folder(folder, base, request, Workers(progress=progress))


def _check_range(flag: str, value: float | None, low: float, high: float = math.inf) -> None:
    if value is not None and not low <= value <= high:
        allowed = f"{low:g} or more" if high == math.inf else f"a value from {low:g} to {high:g}"
        raise CannotRunError(f"{flag} is {value:g}.", f"Give {allowed}.")


def _texts(prompt: str | Sequence[str], text_file: Source | Sequence[Source]) -> dict[str, str]:
    prompts = [prompt] if isinstance(prompt, str) else prompt
    texts = {f"prompt {number}": each for number, each in enumerate(prompts, 1)}
    for path in [text_file] if isinstance(text_file, str | os.PathLike) else text_file:
        try:
            with Path(path).open(encoding="utf-8-sig") as file:
                texts[os.fspath(path)] = file.read(_MOST_CHARACTERS)
        except UnicodeDecodeError:
            raise CannotRunError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
    return texts
