"""The reference run: what the checkpoint predicts in float32, and what that says about it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gptqkit.formats.config import CONFIG
from gptqkit.formats.faults import Fault
from gptqkit.formats.workers import Workers
from gptqkit.validators.probe.forward import ForwardPass, Trace
from gptqkit.validators.probe.headroom import KernelWatch
from gptqkit.validators.probe.predictions import Prediction
from gptqkit.validators.probe.prompts import Prompt
from gptqkit.validators.probe.quality import check_activations, check_quality
from gptqkit.validators.probe.records import PromptResult
from gptqkit.validators.probe.streamed_model import StreamedModel
from gptqkit.validators.rules.skipped import CHECK_SKIPPED


@dataclass(frozen=True)
class ReferenceOutcome:
    """What the run showed of the checkpoint on its own."""

    faults: tuple[Fault, ...]
    vouches: bool  # its predictions were judged, and are those of a working model
    prompts: tuple[PromptResult, ...]
    packed_modules: tuple[str, ...]  # those that ran

    @property
    def all_finite(self) -> bool:
        return all(result.first_non_finite is None for result in self.prompts)


def predict(
    model: StreamedModel,
    prompts: Sequence[Prompt],
    continuations: Sequence[tuple[int, ...]],
    watch: KernelWatch | None,
    workers: Workers,
    *,
    keep_all: bool,
) -> list[Prediction]:
    """Run the model on each prompt followed by its continuation, and show `watch` the activations.

    With `keep_all`, the predictions keep every position's distribution, as a comparison with a base needs.
    """
    traces = []
    for prompt, continuation in zip(prompts, continuations, strict=True):
        traces.append(Trace(prompt.ids + continuation, len(prompt.ids)))

    def reduce(index: int, logits: Any) -> Prediction:
        return Prediction.of(prompts[index], traces[index], logits, keep_all)

    watcher = watch if watch and watch.watched else None
    return ForwardPass(model, traces, watcher).run(reduce, workers, "running")


def judge_reference(
    model: StreamedModel, predictions: Sequence[Prediction], max_perplexity: float | None
) -> ReferenceOutcome:
    """Judge the activations and the predictions, and say what did not run."""
    tokens = [token for prediction in predictions for token in prediction.prompt.ids]
    quality_faults = list(check_quality(predictions, max_perplexity, model.embedding_is_noise(tokens)))
    return ReferenceOutcome(
        faults=(*check_activations(predictions), *quality_faults, *_check_what_ran(model)),
        vouches=not quality_faults,
        prompts=tuple(_prompt_result(prediction) for prediction in predictions),
        packed_modules=tuple(weight.name for weight in model.all_weights() if weight.linear),
    )


def _check_what_ran(model: StreamedModel) -> Iterator[Fault]:
    """Name the code and the modules of the checkpoint that the run left out."""
    if model.stored.config.has_remote_code:
        message = f"transformers' {type(model.skeleton).__name__} ran. The model's own code (`auto_map`) was not run."
        fix = "Nothing, unless that code computes something else."
        yield Fault(CHECK_SKIPPED, message, CONFIG, fix=fix, cause="remote code not run")
    if unused := model.unused_modules():
        yield Fault(
            CHECK_SKIPPED,
            f"Text does not pass through {len(unused):,} of the packed modules in transformers, so they were not run.",
            tensor=unused[0],
            fix="Expected of a draft layer or a tower.",
            cause="modules not run",
            data={"modules": len(unused)},
        )


def _prompt_result(prediction: Prediction) -> PromptResult:
    name = prediction.prompt.name
    trace = prediction.trace
    if trace.first_non_finite:
        return PromptResult(name, prediction.length, None, None, str(trace.first_non_finite), trace.peak)
    return PromptResult(name, prediction.length, prediction.perplexity, prediction.repetition, None, trace.peak)
