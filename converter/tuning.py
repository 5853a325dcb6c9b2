"""Hints to the C library and the interpreter. They only save time: nothing depends on them."""

import ctypes
import gc
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def _call(name: str, *arguments: object) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)


def reserve_blocks(descriptor: int, size: int) -> None:
    """Not os.posix_fallocate, which writes the whole file where the file system cannot reserve."""
    _call("fallocate64", descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))


def tune_for_streaming() -> None:
    """Only for a process of our own. One module's freed buffers serve the next, with no new page faults."""
    for setting, value in ((_ARENA_MAX, 1), (_MMAP_THRESHOLD, 32 << 20), (_TRIM_THRESHOLD, 256 << 20)):
        _call("mallopt", setting, value)
    gc.set_threshold(100_000)  # the records of many small tensors hold no cycles to find
