"""Measures the time and the peak memory of whole jobs, on one input and on one of ten times its area.

Usage: python benchmarks/scaling.py upscale|lazy DEM [SIDE]
       python benchmarks/scaling.py footprints IMAGE [SIDE [MODEL]]

The raster is mirrored to SIDE cells a side. `lazy` upscales a chunked DataArray, and takes the result's mean.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

from measure import DEM_JAX, measure_command, write_mirrored_raster

LAZY_UPSCALE_SCRIPT = """
import sys, dem_jax, rioxarray
dem_jax.keep_freed_memory()
dem_jax.compilation.use_compilation_cache()
dem_jax.upscale(rioxarray.open_rasterio(sys.argv[1], chunks=512)).mean().compute()
"""


def compare_input_sizes(directory: Path, job: str, source: str, side: str = "1250", model: str = "buildings") -> None:
    raster = directory / "source.tif"
    usages = []
    commands: dict[str, list[Any]] = {
        "upscale": [*DEM_JAX, "upscale", raster, directory / "out.tif", "--overwrite"],
        "lazy": [sys.executable, "-c", LAZY_UPSCALE_SCRIPT, raster],
        "footprints": [*DEM_JAX, "footprints", raster, directory / "out.gpkg", "--model", model, "--overwrite"],
    }
    for cells in int(side), round(int(side) * 10**0.5):
        write_mirrored_raster(Path(source), cells, raster)
        usages.append(measure_command(*commands[job]))
        print(f"{job}, {cells}² cells: {usages[-1]}", flush=True)
    small, large = usages
    print(f"{large.seconds / small.seconds:.1f} times the time, {large.peak_mb / small.peak_mb:.2f} times the memory")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        compare_input_sizes(Path(temporary_directory), *sys.argv[1:])
