"""Makes glibc retain freed memory. Otherwise each call of a network gets fresh pages, at up to a third of its time."""

import ctypes
import functools
import platform
import threading
import time

import psutil

AVAILABLE = platform.libc_ver()[0] == "glibc"

# Options of `mallopt`, from malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_MAX = -4
_ARENA_MAX = -8
# Freed memory is released when the process exceeds its needs by both this fraction and this many bytes.
_MAX_EXCESS_FRACTION = 0.2
_MAX_EXCESS_BYTES = 2**27
_POLL_INTERVAL_SECONDS = 0.05


def release_freed_memory() -> None:
    if AVAILABLE:
        ctypes.CDLL(None).malloc_trim(0)


def _limit_retained_memory() -> None:
    """glibc may pass over a freed block when XLA asks for the same size again, and would then hold up to eight."""
    process = psutil.Process()
    needed_bytes = 0
    while True:
        time.sleep(_POLL_INTERVAL_SECONDS)
        if process.memory_info().rss > needed_bytes + max(_MAX_EXCESS_FRACTION * needed_bytes, _MAX_EXCESS_BYTES):
            release_freed_memory()
            needed_bytes = max(needed_bytes, process.memory_info().rss)


@functools.cache
def keep_freed_memory(bounded: bool = True) -> None:
    """Set this whole process to reuse freed memory, as the commands do. Call it before JAX starts its threads.

    The process then stays as large as its peak. Where the C library is not glibc, this does nothing.

    Args:
        bounded: Start a thread that gives freed memory back whenever the process grows beyond that peak.
    """
    if not AVAILABLE:
        return
    # A thread's own arena would map each large block afresh, so all threads share one.
    for option, value in [(_ARENA_MAX, 1), (_MMAP_MAX, 0), (_TRIM_THRESHOLD, -1)]:
        ctypes.CDLL(None).mallopt(option, value)
    if bounded:
        threading.Thread(target=_limit_retained_memory, daemon=True).start()
