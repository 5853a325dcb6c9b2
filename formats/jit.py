"""Numba, loaded only when a hot loop first runs."""

import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_compiling = threading.Lock()


def hot_loop(function: Callable[P, R]) -> Callable[P, R]:
    """Compile on first use, without the GIL and cached on disk. There are no bounds checks: callers check shapes.

    Numba widens integers to 64 bits, which halves a vectorised loop's speed. So the loops cast every step back to
    uint32, and multiply by a power of two where they would shift left by a variable.
    """
    compiled: list[Any] = []

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not compiled:
            with _compiling:
                if not compiled:  # another thread may have got here first
                    compiled.append(_compile(function))
        result: R = compiled[0](*args, **kwargs)
        return result

    return call


def _compile(function: Callable[..., Any]) -> Any:
    """Hand a function to Numba, which compiles it when it is first called."""
    import numba

    try:
        return numba.njit(function, nogil=True, cache=True, error_model="numpy")
    except RuntimeError:  # no folder for the cache is writable
        return numba.njit(function, nogil=True, error_model="numpy")
