"""Checks that every command makes of its arguments and its surroundings."""

import errno
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import cast

from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.reader import ReadOptions
from gptqkit.formats.zero_points import ZERO_RULES, ZeroRule

ZERO_FORMATS = ("v1", "v2")


def check_choice(flag: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise CannotRunError(f"{flag} {value!r} is unknown.", f"Choose from {', '.join(choices)}.")


def read_options(zero_rule: str | None, zero_format: str | None, headers_only: bool = False) -> ReadOptions:
    check_choice("--zero-rule", zero_rule, ZERO_RULES)
    check_choice("--zero-format", zero_format, ZERO_FORMATS)
    return ReadOptions(cast("ZeroRule | None", zero_rule), zero_format, headers_only)


@contextmanager
def system_errors() -> Iterator[None]:
    """A failure of the machine says nothing about the checkpoint."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        fix = "Free some space, or choose another disk." if full else "Check the path and its permissions."
        place = f" ({error.filename})" if error.filename else ""
        raise CannotRunError(f"{error.strerror or error}{place}.", fix) from error
    except MemoryError as error:
        raise CannotRunError("The machine ran out of memory.", "Lower --jobs.") from error
