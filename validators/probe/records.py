"""What a probe is asked, and what it reports."""

from collections.abc import Iterable
from dataclasses import dataclass

from gptqkit.validators.engines.records import Verdict
from gptqkit.validators.findings import Report

DEFAULT_TIMEOUT = 120.0  # seconds


@dataclass(frozen=True)
class Thresholds:
    """The limits that a probe holds its figures to. Where one is None, the limit follows from the model."""

    max_perplexity: float | None = None
    max_error_ratio: float = 4.0
    max_kl: float = 2.0
    min_agreement: float = 0.0
    server_tolerance: float | None = None


@dataclass(frozen=True)
class PromptResult:
    """The figures of one prompt, cut from the text named `text`. What was not measured is None.

    `repetition` is the share of positions that predict the commonest prediction.
    `server_check` is "logprobs" or "greedy", and `server_gap` is in nats.
    """

    text: str
    tokens: int
    perplexity: float | None
    repetition: float | None
    first_non_finite: str | None
    peak_activation: float
    kl_divergence: float | None = None
    top1_agreement: float | None = None
    server_check: str | None = None
    server_gap: float | None = None
    server_agrees: bool | None = None


@dataclass(frozen=True)
class ModuleResult:
    """The figures of one module. What was not measured is None.

    `error` is relative to the base's weights, and `expected_error` is what rounding to the codes explains.
    `headroom` is 65504 over the kernel's largest unscaled float16 sum. Unless `emulated`, it is a lower bound.
    """

    module: str
    error: float | None = None
    expected_error: float | None = None
    headroom: float | None = None
    emulated: bool = False


@dataclass(frozen=True)
class Rescale:
    """Multiply this group of a down projection by 2^exponent, and divide the up outputs that feed it."""

    module: str
    group: int
    exponent: int


@dataclass(frozen=True, kw_only=True)
class ProbeReport(Report):
    """The result of `probe`.

    `verdict` is a sentence for people. `prompts` is empty if the checkpoint was too damaged to run.
    """

    source: str
    verdict: str
    zero_rule: str | None = None
    base: str | None = None
    kl_divergence: float | None = None
    top1_agreement: float | None = None
    engine: Verdict | None = None
    prompts: tuple[PromptResult, ...] = ()
    modules: tuple[ModuleResult, ...] = ()
    rescale: tuple[Rescale, ...] = ()

    @property
    def verdicts(self) -> tuple[Verdict, ...]:
        """The engine's verdict as the other reports name it, for the formats that they share."""
        return (self.engine,) if self.engine else ()


def large(value: float) -> str:
    """Format a figure that may have any size."""
    if value < 1000:
        return f"{value:,.1f}"
    if value < 1e9:
        return f"{value:,.0f}"
    return f"{value:.1e}"


def in_words(numbers: Iterable[int]) -> str:
    """List numbers in order, as in "8, 50 and 51"."""
    *others, last = map(str, sorted(set(numbers)))
    if not others:
        return last
    return f"{', '.join(others)} and {last}"


def at_lengths(lengths: Iterable[int]) -> str:
    """Name the lengths of some prompts, as in "at 8, 50 and 51 tokens"."""
    return f"at {in_words(lengths)} tokens"
