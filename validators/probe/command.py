"""The command that runs the model: `probe`."""

import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.sources.resolve import Source, resolve
from gptqkit.formats.workers import Workers
from gptqkit.validators.arguments import read_options, system_errors
from gptqkit.validators.engines.choice import parse_target
from gptqkit.validators.findings import Policy, rules_named
from gptqkit.validators.probe.prompts import DEFAULT_LENGTHS, SHORTEST_PROMPT
from gptqkit.validators.probe.records import DEFAULT_TIMEOUT, ProbeReport, Thresholds

_SHORTEST_TIMEOUT = 0.001
_LONGEST_TIMEOUT = 86400
_LONGEST_PROMPT = 1 << 18  # tokens
_MOST_CHARACTERS_READ = 1 << 24  # of a text file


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
    # Imported here, so that other commands do not wait for the HTTP client.
    from gptqkit.validators.probe.endpoint import Endpoint
    from gptqkit.validators.probe.request import ProbeRequest

    thresholds = Thresholds(max_perplexity, max_error_ratio, max_kl, min_agreement, server_tolerance)
    if (gpu or tp is not None) and not engine:
        raise CannotRunError("--gpu and --tp describe an engine's setting.", "Name the engine, as in `--for vllm`.")
    if endpoint is None and (served_model or server_tolerance is not None):
        fix = "Add the server's address, as in `--endpoint http://127.0.0.1:8000/v1`."
        raise CannotRunError("--served-model and --server-tolerance are about a server.", fix)
    if against is None and _limits_distance_from_base(thresholds):
        message = "--max-error-ratio, --max-kl and --min-agreement are limits on the distance from a base."
        raise CannotRunError(message, "Add `--against` with the path or Hub id of the unquantized model.")
    lengths = _checked_lengths(length)
    _check_range("--timeout", timeout, _SHORTEST_TIMEOUT, _LONGEST_TIMEOUT)
    _check_thresholds(thresholds)

    options = read_options(zero_rule, zero_format)
    policy = Policy(ignored=rules_named(ignore))
    target = parse_target(engine, gpu, tp) if engine else None
    server = None if endpoint is None else Endpoint.parse(endpoint, served_model, timeout)
    with system_errors():
        request = ProbeRequest(options, policy, _read_texts(prompt, text_file), lengths, thresholds, target, server)
        folder = resolve(source, revision)
        base = None if against is None else resolve(against)
        # Last, so that a bad argument is refused without the seconds that importing torch takes.
        from gptqkit.validators.probe.run import probe_folder

        return probe_folder(folder, base, request, Workers(progress=progress))


def _limits_distance_from_base(thresholds: Thresholds) -> bool:
    """Whether a threshold that needs a base was changed from its default."""
    return (
        thresholds.max_error_ratio != Thresholds.max_error_ratio
        or thresholds.max_kl != Thresholds.max_kl
        or thresholds.min_agreement != Thresholds.min_agreement
    )


def _checked_lengths(given: int | Sequence[int]) -> list[int]:
    """The lengths of prompt that were asked for, or else the default ones."""
    lengths = [given] if isinstance(given, int) else list(given)
    for length in lengths:
        _check_range("--length", length, SHORTEST_PROMPT, _LONGEST_PROMPT)
    return lengths or list(DEFAULT_LENGTHS)


def _check_thresholds(thresholds: Thresholds) -> None:
    _check_range("--max-perplexity", thresholds.max_perplexity, low=1)
    _check_range("--max-error-ratio", thresholds.max_error_ratio, low=1)
    _check_range("--max-kl", thresholds.max_kl, low=0)
    _check_range("--min-agreement", thresholds.min_agreement, low=0, high=1)
    _check_range("--server-tolerance", thresholds.server_tolerance, low=0)


def _check_range(flag: str, value: float | None, low: float, high: float = math.inf) -> None:
    """Raise CannotRunError for a value that is out of range or NaN."""
    if value is None or low <= value <= high:
        return
    allowed = f"{low:g} or more" if high == math.inf else f"a value from {low:g} to {high:g}"
    raise CannotRunError(f"{flag} is {value:g}.", f"Give {allowed}.")


def _read_texts(prompt: str | Sequence[str], text_file: Source | Sequence[Source]) -> dict[str, str]:
    """The user's texts, by the names that the report gives them."""
    prompts = [prompt] if isinstance(prompt, str) else prompt
    paths = [text_file] if isinstance(text_file, str | os.PathLike) else text_file
    texts = {f"prompt {number}": content for number, content in enumerate(prompts, 1)}
    for path in paths:
        try:
            with Path(path).open(encoding="utf-8-sig") as file:
                texts[os.fspath(path)] = file.read(_MOST_CHARACTERS_READ)
        except UnicodeDecodeError:
            raise CannotRunError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
    return texts
