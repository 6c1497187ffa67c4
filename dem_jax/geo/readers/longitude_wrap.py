"""Reads a DEM that spans all longitudes as periodic in its columns."""

from dataclasses import dataclass

import numpy as np

from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.geo.readers.elevation import Heights
from dem_jax.windows import Window

# Columns that are repeated at each end. This exceeds the receptive field of a network.
_MARGIN_COLUMN_COUNT = 64


@dataclass(frozen=True)
class LongitudeWrappedReader:
    """A view of a global DEM whose western and eastern edges are opposite a target grid.

    Attributes:
        first_column: The column of `heights` at which `grid` starts.
    """

    heights: Heights
    first_column: int
    grid: Grid

    @classmethod
    def center_on(cls, heights: Heights, target: Grid) -> Heights:
        """Return a view of `heights` that is centered on `target`, or `heights` if it does not span all longitudes."""
        grid = heights.grid
        column_count = grid.wraparound_column_count
        if not column_count:
            return heights
        center_column = target.locate_in(grid, *np.array(target.shape)[:, None] / 2)[1, 0]
        first_column = round(center_column - column_count / 2) - _MARGIN_COLUMN_COUNT
        window = Window(0, first_column, grid.shape[0], column_count + 2 * _MARGIN_COLUMN_COUNT)
        return cls(heights, first_column, grid.get_subgrid(window))

    @property
    def meters_per_unit(self) -> float:
        return self.heights.meters_per_unit

    def read(self, window: Window) -> np.ndarray:
        """Return float32 heights of shape [H, W], with the columns taken modulo 360 degrees."""
        column_count = self.heights.grid.wraparound_column_count
        assert column_count
        columns = (self.first_column + window.col + np.arange(window.width)) % column_count
        runs = np.split(columns, np.flatnonzero(columns[1:] == 0) + 1)
        return np.hstack([self.heights.read(window._replace(col=int(run[0]), width=len(run))) for run in runs])
