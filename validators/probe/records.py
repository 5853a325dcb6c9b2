"""What a probe is asked, and what it reports."""

from collections.abc import Iterable
from dataclasses import dataclass

from gptqkit.validators.engines.verdict import Verdict
from gptqkit.validators.findings import Report


@dataclass(frozen=True)
class Thresholds:
    max_perplexity: float | None = None
    max_error_ratio: float = 4.0
    max_kl: float = 2.0
    min_agreement: float = 0.0
    server_tolerance: float | None = None


@dataclass(frozen=True)
class PromptResult:
    """`repetition` is the share of positions that predict the commonest prediction.

    `server_check` is "logprobs" or "greedy", and `server_gap` is in nats. What was not measured is None.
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
    """`error` is relative to the base's weights, and `expected_error` is what rounding to the codes explains.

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
    """`verdict` is a sentence for people. `prompts` is empty if the checkpoint was too damaged to run."""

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
        """As the other reports name them, for the formats that they share."""
        return (self.engine,) if self.engine else ()


def large(value: float) -> str:
    """A figure that may have any size."""
    return f"{value:,.1f}" if value < 1000 else f"{value:,.0f}" if value < 1e9 else f"{value:.1e}"


def at_lengths(lengths: Iterable[int]) -> str:
    """As in "at 8, 50 and 51 tokens"."""
    *others, last = map(str, sorted(set(lengths)))
    return f"at {', '.join(others)}{' and ' if others else ''}{last} tokens"
