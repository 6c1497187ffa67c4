"""Compares `--fill-voids` with `gdal_fillnodata`, on holes of 1 to 30 cells that are cut into LiDAR surveys.

Usage: python benchmarks/void_filling.py SITE... [--scale N]

A site is a DEM, or a directory of them. It is averaged over N × N cells, and the holes are cut into the result. Both
fills are upscaled by the shipped model, and scored against the survey inside the holes. With N = 1, the fills are
scored as they are.
"""

import argparse
from pathlib import Path

import numpy as np
from rasterio.fill import fillnodata
from scipy import ndimage

import dem_jax
from dem_jax.geo.readers.elevation import Elevation, HeightArray
from dem_jax.geo.readers.filled_heights import FilledHeights
from dem_jax.windows import get_full_window

HOLE_SIZES = (1, 2, 3, 5, 8, 12, 20, 30)  # the longer side of the bounding box, in cells
HOLE_SPACING = 6


def generate_hole(size: int, rng: np.random.Generator) -> np.ndarray:
    """Return the mask [size, size] of a square or of an ellipse at a random angle."""
    if size < 4 or rng.random() < 0.3:
        return np.ones((size, size), bool)
    y, x = np.mgrid[:size, :size] - (size - 1) / 2
    rotated = (x + 1j * y) * np.exp(1j * rng.uniform(0, np.pi))
    return np.hypot(rotated.real, rotated.imag / rng.uniform(0.5, 1)) <= size / 2


def cut_holes(heights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the size of the hole that each cell is in, or 0. The holes are apart, and surrounded by valid cells."""
    hole_sizes = np.zeros(heights.shape, int)
    is_blocked = np.isnan(heights)
    attempt_count = max(2, heights.size // 10_000)
    for size in sorted(HOLE_SIZES * attempt_count, reverse=True):
        extent = size + 2 * HOLE_SPACING
        if extent > min(heights.shape):
            continue
        row, col = rng.integers(0, np.subtract(heights.shape, extent), endpoint=True)
        if is_blocked[row : row + extent, col : col + extent].any():
            continue
        slices = np.s_[row + HOLE_SPACING : row + HOLE_SPACING + size, col + HOLE_SPACING : col + HOLE_SPACING + size]
        hole_sizes[slices] = size * generate_hole(size, rng)
        is_blocked[slices] = True
    return hole_sizes


def compute_errors(path: Path, scale: int, seed: int) -> np.ndarray:
    """Return [4, N] for the cells in holes: the hole's size, GDAL's error, that of dem-jax, and its uncertainty."""
    dem = Elevation(path)
    height, width = (length // scale for length in dem.grid.shape)
    truth = dem.read(get_full_window((height * scale, width * scale)))
    coarse = truth.reshape(height, scale, width, scale).mean((1, 3))
    hole_sizes = cut_holes(coarse, np.random.default_rng(seed))
    coarse = np.where(hole_sizes, np.float32(np.nan), coarse)
    # These are the defaults of gdal_fillnodata. Only the holes that were cut are taken from its result.
    gdal_fill = fillnodata(coarse.copy(), ~np.isnan(coarse), max_search_distance=100, smoothing_iterations=0)
    gdal_fill = np.where(hole_sizes, gdal_fill, coarse)
    if scale == 1:
        filled = FilledHeights(HeightArray.from_array(coarse))
        heights = filled.read(get_full_window(coarse.shape))
        deviation = filled.read_deviation(get_full_window(coarse.shape))
    else:
        heights, deviation = dem_jax.upscale(coarse, scale, fill_voids=True, uncertainty=True)
        gdal_fill = dem_jax.upscale(gdal_fill, scale)
        hole_sizes = ndimage.zoom(hole_sizes, scale, order=0, mode="nearest", grid_mode=True)
    return np.stack([hole_sizes, gdal_fill - truth, heights - truth, deviation])[:, hole_sizes > 0]


def format_row(label: str, errors: np.ndarray) -> str:
    """Return both RMSEs, the reduction, and the fraction of errors within two standard deviations."""
    gdal_rmse, rmse = np.sqrt(np.mean(errors[1:3] ** 2, axis=1))
    coverage = np.mean(np.abs(errors[2]) <= 2 * errors[3])
    return f"{label:24} {gdal_rmse:8.2f} {rmse:8.2f} {1 - rmse / gdal_rmse:10.1%} {coverage:10.1%}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sites", nargs="+", type=Path)
    parser.add_argument("--scale", type=int, default=4)
    parser.add_argument("--seeds", type=int, default=3, help="the number of sets of holes for each DEM")
    arguments = parser.parse_args()
    print(f"{'RMSE':24} {'GDAL':>8} {'dem-jax':>8} {'reduction':>10} {'within 2σ':>10}")
    site_errors = []
    for site in arguments.sites:
        paths = sorted(site.glob("*.tif")) if site.is_dir() else [site]
        errors = [
            compute_errors(path, arguments.scale, index * arguments.seeds + seed)
            for index, path in enumerate(paths)
            for seed in range(arguments.seeds)
        ]
        site_errors.append(np.hstack(errors))
        print(format_row(site.stem, site_errors[-1]))
    all_errors = np.hstack(site_errors)
    for size in np.unique(all_errors[0]):
        print(format_row(f"holes of {size:g} cells", all_errors[:, all_errors[0] == size]))
