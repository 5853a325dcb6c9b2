"""Compare a checkpoint with its last release, and turn what changed into faults."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from gptqkit.formats.faults import CheckpointError, Fault
from gptqkit.formats.layouts.reading import ReadOptions
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.workers import Workers
from gptqkit.validators.baseline.files import changed_files
from gptqkit.validators.baseline.records import Change, Comparison, Effect, Gap
from gptqkit.validators.baseline.release import Release, describe, open_release
from gptqkit.validators.baseline.rules import BASELINE_CHANGED, BASELINE_LOSS, BASELINE_STOPS_SERVING
from gptqkit.validators.baseline.settings import changed_settings
from gptqkit.validators.baseline.text_handling import changed_generation_defaults, changed_templates, changed_tokenizer
from gptqkit.validators.baseline.verdicts import Judge, name_of_target
from gptqkit.validators.baseline.weights import changed_scheme, changed_weights
from gptqkit.validators.engines.records import Verdict
from gptqkit.validators.requirements import Requirements
from gptqkit.validators.rules.skipped import CHECK_SKIPPED

_RULES = {"stops serving": BASELINE_STOPS_SERVING, "loss": BASELINE_LOSS, "neutral": BASELINE_CHANGED}
_GRAVEST_FIRST: tuple[Effect, ...] = ("stops serving", "loss", "neutral")
_MOST_FILES_LISTED = 10
_VERDICT_FIX = "If your users run this engine, name it with --for to see its objections and their cures."
_GAP_FIX = "A full comparison needs both releases as whole, readable local folders."


def compare_releases(
    old: Release,
    folder: Folder,
    options: ReadOptions,
    verdicts: Sequence[Verdict],
    requirements: Requirements,
    workers: Workers,
    kept: Collection[str] = (),
) -> Comparison:
    """What changed from `old` to the checkpoint in `folder`, whose own validation gave these verdicts.

    The files in `kept` stay published though the folder lacks them.
    """
    # Headers give a config's claims and a survey gives the truth, so read both alike.
    depth = old.audit.options if old.audit else replace(options, headers_only=True)
    new = open_release(folder, depth, workers)
    parts: dict[str, Callable[[], Iterable[Change | Gap]]] = {
        "the settings": partial(changed_settings, old, new),
        "the tokenizer": partial(changed_tokenizer, old, new),
        "the chat template": partial(changed_templates, old, new),
        "the generation defaults": partial(changed_generation_defaults, old, new),
        "the files": partial(changed_files, old, new, kept),
    }
    found: list[Change | Gap] = []
    targets: tuple[str, ...] = ()
    if old.audit and new.audit:
        judge = Judge(old.audit, new.audit, verdicts, requirements, workers)
        targets = tuple(map(name_of_target, judge.targets))
        parts["the scheme"] = partial(changed_scheme, old, new)
        parts["the weights"] = partial(changed_weights, old, new)
        parts["the verdicts"] = judge.changes
    else:
        broken = new if old.audit else old
        reason = f"{broken.folder.title} cannot be read in full. {broken.problem}"
        found.append(Gap("the scheme, the size and the verdicts", reason))
    for subject, compare in parts.items():
        found += _unless_unreadable(subject, compare)

    changes = [each for each in found if isinstance(each, Change)]
    changes.sort(key=lambda change: _GRAVEST_FIRST.index(change.effect))
    gaps = tuple(each for each in found if isinstance(each, Gap))
    return Comparison(old.folder.title, old.folder.revision, tuple(changes), gaps, targets)


def _unless_unreadable(subject: str, compare: Callable[[], Iterable[Change | Gap]]) -> list[Change | Gap]:
    try:
        return list(compare())
    except CheckpointError as error:
        return [Gap(subject, f"One release's copy cannot be read. {describe(error.faults[0])}")]


def faults_of(comparison: Comparison) -> Iterator[Fault]:
    """A fault for each change, and for each thing that could not be compared."""
    is_heap = sum(map(_is_routine, comparison.changes)) > _MOST_FILES_LISTED
    for change in comparison.changes:
        # A report joins the faults of one cause. That suits a heap of new files, and nothing else.
        is_in_a_heap = is_heap and _is_routine(change)
        cause = "other files" if is_in_a_heap else f"{change.file}: {change.message}"
        fix = _VERDICT_FIX if (change.aspect, change.effect) == ("verdicts", "loss") else None
        data = {"aspect": change.aspect, "subject": change.subject, "old": change.old, "new": change.new}
        yield Fault(_RULES[change.effect], change.message, change.file, fix=fix, cause=cause, data=data)
    for gap in comparison.not_compared:
        message = f"Not compared with {comparison.source}: {gap.subject}. {gap.reason}"
        yield Fault(CHECK_SKIPPED, message, fix=_GAP_FIX, cause=message)


def _is_routine(change: Change) -> bool:
    """Whether a whole file came, went or changed, and nothing was lost."""
    return change.aspect == "files" and change.effect == "neutral" and change.subject == change.file
