"""Sum up a comparison with the last release. The changes themselves are findings."""

from gptqkit.validators.baseline.records import Comparison
from gptqkit.validators.reports.words import count

_COMMIT_DIGITS = 7


def baseline_summary(comparison: Comparison | None) -> list[str]:
    """A sentence on how much changed, and one on what was left out. Nothing, if there was no comparison."""
    if comparison is None:
        return []
    release = comparison.source
    if comparison.revision:
        release += f" (commit {comparison.revision[:_COMMIT_DIGITS]})"
    left_out = ["the weights' values", *(gap.subject for gap in comparison.not_compared)]
    scope = f"Not compared: {'; '.join(left_out)}."
    if comparison.targets:
        scope = f"Verdicts were compared only for {'; '.join(comparison.targets)}. {scope}"
    return [f"Since {release}: {_tally(comparison)}.", scope]


def _tally(comparison: Comparison) -> str:
    if not comparison.changes:
        return "no change in what could be compared" if comparison.not_compared else "no change"
    losses = sum(change.effect != "neutral" for change in comparison.changes)
    if not losses:
        return f"{count(len(comparison.changes), 'change')}, and nothing lost"
    return f"{count(len(comparison.changes), 'change')}, {losses:,} of them for the worse"
