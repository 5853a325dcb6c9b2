"""Work out what a name must contain for a regular expression to match it."""

import re
from typing import NamedTuple

_CHARACTER = r"(?:\w|\\?\.)"
_PLAIN = re.compile(rf"\^?(?P<open_start>\.\*\??)?(?P<fragment>{_CHARACTER}+?)(?:\.\*\$?|(?P<end>\$))?", re.ASCII)
_CLASS = r"\[\^?[\w.-]+\]|\\[dw]"
# The syntax that is understood here. It has no flags, lookarounds or counted repeats.
_UNDERSTOOD = re.compile(rf"(?:{_CHARACTER}|{_CLASS}|\(\?:|\((?![?*])|[)|^$*+?])*", re.ASCII)
_INNERMOST_GROUP = re.compile(r"\([^()]*\)")
_GAP = "#"
_NOT_FIXED = re.compile(rf"\\?.[*+?]+|[\^${_GAP}]")
# A pattern that could be endless is always run, so that it is reported whichever names the model has.
_REPEATED_GROUP = re.compile(r"\)[*+]")
_MOST_REPEATS = 4
_LONGEST_PATTERN = 500  # fragments are searched for without a timeout


class Required(NamedTuple):
    """Fragments of which a matching name has at least one. The empty fragment is in every name."""

    fragments: list[str]
    suffices: bool = False  # a name of one line that has it is sure to match


_NOTHING = Required([""])


def required_by(pattern: str, anywhere: bool) -> Required:
    """What the pattern requires, if it is matched from the start of a name or else `anywhere` in it."""
    if len(pattern) > _LONGEST_PATTERN:
        return _NOTHING
    if plain := _PLAIN.fullmatch(pattern):
        is_free = plain["open_start"] or (anywhere and not pattern.startswith("^"))
        start = "" if is_free else "^"
        return Required([start + plain["fragment"] + (plain["end"] or "")], suffices=True)
    repeats = sum(map(pattern.count, "*+?")) - pattern.count("(?:")
    if repeats > _MOST_REPEATS or _REPEATED_GROUP.search(pattern) or not _UNDERSTOOD.fullmatch(pattern):
        return _NOTHING
    top_level = _without_groups(re.sub(_CLASS, _GAP, pattern))
    if top_level is None:
        return _NOTHING
    return Required([max(_NOT_FIXED.split(branch), key=_selectivity) for branch in top_level.split("|")])


def _without_groups(pattern: str) -> str | None:
    """The pattern with a gap for each group. None if its brackets do not pair up."""
    replaced = 1
    while replaced:
        pattern, replaced = _INNERMOST_GROUP.subn(_GAP, pattern)
    return None if "(" in pattern or ")" in pattern else pattern


def _selectivity(fragment: str) -> tuple[int, int]:
    """A layer's or an expert's number rules out more names than any word does."""
    return sum(map(str.isdigit, fragment)), len(fragment)
