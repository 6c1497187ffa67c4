"""Tiling and stitching of predictions. NumPy only."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from dem_jax.windows import Shape, Window

Stitch = Literal["halo", "average", "plain"]


@dataclass(frozen=True)
class Tiler:
    """Runs a function over a raster in tiles that all have one shape, so that it compiles once.

    Attributes:
        shape: The height and width of the raster.
        tile_shape: The height and width of a tile, without its halo.
        stitch: "plain" joins tiles without overlap (the paper's DSRFB). "average" overlaps them by a quarter and
            takes the mean (DSRFO). "halo" gives each tile a margin of context, which is discarded. "blend" overlaps
            them by half and weights each with a Hann window, for an unbounded receptive field.
        halo: The width in cells of the margin for `stitch="halo"`.
        scale: The number of predicted cells along one cell of the raster.
        stride: A tile with its halo starts on a multiple of this, which pooling layers require.

    Examples:
        >>> from dem_jax.windows import crop_array, get_full_window
        >>> heights = np.arange(35.0).reshape(5, 7)
        >>> tiler = Tiler(heights.shape, (4, 4), "average")
        >>> stitched = tiler.predict_window(lambda tile: crop_array(heights, tile), get_full_window(heights.shape))
        >>> np.array_equal(stitched, heights)
        True
    """

    shape: Shape
    tile_shape: Shape
    stitch: Stitch | Literal["blend"] = "halo"
    halo: int = 0
    scale: int = 1
    stride: int = 1

    @property
    def margin(self) -> int:
        """The number of cells that a prediction reads on each side of its tile."""
        return self.halo if self.stitch == "halo" else 0

    def _compute_tile_offsets(self, axis: int, start: int, length: int) -> tuple[list[int], int]:
        """Return the offsets along `axis` of the tiles that intersect [start, start + length), and their size."""
        tile_size = self.tile_shape[axis]
        end = start + length
        if self.stitch == "halo":
            return list(range(start - (start - self.halo) % self.stride, end, tile_size)), tile_size
        if self.stitch != "blend":
            tile_size = min(tile_size, self.shape[axis])
        overlap = {"plain": 0, "average": tile_size // 4, "blend": tile_size // 2}[self.stitch]
        last_offset = max(self.shape[axis] - tile_size, 0)
        offsets = [*range(0, last_offset, tile_size - overlap), last_offset]
        return [offset for offset in offsets if start - tile_size < offset < end], tile_size

    def list_tiles(self, window: Window) -> list[Window]:
        """Return the tiles, without their halo, that contribute to `window`, in row-major order."""
        rows, height = self._compute_tile_offsets(0, window.row, window.height)
        cols, width = self._compute_tile_offsets(1, window.col, window.width)
        return [Window(row, col, height, width) for row in rows for col in cols]

    def get_input_window(self, window: Window) -> Window:
        """Return the bounding window of the tiles that contribute to `window`, with their halo."""
        return self.get_bounding_window(self.list_tiles(window))

    def get_bounding_window(self, tiles: list[Window]) -> Window:
        """Return the bounding window of `tiles`, which are in row-major order, with their halo."""
        first = tiles[0]
        last = tiles[-1]
        height = last.row + last.height - first.row
        width = last.col + last.width - first.col
        return Window(first.row, first.col, height, width).add_margin(self.margin)

    def _compute_blend_weights(self, shape: Shape) -> np.ndarray:
        if self.stitch == "average":
            return np.ones(shape, np.float32)
        row_weights, column_weights = (np.sin(np.pi * (np.arange(size) + 0.5) / size) ** 2 for size in shape)
        return np.outer(row_weights, column_weights).astype(np.float32)

    def predict_window(self, predict: Callable[[Window], np.ndarray], window: Window) -> np.ndarray:
        """Stitch `window`, which is inside the raster, from `predict(tile)` for each of its tiles.

        Returns:
            Array of shape [window.height * scale, window.width * scale, ...].
        """
        return self.predict_window_batched(lambda tiles: map(predict, tiles), window)

    def predict_window_batched(
        self, predict: Callable[[list[Window]], Iterable[np.ndarray]], window: Window
    ) -> np.ndarray:
        """Stitch `window` from one call `predict(tiles)`, which gives an array for each tile, without its halo.

        Returns:
            Array of shape [window.height * scale, window.width * scale, ...].
        """
        output_window = window.scale_by(self.scale)
        tiles = self.list_tiles(window)
        result = None
        is_weighted = self.stitch in ("average", "blend")
        if is_weighted:
            weights = self._compute_blend_weights(tiles[0].scale_by(self.scale).shape)
            weight_sum = np.zeros(output_window.shape, np.float32)
        for tile, prediction in zip(tiles, predict(tiles), strict=True):
            intersection = tile.intersect_with(window).scale_by(self.scale)
            tile_slices = intersection.to_slices(tile.scale_by(self.scale))
            output_slices = intersection.to_slices(output_window)
            if result is None:
                result = np.zeros(output_window.shape + prediction.shape[2:], prediction.dtype)
            if is_weighted:
                # Update the running weighted mean. Transposing broadcasts the weights over the trailing axes.
                weight_sum[output_slices] += weights[tile_slices]
                difference = prediction[tile_slices] - result[output_slices]
                result[output_slices] += (difference.T / (weight_sum[output_slices] / weights[tile_slices]).T).T
            else:
                result[output_slices] = prediction[tile_slices]
        assert result is not None, f"window must not be empty; got {window}"
        return result
