"""Checks that every command makes of its arguments and its surroundings."""

import errno
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import cast

from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.layouts.reading import ReadOptions
from gptqkit.formats.zero_points import ZERO_RULES, ZeroRule

ZERO_FORMATS = ("v1", "v2")
_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def check_choice(flag: str, value: str | None, choices: Collection[str]) -> None:
    """Raise CannotRunError if the flag is given, and its value is none of the choices."""
    if value is not None and value not in choices:
        raise CannotRunError(f"{flag} {value!r} is unknown.", f"Choose from {', '.join(choices)}.")


def read_options(zero_rule: str | None, zero_format: str | None, headers_only: bool = False) -> ReadOptions:
    """Check the arguments that say how to read a checkpoint, and gather them."""
    check_choice("--zero-rule", zero_rule, ZERO_RULES)
    check_choice("--zero-format", zero_format, ZERO_FORMATS)
    return ReadOptions(cast("ZeroRule | None", zero_rule), zero_format, headers_only)


@contextmanager
def system_errors() -> Iterator[None]:
    """Turn a failure of the machine into CannotRunError, since it says nothing about the checkpoint."""
    try:
        yield
    except OSError as error:
        raise _explain(error) from error
    except MemoryError as error:
        raise CannotRunError("The machine ran out of memory.", "Lower --jobs.") from error


def _explain(error: OSError) -> CannotRunError:
    place = f" ({error.filename})" if error.filename else ""
    message = f"{error.strerror or error}{place}."
    if error.errno in _OUT_OF_SPACE:
        return CannotRunError(message, "Free some space, or choose another disk.")
    return CannotRunError(message, "Check the path and its permissions.")
