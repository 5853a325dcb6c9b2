"""`--against`: how far the checkpoint's predictions and weights are from its base model's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gptqkit.formats.faults import CannotRunError, Fault
from gptqkit.formats.workers import Workers
from gptqkit.validators.probe.distance import Distance
from gptqkit.validators.probe.forward import ForwardPass, Trace
from gptqkit.validators.probe.predictions import Divergence, Prediction
from gptqkit.validators.probe.records import Thresholds
from gptqkit.validators.probe.rules import BASE_DIVERGENCE
from gptqkit.validators.probe.streamed_model import StreamedModel
from gptqkit.validators.probe.weight_error import WeightComparison


@dataclass(frozen=True)
class DivergenceOutcome:
    """The predictions against the base's. A prompt on which the checkpoint gave NaN or infinity has None."""

    by_prompt: tuple[Divergence | None, ...]
    overall: Divergence | None
    faults: tuple[Fault, ...]


@dataclass(frozen=True)
class WeightsOutcome:
    """The weights against the base's."""

    distances: tuple[Distance, ...]
    faults: tuple[Fault, ...]


def compare_predictions(
    base: StreamedModel, predictions: Sequence[Prediction], thresholds: Thresholds, workers: Workers
) -> DivergenceOutcome:
    """Run the base on the same prompts, and measure how far the checkpoint's predictions are from its."""
    traces = [Trace(prediction.prompt.ids, prediction.length) for prediction in predictions]

    def reduce(index: int, logits: Any) -> Divergence | None:
        if site := traces[index].first_non_finite:
            raise CannotRunError(f"The base {base.title} gives NaN or infinity in {site}.", "Give a base that runs.")
        if not predictions[index].finite:
            return None
        return predictions[index].divergence_from(logits)

    by_prompt = tuple(ForwardPass(base, traces).run(reduce, workers, "running the base"))
    measured = [divergence for divergence in by_prompt if divergence]
    if not measured:
        return DivergenceOutcome(by_prompt, None, ())
    overall = _mean_over_tokens(measured)
    return DivergenceOutcome(by_prompt, overall, tuple(_check_divergence(overall, thresholds)))


def compare_weights(comparison: WeightComparison, max_error_ratio: float, workers: Workers) -> WeightsOutcome:
    """Measure each module's distance from the base, and blame those that rounding does not explain."""
    distances = comparison.measure(max_error_ratio, workers)
    faults = [distance.as_fault() for distance in distances if distance.too_far(max_error_ratio)]
    return WeightsOutcome(tuple(distances), tuple(faults))


def _mean_over_tokens(divergences: Sequence[Divergence]) -> Divergence:
    tokens = sum(each.tokens for each in divergences)
    kl = sum(each.kl * each.tokens for each in divergences) / tokens
    top1_agreement = sum(each.top1_agreement * each.tokens for each in divergences) / tokens
    return Divergence(kl, top1_agreement, tokens)


def _check_divergence(divergence: Divergence, thresholds: Thresholds) -> Iterator[Fault]:
    kl = divergence.kl
    if not kl <= thresholds.max_kl:  # so written that NaN fails
        message = f"The KL divergence is {kl:.3g} nats a token, above --max-kl {thresholds.max_kl:g}."
        yield Fault(BASE_DIVERGENCE, message, cause="KL divergence", data={"kl": kl})
    agreement = divergence.top1_agreement
    if agreement < thresholds.min_agreement:
        message = f"The top-1 agreement is {agreement:.3f}, below --min-agreement {thresholds.min_agreement:g}."
        yield Fault(BASE_DIVERGENCE, message, cause="top-1 agreement", data={"agreement": agreement})
