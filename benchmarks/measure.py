"""Measures the time and the memory of a command, and generates input rasters, for the timing scripts."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

DEM_JAX = (sys.executable, "-m", "dem_jax")


class ResourceUsage(NamedTuple):
    """The wall time and the peak resident memory of a process."""

    seconds: float
    peak_mb: float

    def __str__(self) -> str:
        return f"{self.seconds:6.1f} s {self.peak_mb:6.0f} MB"


def measure_command(*command: object) -> ResourceUsage:
    """Run `command` and return its resource usage, or exit if it fails. This needs Linux."""
    start_time = time.perf_counter()
    process = subprocess.Popen([str(part) for part in command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(map(str, command))}")
    return ResourceUsage(time.perf_counter() - start_time, usage.ru_maxrss / 1024)


def write_mirrored_raster(source: Path, side: int, path: Path) -> Path:
    """Write a raster of `side` × `side` pixels to `path` by mirroring `source`, and return `path`."""
    # Use a subprocess, because later children would inherit this process's peak memory.
    measure_command(sys.executable, __file__, source, side, path)
    return path


if __name__ == "__main__":
    import numpy as np
    import rasterio

    side = int(sys.argv[2])
    with rasterio.open(sys.argv[1]) as source:
        values = source.read(window=((0, min(side, source.height)), (0, min(side, source.width))))
        profile = source.meta | {"driver": "GTiff", "height": side, "width": side, "tiled": True}
    with rasterio.open(sys.argv[3], "w", **profile) as destination:
        destination.write(np.pad(values, [(0, 0), *((0, side - n) for n in values.shape[1:])], "reflect"))
