"""Is it the checkpoint or the engine? Run the model, and weigh the evidence."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gptqkit.formats.architectures.meta_model import quiet_transformers
from gptqkit.formats.faults import CannotRunError, CheckpointError, Fault, errors_among
from gptqkit.formats.reader import ReadOptions
from gptqkit.formats.rule import Rule
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.workers import Workers
from gptqkit.validators.engines.rules import FP16_OVERFLOW
from gptqkit.validators.engines.summary import ModelSummary
from gptqkit.validators.engines.target import Target
from gptqkit.validators.engines.verdict import judge_all
from gptqkit.validators.findings import passes, to_findings
from gptqkit.validators.legacy_audit import Audit
from gptqkit.validators.probe.endpoint import Endpoint
from gptqkit.validators.probe.headroom import KernelWatch, Sums
from gptqkit.validators.probe.predictions import Prediction, check_activations, check_quality
from gptqkit.validators.probe.prompts import Prompt, load_tokenizer, make_prompts
from gptqkit.validators.probe.records import ModuleResult, ProbeReport, PromptResult, Thresholds, at_lengths
from gptqkit.validators.probe.reference import Reference, Trace
from gptqkit.validators.probe.rules import ACTIVATION_RANGE, BASE_DIVERGENCE
from gptqkit.validators.probe.server import GREEDY_TOKENS, Answer, Server, check_server, server_clause
from gptqkit.validators.probe.weight_error import Comparison, Distance
from gptqkit.validators.probe.weights import Weights, skeleton
from gptqkit.validators.rules.skipped import CHECK_SKIPPED
from gptqkit.validators.rules.tokenizer import TOKENIZER_MISMATCH


@dataclass(frozen=True)
class Request:
    options: ReadOptions
    ignored: frozenset[Rule]
    texts: Mapping[str, str]
    lengths: Sequence[int]
    thresholds: Thresholds
    target: Target | None
    endpoint: Endpoint | None


def probe_folder(folder: Folder, base: Folder | None, request: Request, workers: Workers) -> ProbeReport:
    with quiet_transformers():
        return _Probe(folder, base, request, workers).run()


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


class _Probe:
    def __init__(self, folder: Folder, base: Folder | None, request: Request, workers: Workers) -> None:
        self.folder, self.base, self.request, self.workers = folder, base, request, workers
        self.report = ProbeReport(ok=False, source=folder.title, verdict="", base=base.title if base else None)
        self.faults: list[Fault] = []  # of the checkpoint
        self.engine_faults: list[Fault] = []
        self.vouched = False  # its predictions were judged, and are those of a working model
        self.clauses: list[str] = []  # of the verdict, after the one on the checkpoint

    def run(self) -> ProbeReport:
        try:
            self._probe()
        except CheckpointError as error:
            # Nothing was run, so no ignored rule can make this a pass.
            findings = to_findings([*self.faults, *error.faults])
            return replace(self.report, findings=findings, verdict="the checkpoint is at fault, and cannot be run")
        faults = self._counted(self.faults)
        findings = to_findings(faults + self._counted(self.engine_faults))
        verdict = "; ".join([self._on_checkpoint(faults), *self.clauses])
        return replace(self.report, ok=passes(findings), findings=findings, verdict=verdict)

    def _counted(self, faults: list[Fault]) -> list[Fault]:
        return [fault for fault in faults if fault.fatal or fault.rule not in self.request.ignored]

    def _on_checkpoint(self, faults: list[Fault]) -> str:
        errors = [fault for fault in faults if fault.is_error]
        if errors:
            rules = ", ".join(dict.fromkeys(fault.rule.name for fault in errors))
            if all(fault.config_only for fault in errors):
                return f"the checkpoint runs, but its config or index is at fault ({rules})"
            return f"the checkpoint is at fault ({rules})"
        if any(fault.is_error for fault in self.faults):
            return "the checkpoint has only the faults that were ignored"
        return "the checkpoint is sound" if self.vouched else "the checkpoint runs, but the run cannot vouch for it"

    def _probe(self) -> None:
        request = self.request
        audit, weights = self._open(self.folder, request.options)
        self.report = replace(self.report, zero_rule=audit.model.zero_rule)
        base = self._open_base(self.base) if self.base else None
        comparison = Comparison(weights, base, audit.blueprint) if base else None
        tokenizer = load_tokenizer(self.folder) or (load_tokenizer(self.base) if self.base else None)
        server = Server(request.endpoint, tokenizer, weights.vocabulary) if request.endpoint else None
        prompts = self._prompts(tokenizer, [weights, *([base] if base else [])], server)
        watch = KernelWatch(ModelSummary(audit.model, audit.blueprint), request.target) if request.target else None
        if watch:
            watch.check_covers(len(prompt.ids) for prompt in prompts)
        prompts, answers = server.ask_all(prompts, self.workers) if server else (prompts, [Answer()] * len(prompts))
        audit.scan()
        if any(fault.fatal for fault in audit.faults):
            raise CheckpointError(*errors_among(audit.faults))

        predictions = self._predict(weights, prompts, answers, watch)
        audit.check_unchanged()
        self.faults += [*errors_among(audit.faults), *check_activations(predictions)]
        fresh = weights.embedding_is_noise([token for prompt in prompts for token in prompt.ids])
        quality = list(check_quality(predictions, request.thresholds.max_perplexity, fresh))
        self.faults += [*quality, *_check_what_ran(weights)]
        self.vouched = not quality
        if any(fault.rule == ACTIVATION_RANGE for fault in self._counted(self.faults)):
            self.clauses.append("its activations do not fit float16")
        results = [_result(prediction) for prediction in predictions]
        distances: list[Distance] = []
        if watch and request.target:
            self._judge_engine(audit, watch, request.target, all(x.finite for x in predictions))
        if server:
            results = [self._with_server(server, *each) for each in zip(results, answers, predictions, strict=True)]
            self.engine_faults += check_server(results)
            self.clauses.append(server_clause(results))
        if base and comparison:
            results = self._with_base(base, results, predictions)
            del predictions
            ratio = request.thresholds.max_error_ratio
            distances = comparison.measure(ratio, self.workers)
            self.faults += [fault for distance in distances for fault in distance.faults(ratio)]
        modules = _modules(weights, distances, watch.sums if watch else {})
        self.report = replace(self.report, prompts=tuple(results), modules=modules)

    def _open(self, folder: Folder, options: ReadOptions) -> tuple[Audit, Weights]:
        audit = Audit(folder, options, self.workers, True)
        errors = [fault for fault in audit.faults if fault.is_error]
        if any(fault.fatal or fault.rule == TOKENIZER_MISMATCH for fault in self._counted(errors)):
            raise CheckpointError(*errors)
        module = skeleton(audit.model)
        try:
            return audit, Weights(audit.model, module)
        except CannotRunError:
            if errors:  # they say better what is missing
                raise CheckpointError(*errors) from None
            raise

    def _open_base(self, folder: Folder) -> Weights:
        try:
            audit, weights = self._open(folder, ReadOptions(self.request.options.zero_rule))
            audit.scan()
            if errors := [x for x in self._counted(audit.faults) if x.is_error and not x.config_only]:
                raise CheckpointError(*errors)
        except CheckpointError as error:
            first = error.faults[0]
            place = ": ".join(filter(None, (first.file, first.tensor)))
            message = f"The base {folder.title} has a fault of its own ({first.rule}, {place}): {first.message}"
            raise CannotRunError(message, "Run `gptqkit validate` on it.", first.file) from None
        return weights

    def _prompts(self, tokenizer: Any, models: list[Weights], server: Server | None) -> list[Prompt]:
        if tokenizer is None and self.request.thresholds.max_perplexity is not None:
            message = f"{self.folder.title} has no tokenizer that loads, so --max-perplexity cannot be judged."
            raise CannotRunError(message, "Copy the base model's tokenizer files into it.")
        stated = [*(model.longest_input for model in models), server.longest_input if server else None]
        limits = [max(limit - (GREEDY_TOKENS if server else 0), 2) for limit in stated if limit and limit > 0]
        lengths = sorted({min([length, *limits]) for length in self.request.lengths})
        vocabulary = min(model.vocabulary for model in models)
        prompts = make_prompts(tokenizer, self.request.texts, lengths, vocabulary)
        if (top := max(max(prompt.ids) for prompt in prompts)) >= vocabulary:
            message = f"The prompts hold token {top}, but an embedding has only {vocabulary} rows."
            raise CannotRunError(message, "Check that the tokenizer and any base belong to this model.")
        return prompts

    def _predict(
        self, weights: Weights, prompts: list[Prompt], answers: list[Answer], watch: KernelWatch | None
    ) -> list[Prediction]:
        traces = [Trace(x.ids + answer.continuation, len(x.ids)) for x, answer in zip(prompts, answers, strict=True)]
        found: dict[int, Prediction] = {}

        def finish(index: int, logits: Any) -> None:
            found[index] = Prediction.of(prompts[index], traces[index], logits, keep_all=self.base is not None)

        Reference(weights, traces, finish, watch if watch and watch.watched else None).run(self.workers, "running")
        return [found.pop(index) for index in range(len(prompts))]

    def _judge_engine(self, audit: Audit, watch: KernelWatch, target: Target, reached_all: bool) -> None:
        verdicts, objections = judge_all(audit.record, [target], self._counted(audit.faults))
        faults, rescale = watch.conclude()
        # `fp16-overflow` only says that overflow is possible, and that has now been measured.
        self.engine_faults += [x for x in objections if not (x.rule == FP16_OVERFLOW and watch.sums)] + faults
        self.report = replace(self.report, engine=verdicts[0] if verdicts else None, rescale=tuple(rescale))
        if any(fault.is_error for fault in objections):
            refuses = verdicts and verdicts[0].status == "refused"
            self.clauses.append(f"{target} {'refuses it' if refuses else 'misreads it'}")
        if lengths := {length for sums in watch.sums.values() for length in sums.overflows_at}:
            self.clauses.append(f"the exllama kernel of {target} overflows {at_lengths(lengths)}")
        elif watch.sums and reached_all:
            self.clauses.append(f"the exllama kernel of {target} does not overflow on these prompts")
        elif not watch.watched and not any(fault.is_error for fault in objections):
            self.clauses.append(f"{target} runs no module on exllama's float16 sums, so nothing was emulated")

    def _with_server(self, server: Server, result: PromptResult, answer: Answer, ours: Prediction) -> PromptResult:
        found = server.compare(answer, ours, self.request.thresholds.server_tolerance) if ours.finite else None
        if found is None:
            return result
        return replace(result, server_check=found.check, server_gap=_finite(found.gap), server_agrees=found.agrees)

    def _with_base(self, base: Weights, results: list[PromptResult], ours: list[Prediction]) -> list[PromptResult]:
        traces, found = [Trace(x.prompt.ids, x.length) for x in ours], dict[int, tuple[float, float]]()

        def finish(index: int, logits: Any) -> None:
            if place := traces[index].first_non_finite:
                message = f"The base {base.model.folder.title} gives NaN or infinity in {place}."
                raise CannotRunError(message, "Give a base that runs.")
            if ours[index].finite:
                found[index] = ours[index].divergence_from(logits)

        Reference(base, traces, finish).run(self.workers, "running the base")
        if tokens := sum(ours[index].length for index in found):
            kl, agreement = (
                sum(pair[n] * ours[index].length for index, pair in found.items()) / tokens for n in (0, 1)
            )
            self.report = replace(self.report, kl_divergence=kl, top1_agreement=agreement)
            self.faults += _check_divergence(kl, agreement, self.request.thresholds)
        return [
            replace(result, kl_divergence=found[index][0], top1_agreement=found[index][1]) if index in found else result
            for index, result in enumerate(results)
        ]


def _check_what_ran(weights: Weights) -> Iterator[Fault]:
    if weights.model.config.has_remote_code:
        message = f"It ran as transformers' {type(weights.module).__name__}. Its own code (`auto_map`) was not run."
        yield Fault(CHECK_SKIPPED, message, "config.json", fix="Nothing, unless that code computes something else.")
    if unused := weights.unused:
        message = f"transformers' model has no place for {len(unused):,} of the packed modules, so they were not run."
        yield Fault(CHECK_SKIPPED, message, tensor=unused[0], fix="Expected of a draft or prediction layer.")


def _check_divergence(kl: float, agreement: float, limits: Thresholds) -> Iterator[Fault]:
    if not kl <= limits.max_kl:
        yield Fault(BASE_DIVERGENCE, f"The KL divergence is {kl:.3g} nats a token, above --max-kl {limits.max_kl:g}.")
    if agreement < limits.min_agreement:
        message = f"The top-1 agreement is {agreement:.3f}, below --min-agreement {limits.min_agreement:g}."
        yield Fault(BASE_DIVERGENCE, message)


def _result(prediction: Prediction) -> PromptResult:
    trace, finite = prediction.trace, prediction.finite
    perplexity, repetition = (prediction.perplexity, prediction.repetition) if finite else (None, None)
    name = prediction.prompt.text
    return PromptResult(name, prediction.length, perplexity, repetition, trace.first_non_finite, trace.peak)


def _modules(weights: Weights, distances: list[Distance], sums: dict[str, Sums]) -> tuple[ModuleResult, ...]:
    packed = (piece.name for pieces in weights.pieces.values() for piece in pieces if piece.linear)
    modules = {
        x.piece.name: ModuleResult(x.piece.name, _finite(x.error), x.expected and _finite(x.expected))
        for x in distances
    } or {name: ModuleResult(name) for name in packed}
    for name, each in sums.items():
        modules[name] = replace(modules[name], headroom=each.headroom, emulated=each.emulated)
    return tuple(modules.values())
