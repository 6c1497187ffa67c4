"""Measures a terrain model where `eval` does not: on real SRTM, beside walls, and in how its uncertainty ranks errors.

Usage: python benchmarks/terrain_limits.py SET [MODEL [SPLIT]]

SET has the splits, and srtm/ with coarse DEMs that are named after their fine ones.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import rasterio
from rasterio import warp

import dem_jax
from dem_jax.tasks.terrain.cases import Case
from dem_jax.tasks.terrain.layout import find_examples
from dem_jax.tasks.terrain.options import UpscaleOptions
from dem_jax.tasks.terrain.preprocessing import upsample_cubic


def measure_real_pair(coarse: Path, fine: Path, model: dem_jax.Model, output_directory: Path) -> None:
    """Print the standard deviation of the error, which excludes the difference of the datums, against GDAL's cubic."""
    output_path = dem_jax.upscale_file(coarse, output_directory / fine.name, like=fine, model=model)
    with rasterio.open(coarse) as source, rasterio.open(fine) as reference, rasterio.open(output_path) as result:
        truth = reference.read(1, masked=True).filled(np.nan)
        destination = {"dst_transform": reference.transform, "dst_crs": reference.crs, "dst_nodata": np.nan}
        cubic, _ = warp.reproject(
            rasterio.band(source, 1), truth * np.nan, resampling=warp.Resampling.cubic, **destination
        )
        errors = np.array([result.read(1), cubic.reshape(truth.shape)]) - truth
    model_error, cubic_error = errors[:, ~np.isnan(errors).any(0)].std(1, dtype=float)
    reduction_percent = 100 * (1 - model_error / cubic_error)
    print(f"SRTM, {fine.parent.name}/{fine.stem}: cubic {cubic_error:.2f} m, a cut of {reduction_percent:.1f}%")


def measure_wall_overshoot(model: dem_jax.Model) -> None:
    rows, cols = np.indices((384, 384))
    shapes = {
        "a 40 m wall along the grid": 40 * (cols >= 192),
        "a 40 m wall through the cells": 40 * (cols >= 195),
        "a slanting 40 m wall": 40 * (cols + 0.4 * rows > 260),
        "25 m blocks": 25 * ((cols % 96 < 27) & (rows % 96 < 24)),
    }
    for name, fine in shapes.items():
        coarse = fine.reshape(48, 8, 48, 8).mean((1, 3)) + np.random.default_rng(0).normal(100, 0.05, (48, 48))
        results = (z[24:-24, 24:-24] - 100 for z in (dem_jax.upscale(coarse, model=model), upsample_cubic(coarse, 8)))
        model_overshoot, cubic_overshoot = (max(z.max() - fine.max(), -z.min()) for z in results)
        print(f"Overshoot beside {name}: {model_overshoot:.1f} m, and cubic's {cubic_overshoot:.1f} m")


def measure_uncertainty(split: Path, model: dem_jax.Model, sampling: str) -> None:
    sites: dict[str, list[np.ndarray]] = {}
    for example in find_examples(split):
        case = Case.from_example(example, sampling, 8)
        pair = np.array(
            [
                np.abs(case.predict_heights(model) - case.truth.values),
                case.predict_heights(model, UpscaleOptions(deviation=True)),
            ]
        )
        sites.setdefault(example.region, []).append(pair[:, ~np.isnan(pair[0])])
    summaries = []
    for error, sigma in map(np.hstack, sites.values()):
        low, *_, high = np.array_split(error[sigma.argsort()], 5)
        summaries.append(
            f"{100 * (error <= 2 * sigma).mean():.1f}% and {np.sqrt(np.mean(high**2) / np.mean(low**2)):.1f}×"
        )
    print(f"{sampling}: within 2σ, and the RMSE of the top fifth over the bottom's:", "; ".join(summaries))


def main(data: str, name: str = "terrain", split: str = "test") -> None:
    model = dem_jax.load_model(name)
    with tempfile.TemporaryDirectory() as temporary_directory:
        for coarse in sorted(Path(data, "srtm").glob("*.tif")):
            for fine in [*Path(data, "train").glob(coarse.name), *Path(data, split).glob(coarse.name)]:
                measure_real_pair(coarse, fine, model, Path(temporary_directory))
    measure_wall_overshoot(model)
    for sampling in ("area", "tent", "point", "rounded", "noisy"):
        measure_uncertainty(Path(data, split), model, sampling)


if __name__ == "__main__":
    dem_jax.compilation.use_compilation_cache()
    main(*sys.argv[1:])
