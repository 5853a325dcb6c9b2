"""Hints to Linux about the files that are being written. They only save time, so a refusal is passed over."""

import ctypes
import os
from functools import cache
from pathlib import Path

_SYNC_FILE_RANGE_WRITE = 2
_POSIX_FADV_DONTNEED = 4


def reserve_blocks(descriptor: int, size: int) -> None:
    """Ask for the file's disk blocks in one go."""
    # Not os.posix_fallocate, which writes the whole file where the file system cannot reserve.
    _hint("fallocate64", descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))


def start_writeback(descriptor: int, start: int, stop: int) -> None:
    """Have the disk take these bytes now, so that it works while we do."""
    _hint("sync_file_range", descriptor, ctypes.c_int64(start), ctypes.c_int64(stop - start), _SYNC_FILE_RANGE_WRITE)


def evict(path: Path, start: int, stop: int) -> None:
    """Free the page cache of those of these bytes that have reached the disk."""
    if start >= stop:  # a length of 0 would mean the rest of the file
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _hint("posix_fadvise64", descriptor, ctypes.c_int64(start), ctypes.c_int64(stop - start), _POSIX_FADV_DONTNEED)
    finally:
        os.close(descriptor)


def _hint(name: str, *arguments: object) -> None:
    """Make a system call, if this system has it."""
    if call := getattr(_libc(), name, None):
        call(*arguments)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
