"""Reads one terrain example: a fine DEM, and optionally a real coarse DEM and an orthophoto of the same ground."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from rasterio.transform import Affine
from scipy import ndimage

from dem_jax.config.terrain import GUIDE_FILL_VALUE
from dem_jax.errors import InputError
from dem_jax.geo.detection.options import SourceOptions
from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.geo.readers.elevation import Elevation, HeightArray, Heights
from dem_jax.geo.readers.original_resolution import invert_upsampling
from dem_jax.geo.readers.prepared_heights import PreparedHeights
from dem_jax.geo.readers.raster import Raster
from dem_jax.geo.resampling.warp import Regridder
from dem_jax.tasks.terrain.guide import Guide
from dem_jax.tasks.terrain.preprocessing import GridAdapter
from dem_jax.windows import Window, get_full_window

# The file names of the data set of Argudo et al.
TEXT_FINE_SUFFIX = "_2m.dem"
TEXT_COARSE_SUFFIX = "_15m.dem"
TEXT_IMAGE_SUFFIX = "_ortho1m.jpg"
_LOWPASS_SIGMA_CELLS = 3  # in coarse cells


def read_text_grid(path: Path) -> HeightArray:
    """Read a comma-separated grid of Argudo et al., which has 2 m cells."""
    try:
        lines = [line.strip().rstrip(",") for line in path.read_text("utf-8-sig").splitlines()]
        if not any(lines):
            raise ValueError("it is empty")
        heights = HeightArray.from_array(
            np.loadtxt(lines, np.float32, comments=None, delimiter=",", quotechar='"', ndmin=2)
        )
    except ValueError as error:
        raise InputError(f"{path} is not a comma-separated grid of heights: {error}") from None
    return HeightArray(heights.values, Grid(heights.grid.shape, Affine.scale(2, -2)))


def is_text_grid(path: Path) -> bool:
    return path.name.lower().endswith((TEXT_FINE_SUFFIX, TEXT_COARSE_SUFFIX))


@functools.lru_cache(2)  # keeps only the two files of the current example open
def _open_heights_cached(path: Path, mtime_ns: int, options: SourceOptions | None, grid: Grid | None) -> Heights:
    if is_text_grid(path):
        return read_text_grid(path)
    elevation = Elevation(path, options=options)
    elevation.grid = grid or elevation.grid
    return elevation


def open_heights(path: Path, options: SourceOptions | None = None, grid: Grid | None = None) -> Heights:
    """Open a DEM. `grid` replaces the georeferencing of a raster that has none."""
    return _open_heights_cached(path, path.stat().st_mtime_ns, options, grid)


@functools.lru_cache(1)
def _restore_resolution(heights: Elevation) -> Heights:
    """Return a DEM at the cell size of its `src_resolution`."""
    area = get_full_window(heights.grid.shape)
    return invert_upsampling(heights, area, heights.options.src_resolution, heights.offset, heights.inferences)


def read_in_meters(heights: Heights, grid: Grid, window: Window) -> np.ndarray:
    """Return `heights` in metres on a window of `grid`, by cubic resampling, with NaN in voids."""
    is_same_grid = heights.grid == grid
    values = (
        heights.read(window) if is_same_grid else Regridder(heights.grid, grid).resample_window(heights.read, window)
    )
    return values * np.float32(heights.meters_per_unit)


class _ZeroMaskedHeights(PreparedHeights):
    """A DEM in which zeros beside a cliff read as nodata, so that a network does not learn the edge of a collar."""

    def read(self, window: Window) -> np.ndarray:
        return self.read_masked(window)


def _mask_zero_cliffs(heights: Heights, source: Heights) -> Heights:
    """Return `heights`, a view of the file `source`, without its zeros beside a cliff, unless `src_nodata` is set."""
    if not isinstance(source, Elevation) or source.options.src_nodata is not None:
        return heights
    return _ZeroMaskedHeights(heights, float(np.float32(source.offset)), source.inferences)


def _apply_lowpass_filter(values: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    """Return the Gaussian mean of the values that are not NaN."""
    total = ndimage.gaussian_filter(np.nan_to_num(values), sigma)
    weight = ndimage.gaussian_filter((~np.isnan(values)).astype(np.float32), sigma)
    return total / np.maximum(weight, 1e-6)


@dataclass(frozen=True)
class Example:
    """A fine DEM, and the real coarse one of the same ground if there is one.

    Attributes:
        is_levelled: Whether the pair's low-frequency differences, such as forests, are removed from the fine DEM.
        fine_grid: The grid of a fine DEM without georeferencing, which gives it the extent of its partner.
        coarse_grid: The same for a coarse DEM.
    """

    name: str
    region: str
    fine_path: Path
    coarse_path: Path | None = None
    image_path: Path | None = None
    options: SourceOptions = field(default_factory=SourceOptions)
    is_levelled: bool = False
    fine_grid: Grid | None = None
    coarse_grid: Grid | None = None

    @property
    def paths(self) -> dict[str, Path]:
        paths = {"fine": self.fine_path, "coarse": self.coarse_path, "image": self.image_path}
        return {role: path for role, path in paths.items() if path}

    @property
    def fine(self) -> Heights:
        return open_heights(self.fine_path, self.options, self.fine_grid)

    @property
    def grid(self) -> Grid:
        return self.fine.grid

    @property
    def coarse(self) -> Heights | None:
        return open_heights(self.coarse_path, self.options, self.coarse_grid) if self.coarse_path else None

    def _open_training_input(self) -> Heights | None:
        coarse = self.coarse
        if not isinstance(coarse, Elevation):
            return coarse
        return _mask_zero_cliffs(_restore_resolution(coarse) if self.options.src_resolution else coarse, coarse)

    def open_guide(self) -> Guide:
        if not self.image_path:
            raise InputError(f"the model needs an orthophoto, but {self.fine_path} has none of its name in image/")
        return Guide.from_source(self.image_path, self.fine.grid, SourceOptions(stretch=self.options.stretch))

    def list_dependencies(self, is_guided: bool) -> list[Path]:
        """Return every file that is read, with sidecar files and VRT members."""
        paths = [path for role, path in self.paths.items() if is_guided or role != "image"]
        return [file for path in paths for file in ([path] if is_text_grid(path) else Raster(path).list_files())]

    def check_adapter(self, adapter: GridAdapter) -> None:
        """Raise InputError if the network of `adapter` cannot use this pair."""
        if self.coarse_path and is_text_grid(self.coarse_path) and not adapter.has_upsampled_input:
            raise InputError(f"{self.coarse_path} is already upsampled, so it suits only DSRFB and its like")

    def create_layer_reader(
        self, adapter: GridAdapter, is_guided: bool = False
    ) -> tuple[Grid, Callable[[Window], dict[str, np.ndarray]]]:
        """Return the grid of the network's output, and a function that reads the cache's layers on a window of it.

        "fine" and "coarse" are [H, W] in metres, "valid" is their common mask, and "guide" is uint8 [H, W, 3].
        Zeros beside a cliff, which are sea or a collar, are NaN.
        """
        self.check_adapter(adapter)
        input_grid = grid = self.fine.grid
        coarse = self._open_training_input()
        if coarse:
            input_grid, grid = adapter.get_pair_grids(coarse.grid, self.fine.grid)
        open_guide = functools.lru_cache(1)(self.open_guide)
        scale = adapter.scale

        def read_layers(window: Window) -> dict[str, np.ndarray]:
            layers = {"fine": read_in_meters(_mask_zero_cliffs(self.fine, self.fine), grid, window)}
            coarse = self._open_training_input()
            if coarse:
                cells = window.coarsen_by(scale)
                repeated = read_in_meters(coarse, input_grid, cells).repeat(scale, 0).repeat(scale, 1)
                layers["coarse"] = repeated[window.to_slices(cells.scale_by(scale))]
                if self.is_levelled:
                    sigma = _LOWPASS_SIGMA_CELLS * np.array(coarse.grid.get_cell_size_in(grid))
                    layers["fine"] = layers["fine"] - _apply_lowpass_filter(layers["fine"] - layers["coarse"], sigma)
            layers["valid"] = np.asarray(~np.isnan(sum(layers.values())))
            if is_guided:
                colour = np.nan_to_num(open_guide().read(grid, window), nan=GUIDE_FILL_VALUE)
                layers["guide"] = (255 * colour).round().astype(np.uint8)
            return layers

        return grid, read_layers
