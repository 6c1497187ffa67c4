"""Writes the rasters of `footprints`: a mask, the probability of a building, and a preview."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import shapely
from rasterio import features

from dem_jax.geo.readers import vector
from dem_jax.geo.readers.raster import Raster
from dem_jax.geo.resampling.warp import Regridder, WindowReader
from dem_jax.geo.writers.geotiff import WindowWriter, write_raster
from dem_jax.geo.writers.geotiff_profile import GeoTiffProfile
from dem_jax.inference import streaming
from dem_jax.tasks.buildings.scene import Scene
from dem_jax.windows import Window, get_full_window, subdivide_window

type GetTags = Callable[[], dict[str, str]]

MASK_FORMAT = GeoTiffProfile("uint8")
PROBABILITY_FORMAT = GeoTiffProfile("float32")
_BLOCK_SHAPE = (2048, 2048)
_MAX_PREVIEW_SIZE = 2048
_MIN_PREVIEW_PIXEL_SIZE_M = 0.2
_OUTLINE_COLOUR = (1, 1, 0)


def _write_geotiff(
    read: WindowReader, scene: Scene, path: Path, file_format: GeoTiffProfile, title: str, get_tags: GetTags
) -> None:
    windows = subdivide_window(get_full_window(scene.output_grid.shape), _BLOCK_SHAPE)
    streaming.to_file(read, windows, path, scene.output_grid, file_format, title, get_tags)


def create_mask_reader(scene: Scene, polygons: np.ndarray) -> WindowReader:
    """Return a function that rasterizes `polygons` as 0 and 1 on a window of `scene.output_grid`. Nodata is 255."""
    tree = shapely.STRtree(polygons)

    def read_mask(window: Window) -> np.ndarray:
        mask = (vector.rasterize_polygons(tree, scene.output_grid.get_subgrid(window)) > 0).astype(np.uint8)
        mask[scene.read_nodata_mask(window)] = MASK_FORMAT.nodata
        return mask

    return read_mask


def write_mask(path: Path, scene: Scene, polygons: np.ndarray, get_tags: GetTags) -> None:
    """Write `polygons` as a 0/1 GeoTIFF on the grid of the image."""
    _write_geotiff(create_mask_reader(scene, polygons), scene, path, MASK_FORMAT, "Writing the mask", get_tags)


@contextlib.contextmanager
def open_probability_writer(path: Path, scene: Scene, get_tags: GetTags) -> Iterator[WindowWriter]:
    """Yield a writer for windows of `scene.grid`. On exit, they are resampled to the grid of the image."""
    with tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
        temporary_path = Path(temporary_directory, "probability.tif")
        with write_raster(temporary_path, scene.grid, PROBABILITY_FORMAT) as write:
            yield write
        raster = Raster(temporary_path)
        regridder = Regridder(scene.grid, scene.output_grid)

        def read_stored(window: Window) -> np.ndarray:
            values, nodata_mask = raster.read_raw(window)
            return np.where(nodata_mask, np.nan, values[..., 0])

        def read_resampled(window: Window) -> np.ndarray:
            return np.where(
                scene.read_nodata_mask(window), np.nan, regridder.resample_window(read_stored, window).clip(0, 1)
            )

        with raster.dataset:
            _write_geotiff(read_resampled, scene, path, PROBABILITY_FORMAT, "Writing the probability", get_tags)


def write_preview(path: Path, scene: Scene, polygons: np.ndarray) -> None:
    """Write a PNG of the outlines on the stretched image."""
    from matplotlib.image import imsave  # slow to import

    longest_side_m = np.multiply(scene.output_grid.shape, scene.output_grid.get_ground_resolution()).max()
    grid = scene.output_grid.resize_to_ground_resolution(
        max(longest_side_m / _MAX_PREVIEW_SIZE, _MIN_PREVIEW_PIXEL_SIZE_M)
    )
    colour = np.nan_to_num(
        Regridder(scene.image.grid, grid).resample_window(scene.image.read, get_full_window(grid.shape)), nan=1
    )
    if len(polygons):
        outline_mask = features.rasterize(shapely.boundary(polygons), grid.shape, transform=grid.transform) > 0
        colour[outline_mask] = _OUTLINE_COLOUR
    imsave(path, colour.clip(0, 1), format="png")
