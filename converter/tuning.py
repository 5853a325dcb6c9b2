"""Hints to the C library and the interpreter. They only save time: nothing depends on them."""

import ctypes
import gc
import os
import sys

# glibc's names for the parameters of mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def release_freed_memory() -> None:
    """Hand freed memory back to the system. Python's small objects cannot reuse what a long header was parsed in."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)


def tune_for_streaming() -> None:
    """Start sooner, and let one module's freed buffers serve the next. Only for a process of our own."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its own threads would spin beside ours
    gc.set_threshold(5_000_000)  # the records of many small tensors hold no cycles to find
    if sys.platform != "linux":
        return
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)  # musl has none
    if mallopt:
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
