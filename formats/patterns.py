"""Regular expressions that come from a checkpoint, and so may be broken or endless."""

import re
import time
from typing import TYPE_CHECKING

from gptqkit.formats import limits
from gptqkit.formats.faults import CONFIG_INVALID, LIMIT_EXCEEDED, CheckpointError, unreadable
from gptqkit.formats.fragments import Fragments
from gptqkit.formats.pattern_fragments import required_by

if TYPE_CHECKING:
    import regex

# Each match is allowed this long, far more than a sound pattern takes, so that a model of any size stays in budget.
_SECONDS_A_MATCH = 2e-5
_REPEAT_COUNT = re.compile(r"\{\s*(\d{1,9})")
_SHOWN_CHARACTERS = 80


class Patterns:
    """An ordered list of patterns, each matched from the start of a module's name as the engines do.

    A pattern is run only on the names that have what it requires, so that a rule for each module costs linear time.
    It is run by the `regex` library, since `re` has no timeout.
    """

    def __init__(self, patterns: list[str], file: str | None, anywhere: bool = False) -> None:
        """With `anywhere`, a match may begin at any place in the name."""
        self._file = file
        # A pattern may also be slow on every name, yet never slow enough to time out. This budget catches it.
        self._seconds_left = limits.PATTERN_SECONDS
        self._spent_on = ""  # the pattern that ran last
        self._patterns = [f".*?(?:{pattern})" for pattern in patterns] if anywhere else patterns
        self._compiled: dict[int, regex.Pattern[str]] = {}  # by position; a plain pattern needs no compiling
        self._known: dict[str, list[int]] = {}  # several checks ask about each name

        fragments = []
        self._owners = []  # for each fragment, its pattern's position
        for position, pattern in enumerate(patterns):
            if _is_too_large(self._patterns[position]):
                raise self._too_costly(self._patterns[position])
            required = required_by(pattern, anywhere)
            fragments += required.fragments
            self._owners += [position] * len(required.fragments)
            if not required.suffices:
                self._compiled[position] = self._compile(self._patterns[position])
        self._fragments = Fragments(fragments)

    def matching(self, name: str) -> list[int]:
        """The positions of the patterns that match. Raises CheckpointError if they take too long."""
        if not self._patterns:
            return []
        if self._seconds_left < 0:  # no check should wait for the same timeout again
            raise self._too_costly(self._spent_on)
        if name not in self._known:
            candidates = sorted({self._owners[found] for found in self._fragments.found_in(name)})
            self._known[name] = [position for position in candidates if self._confirm(position, name)]
        return self._known[name]

    def _confirm(self, position: int, name: str) -> bool:
        """Whether a pattern matches a name that has what it requires."""
        if position not in self._compiled:
            if "\n" not in name:
                return True
            self._compiled[position] = self._compile(self._patterns[position])
        compiled = self._compiled[position]
        self._spent_on = compiled.pattern
        started = time.thread_time()
        try:
            match = compiled.match(name, timeout=limits.PATTERN_SECONDS)
        except TimeoutError:
            self._seconds_left = -1
            raise self._too_costly(compiled.pattern) from None
        overrun = time.thread_time() - started - _SECONDS_A_MATCH
        self._seconds_left = min(self._seconds_left - overrun, limits.PATTERN_SECONDS)
        if self._seconds_left < 0:
            raise self._too_costly(compiled.pattern)
        return match is not None

    def _compile(self, pattern: str) -> "regex.Pattern[str]":
        import regex

        try:
            return regex.compile(pattern)
        except (regex.error, RecursionError, OverflowError, ValueError, KeyError) as error:
            shown = pattern[:_SHOWN_CHARACTERS]
            message = f"The pattern {shown!r} is not a valid regular expression: {error}."
            data = {"pattern": shown}
            raise unreadable(CONFIG_INVALID, message, self._file, cause="invalid pattern", data=data) from None

    def _too_costly(self, pattern: str) -> CheckpointError:
        shown = pattern[:_SHOWN_CHARACTERS]
        return unreadable(
            LIMIT_EXCEEDED,
            f"The pattern {shown!r} takes too long to match against the module names.",
            self._file,
            fix="Simplify the pattern: avoid nested repeats.",
            cause="costly pattern",
            data={"pattern": shown},
        )


def _is_too_large(pattern: str) -> bool:
    """Whether compiling the pattern could exhaust memory. The compiler unrolls counted repeats, even nested ones."""
    if len(pattern) > limits.PATTERN_LENGTH:
        return True
    unrolled_length = len(pattern)
    for count in _REPEAT_COUNT.findall(pattern):
        unrolled_length *= max(int(count), 1)
        if unrolled_length > limits.UNROLLED_PATTERN_LENGTH:
            return True
    return False
