"""Regular expressions that come from a checkpoint, and so may be broken or endless."""

import time
from typing import Any

from gptqkit.formats import limits
from gptqkit.formats.faults import CONFIG_INVALID, LIMIT_EXCEEDED, CheckpointError, unreadable

_HONEST_MATCH_SECONDS = 2e-5


class Patterns:
    """An ordered list, matched from the start of a module's name as the engines do."""

    def __init__(self, patterns: list[str], file: str | None) -> None:
        self._file = file
        self._allowance = limits.PATTERN_SECONDS
        self._compiled = [self._compile(pattern) for pattern in patterns]

    def _compile(self, pattern: str) -> Any:
        import regex

        # The compiler unrolls counted repeats, so nested ones can exhaust memory before any match begins.
        size = len(pattern)
        for count in regex.findall(r"\{\s*(\d{1,9})", pattern[: limits.PATTERN_LENGTH]):
            size = min(size * max(int(count), 1), 1 << 62)
        if len(pattern) > limits.PATTERN_LENGTH or size > 100 * limits.PATTERN_LENGTH:
            raise self._too_costly(pattern)
        try:
            return regex.compile(pattern)
        except (regex.error, RecursionError, OverflowError, ValueError, KeyError) as error:
            message = f"The pattern {pattern[:80]!r} is not a valid regular expression: {error}."
            raise unreadable(CONFIG_INVALID, message, self._file) from None

    def _too_costly(self, pattern: str) -> CheckpointError:
        message = f"The pattern {pattern[:80]!r} takes too long to match against the module names."
        return unreadable(LIMIT_EXCEEDED, message, self._file, fix="Simplify the pattern: avoid nested repeats.")

    def matching(self, name: str) -> list[int]:
        """The positions of the patterns that match."""
        found = []
        for position, pattern in enumerate(self._compiled):
            started = time.thread_time()
            try:
                if pattern.match(name, timeout=limits.PATTERN_SECONDS):
                    found.append(position)
            except TimeoutError:
                raise self._too_costly(pattern.pattern) from None
            spent = time.thread_time() - started
            self._allowance = min(self._allowance + _HONEST_MATCH_SECONDS - spent, limits.PATTERN_SECONDS)
            if self._allowance < 0:
                raise self._too_costly(pattern.pattern)
        return found
