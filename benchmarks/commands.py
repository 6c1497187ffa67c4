"""Times every command and public function on a small and a large input, and prints a Markdown table.

Usage: python benchmarks/commands.py SMALL LARGE [WORD ...]

SMALL and LARGE are directories that each hold dem.tif, image.tif, lidar/ (fine DEMs) and tiles/ (image/ and label/).
With words, only the jobs whose names contain one of them run. Each function runs first, after one warm-up call on the
small input, so its command finds the compiled programs in the compilation cache.
"""

import contextlib
import functools
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import rioxarray
from measure import DEM_JAX, measure_command

import dem_jax
from dem_jax.serialization.model_file import find_model_file

STEPS = 20


def open_dem() -> Any:
    return rioxarray.open_rasterio("dem.tif")


# Each job's command, without `dem-jax`, and its function. They run in a temporary directory with links to the inputs.
JOBS: dict[str, tuple[str, Callable[[], object]]] = {
    "upscale": ("upscale dem.tif a.tif", lambda: dem_jax.upscale_file("dem.tif", "a.tif")),
    "upscale --crs utm": (
        "upscale dem.tif a.tif --crs utm",
        lambda: dem_jax.upscale_file("dem.tif", "a.tif", crs="utm"),
    ),
    "upscale --uncertainty": (
        "upscale dem.tif a.tif --uncertainty b.tif",
        lambda: dem_jax.upscale_file("dem.tif", "a.tif", uncertainty="b.tif"),
    ),
    "upscale --cog": ("upscale dem.tif a.tif --cog", lambda: dem_jax.upscale_file("dem.tif", "a.tif", cog=True)),
    "upscale, to a .vrt": ("upscale dem.tif a.vrt", lambda: dem_jax.upscale_file("dem.tif", "a.vrt")),
    "upscale, an array": ("", lambda: dem_jax.upscale(open_dem().to_numpy()[0])),
    "upscale, a DataArray": ("", lambda: dem_jax.upscale(open_dem())),
    "footprints": ("footprints image.tif a.gpkg", lambda: dem_jax.footprints("image.tif", "a.gpkg")),
    "footprints, with all three rasters": (
        "footprints image.tif a.gpkg --mask a.tif --probability b.tif --preview c.png",
        lambda: dem_jax.footprints("image.tif", "a.gpkg", mask="a.tif", probability="b.tif", preview="c.png"),
    ),
    "footprints --model buildings_large": (
        "footprints image.tif a.gpkg --model buildings_large",
        lambda: dem_jax.footprints("image.tif", "a.gpkg", model="buildings_large"),
    ),
    "footprints, a GeoDataFrame": ("", lambda: dem_jax.footprints("image.tif")),
    "prepare terrain": ("prepare terrain --data lidar --out a", lambda: dem_jax.prepare("terrain", "lidar", "a")),
    "prepare buildings_finetune": (
        "prepare buildings_finetune --data tiles --out a",
        lambda: dem_jax.prepare("buildings_finetune", "tiles", "a"),
    ),
    "dataset": ("", lambda: list(dem_jax.dataset("dsrfb_small", "lidar", settings=[f"train.steps={STEPS}"]))),
    "train terrain": (
        f"train terrain --data lidar --workdir a --steps {STEPS}",
        lambda: dem_jax.train("terrain", "lidar", "a", steps=STEPS),
    ),
    "train buildings_finetune": (
        f"train buildings_finetune --data tiles --workdir a --steps {STEPS}",
        lambda: dem_jax.train("buildings_finetune", "tiles", "a", steps=STEPS),
    ),
    "eval terrain": (
        "eval terrain lidar --sampling area",
        lambda: dem_jax.evaluate("terrain", "lidar", samplings=["area"]),
    ),
    "eval buildings --report": (
        "eval buildings tiles --report a.html",
        lambda: dem_jax.evaluate("buildings", "tiles", report="a.html"),
    ),
    # For these, the small input is the model `terrain`, and the large one `buildings`.
    "convert, to .onnx": ("convert model.safetensors a.onnx", lambda: dem_jax.convert("model.safetensors", "a.onnx")),
    "convert, to .pt": ("convert model.safetensors a.pt", lambda: dem_jax.convert("model.safetensors", "a.pt")),
    "load_model and save_model": ("", lambda: dem_jax.save_model(dem_jax.load_model("model.safetensors"), "a")),
    "demo": ("demo", dem_jax.run_demo),
}


def time_job(input_directory: Path, model: str, job: Callable[[], object]) -> float:
    """Return the seconds that `job` takes in a temporary directory with links to the inputs and to `model`."""
    with tempfile.TemporaryDirectory() as working_directory, contextlib.chdir(working_directory):
        for source in input_directory.iterdir():
            Path(source.name).symlink_to(source)
        Path("model.safetensors").symlink_to(find_model_file(model))
        start_time = time.perf_counter()
        job()
        return time.perf_counter() - start_time


def main(small: str, large: str, *name_filters: str) -> None:
    inputs = [(Path(small).resolve(), "terrain"), (Path(large).resolve(), "buildings")]
    print("| Seconds | Command, small | Command, large | Function, small | Function, large |\n|---|---|---|---|---|")
    for name, (command, function) in JOBS.items():
        if name_filters and not any(text in name for text in name_filters):
            continue
        time_job(*inputs[0], function)  # warm-up
        function_cells = [f"{time_job(directory, model, function):.2f}" for directory, model in inputs]
        run_command = functools.partial(measure_command, *DEM_JAX, *command.split())
        command_cells = [f"{time_job(*entry, run_command):.1f}" if command else "" for entry in inputs]
        print(f"| {' | '.join([name, *command_cells, *function_cells])} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        dem_jax.keep_freed_memory()
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache  # for the commands
        jax.config.update("jax_compilation_cache_dir", cache)
        dem_jax.compilation.use_compilation_cache()
        main(*sys.argv[1:])
