"""Regular expressions that come from a checkpoint, and so may be broken or endless."""

import re
import time
from typing import TYPE_CHECKING

from gptqkit.formats import limits
from gptqkit.formats.faults import CONFIG_INVALID, LIMIT_EXCEEDED, CheckpointError, unreadable

if TYPE_CHECKING:
    import regex

# Each match is allowed this long, far more than a sound pattern takes, so that a model of any size stays in budget.
_SECONDS_A_MATCH = 2e-5
_REPEAT_COUNT = re.compile(r"\{\s*(\d{1,9})")
_SHOWN_CHARACTERS = 80


class Patterns:
    """An ordered list of patterns, each matched from the start of a module's name as the engines do.

    They are run by the `regex` library, since `re` has no timeout.
    """

    def __init__(self, patterns: list[str], file: str | None) -> None:
        self._file = file
        # A pattern may also be slow on every name, yet never slow enough to time out. This budget catches it.
        self._seconds_left = limits.PATTERN_SECONDS
        self._spent_on = ""  # the pattern that ran last
        self._compiled = [self._compile(pattern) for pattern in patterns]

    def matching(self, name: str) -> list[int]:
        """The positions of the patterns that match. Raises CheckpointError if they take too long."""
        positions = []
        for position, compiled in enumerate(self._compiled):
            if self._seconds_left < 0:  # several checks ask, and none should wait for the same timeout again
                raise self._too_costly(self._spent_on)
            self._spent_on = compiled.pattern
            started = time.thread_time()
            try:
                if compiled.match(name, timeout=limits.PATTERN_SECONDS):
                    positions.append(position)
            except TimeoutError:
                self._seconds_left = -1
                raise self._too_costly(compiled.pattern) from None
            overrun = time.thread_time() - started - _SECONDS_A_MATCH
            self._seconds_left = min(self._seconds_left - overrun, limits.PATTERN_SECONDS)
            if self._seconds_left < 0:
                raise self._too_costly(compiled.pattern)
        return positions

    def _compile(self, pattern: str) -> "regex.Pattern[str]":
        import regex

        if _is_too_large(pattern):
            raise self._too_costly(pattern)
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
