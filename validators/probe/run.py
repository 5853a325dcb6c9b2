"""Is it the checkpoint or the engine? The order of a probe's jobs.

The reference run always happens (reference.py). An engine (engine.py), a server (server.py) and a base model (base.py)
are each held against it if the request names one. Every job returns a record, and report.py weighs them.
"""

from dataclasses import dataclass, replace
from typing import Any

from gptqkit.formats.architectures.meta_model import quiet_transformers
from gptqkit.formats.faults import CannotRunError, CheckpointError, Fault
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.workers import Workers
from gptqkit.validators.probe.base import compare_predictions, compare_weights
from gptqkit.validators.probe.completions import GREEDY_TOKENS, Answer, Server
from gptqkit.validators.probe.engine import judge_engine
from gptqkit.validators.probe.headroom import KernelWatch
from gptqkit.validators.probe.opening import Checkpoint, open_base, open_checkpoint, scan_values
from gptqkit.validators.probe.prompts import SHORTEST_PROMPT, Prompt, load_tokenizer, make_prompts
from gptqkit.validators.probe.records import ProbeReport
from gptqkit.validators.probe.reference import judge_reference, predict
from gptqkit.validators.probe.report import Evidence, assemble_report, report_unrunnable
from gptqkit.validators.probe.request import ProbeRequest
from gptqkit.validators.probe.server import judge_server
from gptqkit.validators.probe.streamed_model import StreamedModel
from gptqkit.validators.probe.weight_error import WeightComparison
from gptqkit.validators.rules.quantization_keys import QUANTIZATION_KEY_UNKNOWN, key_fault, unknown_keys_of
from gptqkit.validators.scan import check_unchanged


@dataclass(frozen=True)
class _Setup:
    """What the jobs work with. A part is None if its job was not asked for."""

    prompts: list[Prompt]
    answers: list[Answer]  # the server's, one for each prompt; blank without a server
    server: Server | None
    watch: KernelWatch | None
    comparison: WeightComparison | None


def probe_folder(folder: Folder, base: Folder | None, request: ProbeRequest, workers: Workers) -> ProbeReport:
    """Probe one checkpoint. One that is too damaged to run gets a report of the faults that stopped it."""
    zero_rule = None
    with quiet_transformers():
        try:
            checkpoint = open_checkpoint(folder, request.options, request.policy, workers)
            zero_rule = checkpoint.audit.model.zero_rule
            setup = _set_up(checkpoint, base, request, workers)
            evidence = _run_jobs(checkpoint, setup, request, workers)
        except CheckpointError as error:
            return report_unrunnable(folder, base, zero_rule, error.faults)
    return assemble_report(checkpoint.audit, base, zero_rule, evidence, request.policy)


def _set_up(checkpoint: Checkpoint, base: Folder | None, request: ProbeRequest, workers: Workers) -> _Setup:
    """Ready every job, so that whatever would stop one does so before the long run."""
    folder = checkpoint.audit.model.folder
    models = [checkpoint.streamed]
    comparison = None
    if base:
        base_model = open_base(base, request.options, request.policy, workers)
        models.append(base_model)
        comparison = WeightComparison(checkpoint.streamed, base_model, checkpoint.audit.blueprint)

    tokenizer = _find_tokenizer(folder, base, request)
    server = None
    if request.endpoint:
        server = Server(request.endpoint, tokenizer, checkpoint.streamed.vocabulary)
    prompts = _prompts_that_fit(tokenizer, models, server, request)

    watch = None
    if request.target:
        watch = KernelWatch(checkpoint.audit, request.target)
        watch.check_covers(len(prompt.ids) for prompt in prompts)

    if server is None:
        return _Setup(prompts, [Answer()] * len(prompts), None, watch, comparison)
    transcript = server.ask_all(prompts, workers)
    return _Setup(transcript.prompts, transcript.answers, server, watch, comparison)


def _run_jobs(checkpoint: Checkpoint, setup: _Setup, request: ProbeRequest, workers: Workers) -> Evidence:
    """Run the model, then each job that was asked for."""
    thresholds = request.thresholds
    model = checkpoint.streamed
    comparison = setup.comparison

    static_faults = scan_values(checkpoint.audit, workers)
    continuations = [answer.continuation for answer in setup.answers]
    predictions = predict(model, setup.prompts, continuations, setup.watch, workers, keep_all=comparison is not None)
    static_faults += check_unchanged(model.stored.folder)
    reference = judge_reference(model, predictions, thresholds.max_perplexity)

    engine = None
    if setup.watch:
        engine = judge_engine(checkpoint.audit, setup.watch, request.policy.apply(static_faults), reference.all_finite)

    server = None
    if setup.server:
        server = judge_server(setup.server, setup.answers, predictions, thresholds.server_tolerance)

    base_predictions = None
    base_weights = None
    if comparison:
        base_predictions = compare_predictions(comparison.base, predictions, thresholds, workers)
        del predictions  # they hold every logit, and comparing weights needs that memory
        base_weights = compare_weights(comparison, thresholds.max_error_ratio, workers)

    models = [model, comparison.base] if comparison else [model]
    unapplied = tuple(request.policy.apply(_unapplied_keys(models)))
    return Evidence(tuple(static_faults), reference, engine, server, base_predictions, base_weights, unapplied)


def _unapplied_keys(models: list[StreamedModel]) -> list[Fault]:
    """A warning for each unknown quantization key, such as a rotation, of the models that ran."""
    faults = []
    for model in models:
        for key in unknown_keys_of(model.stored):
            message = f"The run did not apply {key} of {model.title}, so its figures were not judged."
            fault = key_fault(QUANTIZATION_KEY_UNKNOWN, key, message, "not applied")
            fix = f"Run it with the library that quantized it. If it has no effect, add `--ignore {fault.rule.name}`."
            faults.append(replace(fault, fix=fix))
    return faults


def _find_tokenizer(folder: Folder, base: Folder | None, request: ProbeRequest) -> Any:
    """The checkpoint's tokenizer, or else the base's, or else None."""
    tokenizer = load_tokenizer(folder)
    if tokenizer is None and base:
        tokenizer = load_tokenizer(base)
    if tokenizer is None and request.thresholds.max_perplexity is not None:
        message = f"{folder.title} has no tokenizer that loads, so --max-perplexity cannot be judged."
        raise CannotRunError(message, "Copy the base model's tokenizer files into it.")
    return tokenizer


def _prompts_that_fit(
    tokenizer: Any, models: list[StreamedModel], server: Server | None, request: ProbeRequest
) -> list[Prompt]:
    """The prompts, cut to what every model and the server take."""
    stated_limits = [model.longest_input for model in models]
    reserved = 0
    if server:
        stated_limits.append(server.longest_input)
        reserved = GREEDY_TOKENS
    limits = [max(limit - reserved, SHORTEST_PROMPT) for limit in stated_limits if limit and limit > 0]
    lengths = sorted({min([length, *limits]) for length in request.lengths})

    vocabulary = min(model.vocabulary for model in models)
    prompts = make_prompts(tokenizer, request.texts, lengths, vocabulary)
    largest_token = max(max(prompt.ids) for prompt in prompts)
    if largest_token >= vocabulary:
        message = f"The prompts hold token {largest_token}, but an embedding has only {vocabulary} rows."
        raise CannotRunError(message, "Check that the tokenizer and any base belong to this model.")
    return prompts
