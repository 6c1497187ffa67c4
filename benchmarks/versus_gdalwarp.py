"""Times `dem-jax upscale` beside threaded `gdalwarp -r cubic`, with the same creation options.

Usage: python benchmarks/versus_gdalwarp.py DEM [ROUNDS]
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

from measure import DEM_JAX, measure_command, write_mirrored_raster

# The defaults of `dem-jax upscale`.
CREATION_OPTIONS = ["COMPRESS=DEFLATE", "ZLEVEL=1", "PREDICTOR=3", "TILED=YES", "NUM_THREADS=ALL_CPUS"]


def compare_commands(source: Path, side: int, directory: Path, round_count: int) -> None:
    """Print the median time of each command at 8×, on `source` mirrored to `side` × `side` cells."""
    input_path = write_mirrored_raster(source, side, directory / "dem.tif")
    output_path = directory / "out.tif"
    warp = f"gdalwarp -q -overwrite -r cubic -multi -wo NUM_THREADS=ALL_CPUS -ot Float32 -ts {8 * side} {8 * side}"
    gdal_options = [part for option in CREATION_OPTIONS for part in ("-co", option)]
    gdal_command = [*warp.split(), *gdal_options, input_path, output_path]
    upscale_options = [f"--co={option}" for option in CREATION_OPTIONS]
    upscale_command = [*DEM_JAX, "upscale", input_path, output_path, "--overwrite", *upscale_options]
    cold_seconds = measure_command(*upscale_command).seconds
    uncertainty_command = [*upscale_command, "--uncertainty", directory / "sigma.tif"]
    measure_command(*uncertainty_command)  # compiles the program that has both layers
    commands = gdal_command, upscale_command, uncertainty_command
    times = [[measure_command(*command).seconds for command in commands] for _ in range(round_count)]
    gdal_seconds, warm_seconds, uncertainty_seconds = map(statistics.median, zip(*times, strict=True))
    print(
        f"{64 * side**2 / 1e6:4.0f} Mpx: gdalwarp {gdal_seconds:.1f} s, "
        f"dem-jax {warm_seconds:.1f} s ({warm_seconds / gdal_seconds:.2f} times), "
        f"or {cold_seconds:.1f} s with an empty compilation cache, "
        f"or {uncertainty_seconds:.1f} s with --uncertainty ({uncertainty_seconds / warm_seconds - 1:+.0%})"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = temporary_directory
        for cells in (125, 2000):
            compare_commands(
                Path(sys.argv[1]), cells, Path(temporary_directory), int(sys.argv[2]) if len(sys.argv) > 2 else 3
            )
