"""An orthophoto that guides an upscale."""

from dataclasses import dataclass

import numpy as np

from dem_jax.errors import InputError
from dem_jax.geo.detection.options import SourceOptions
from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.geo.readers.data_array import RasterSource
from dem_jax.geo.readers.imagery import Imagery
from dem_jax.geo.resampling.warp import Regridder
from dem_jax.windows import Window


@dataclass(frozen=True)
class Guide:
    """An image and the grid that locates it relative to the DEM."""

    image: Imagery
    grid: Grid

    @classmethod
    def from_source(cls, source: RasterSource, dem: Grid, options: SourceOptions | None = None) -> "Guide":
        """Open the image. If it or the DEM is not georeferenced, both must have the same extent and aspect ratio."""
        image = Imagery(source, options=options)
        if image.grid.is_georeferenced and dem.is_georeferenced:
            if not image.grid.overlaps_with(dem):
                raise InputError(f"{image.path} does not overlap the DEM")
            return cls(image, image.grid)
        if not np.isclose(np.divide(*image.grid.shape), np.divide(*dem.shape), rtol=0.02):
            raise InputError(f"{image.path} and the DEM are not both georeferenced, and their aspect ratios differ")
        return cls(image, dem.resize_to(image.grid.shape))

    def read(self, grid: Grid, window: Window) -> np.ndarray:
        """Return colour of shape [H, W, 3] from 0 to 1 for a window of `grid`, with NaN for nodata."""
        return Regridder(self.grid, grid).resample_window(self.image.read, window).clip(0, 1)
