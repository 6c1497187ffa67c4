"""Refuses a raster that is too large to score, before any of it is read."""

import contextlib
import math
from pathlib import Path

import psutil

from dem_jax.errors import InputError

_CGROUP_LIMIT_FILES = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def get_available_bytes() -> int:
    """Return the memory that this process can still use, within the limits of its container and its address space."""
    process = psutil.Process()
    usage = process.memory_info()
    limits = [psutil.virtual_memory().available]
    for path in _CGROUP_LIMIT_FILES:
        with contextlib.suppress(OSError, ValueError):  # no such cgroup version, or the value "max"
            limits.append(int(path.read_text()) - usage.rss)
    if psutil.LINUX and process.rlimit(psutil.RLIMIT_AS)[0] != psutil.RLIM_INFINITY:
        limits.append(process.rlimit(psutil.RLIMIT_AS)[0] - usage.vms)
    return max(min(limits), 0)


def check_raster_fits(path: Path, shape: tuple[int, int], bytes_per_pixel: float, available_bytes: int) -> None:
    """Raise InputError if scoring `shape` pixels of the raster at `path` needs more than `available_bytes`."""
    required_bytes = math.prod(shape) * bytes_per_pixel
    if required_bytes > available_bytes:
        raise InputError(
            f"{path} is too large to score: {shape[0]:,} × {shape[1]:,} pixels need about {required_bytes / 1e9:,.1f} "
            f"GB of memory, and {available_bytes / 1e9:,.1f} GB is available; cut it into tiles, as with gdal_retile"
        )
