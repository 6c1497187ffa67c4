"""An image and its surface model, on the grid that a model runs on."""

from typing import Any

import numpy as np

from dem_jax.config.buildings import BuildingData
from dem_jax.errors import InputError
from dem_jax.geo.georeferencing.grid import Bounds
from dem_jax.geo.readers.elevation import Elevation
from dem_jax.geo.readers.imagery import Imagery
from dem_jax.geo.resampling.warp import Regridder
from dem_jax.tasks.buildings.extra_bands import ExtraBandReader
from dem_jax.tasks.buildings.ndsm.pair_validation import check_height_pair
from dem_jax.tasks.buildings.ndsm.surface import Surface
from dem_jax.windows import Window

_MAX_CELL_SIZE_M = 3.0  # Larger cells do not resolve buildings.


class Scene:
    """Resamples an image to `data.pixel_size`, and aligns a DSM and a DTM with it by their georeferencing.

    Attributes:
        output_grid: The grid of the image, clipped to `bounds`.
        grid: The same extent at the model's pixel size. Its windows may extend into the rest of the image.
        image_pixel_size_m: The pixel size of the image, in metres.
    """

    def __init__(
        self,
        image: Imagery,
        dsm: Elevation | None,
        data: BuildingData,
        bounds: Bounds | None = None,
        dtm: Elevation | None = None,
    ) -> None:
        self.image = image
        self.dsm = dsm
        self.dtm = dtm
        self._data = data
        self._bounds = bounds
        for raster in filter(None, [image, dsm]):
            cell_size_m = max(raster.grid.get_ground_resolution())
            if cell_size_m > _MAX_CELL_SIZE_M * 1.01:
                raise InputError(
                    f"{raster.path} has cells of {cell_size_m:.3g} m, too coarse to show buildings (the limit is "
                    f"{_MAX_CELL_SIZE_M:g} m)"
                )
        self.output_grid = image.grid.clip_to_bounds(bounds) if bounds else image.grid
        self.grid = self.output_grid
        if data.pixel_size and image.grid.is_georeferenced:
            self.grid = self.output_grid.resize_to_ground_resolution(data.pixel_size)
        self.image_pixel_size_m = max(image.grid.get_ground_resolution())
        self._read_bands = ExtraBandReader(image, data.extra_bands).read if data.extra_bands else image.read
        self._image_regridder = Regridder(image.grid, self.grid)
        for heights in filter(None, [dsm, dtm]):
            if not heights.grid.overlaps_with(self.output_grid):
                raise InputError(
                    f"{heights.path} does not overlap {image.path}{' within the bounds' if bounds else ''}"
                )
        self._surface = Surface(dsm, self.grid, data, dtm) if dsm else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Scene, (self.image, self.dsm, self._data, self._bounds, self.dtm)

    def check_dtm(self) -> None:
        """Raise InputError if the scene has a DTM that is not the ground of its DSM."""
        if self.dsm and self.dtm and self._surface:
            check_height_pair(self.dsm, self.dtm, self._surface.sample_height_pairs())

    def read_nodata_mask(self, window: Window) -> np.ndarray:
        """Return the nodata mask [H, W] of a window of `output_grid`."""
        center = self.output_grid.locate_in(self.image.grid, np.array(window.row + 0.5), np.array(window.col + 0.5))
        row, col = np.floor(center).astype(int).tolist()
        return self.image.read_nodata_mask(window._replace(row=row, col=col))

    def read_image(self, window: Window) -> np.ndarray:
        """Return RGB and then `data.extra_bands`, [H, W, C] from 0 to 1, for a window of `grid`. Nodata is NaN."""
        return self._image_regridder.resample_window(self._read_bands, window)

    def read_heights(self, window: Window) -> np.ndarray:
        """Return metres above the ground [H, W] for a window of `grid`, with NaN where they are unknown."""
        return self._surface.read_heights(window) if self._surface else np.full(window.shape, np.nan, np.float32)
