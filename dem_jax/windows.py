"""Window arithmetic on raster grids. NumPy only."""

import math
from typing import NamedTuple

import numpy as np

Shape = tuple[int, int]  # (height, width)


class Window(NamedTuple):
    """A rectangle of cells, given by its first row and column and its size. It may extend beyond its raster."""

    row: int
    col: int
    height: int
    width: int

    @property
    def shape(self) -> Shape:
        return self.height, self.width

    @property
    def is_empty(self) -> bool:
        return self.height == 0 or self.width == 0

    def add_margin(self, margin: int) -> "Window":
        """Return this window with `margin` more cells on each side."""
        return Window(self.row - margin, self.col - margin, self.height + 2 * margin, self.width + 2 * margin)

    def scale_by(self, factor: int) -> "Window":
        """Return the same area on a grid that is `factor` times finer."""
        return Window(*(factor * value for value in self))

    def coarsen_by(self, factor: int) -> "Window":
        """Return the cells that this window intersects on a grid that is `factor` times coarser."""
        row = self.row // factor
        col = self.col // factor
        bottom = -(-(self.row + self.height) // factor)
        right = -(-(self.col + self.width) // factor)
        return Window(row, col, bottom - row, right - col)

    def intersect_with(self, other: "Window") -> "Window":
        """Return the intersection with `other`, which is empty if the two are disjoint."""
        row = max(self.row, other.row)
        col = max(self.col, other.col)
        bottom = min(self.row + self.height, other.row + other.height)
        right = min(self.col + self.width, other.col + other.width)
        return Window(row, col, max(bottom - row, 0), max(right - col, 0))

    def to_slices(self, array_window: "Window") -> tuple[slice, slice]:
        """Return the row and column slices of this window in an array that covers `array_window`."""
        row = self.row - array_window.row
        col = self.col - array_window.col
        return slice(row, row + self.height), slice(col, col + self.width)


def get_full_window(shape: tuple[int, ...]) -> Window:
    """Return the window that covers an array of shape [H, W, ...]."""
    return Window(0, 0, shape[0], shape[1])


def subdivide_window(window: Window, tile_shape: Shape) -> list[Window]:
    """Return the tiles that partition `window`, in row-major order. Those at the bottom and right may be smaller."""
    return [
        Window(row, col, *tile_shape).intersect_with(window)
        for row in range(window.row, window.row + window.height, tile_shape[0])
        for col in range(window.col, window.col + window.width, tile_shape[1])
    ]


def round_up(length: float, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `length`."""
    return multiple * math.ceil(length / multiple)


def compute_balanced_chunk_size(length: int, max_size: int, multiple: int) -> int:
    """Split `length` into the minimum number of equal chunks of at most `max_size`.

    Returns:
        The chunk size, rounded up to a multiple of `multiple`.
    """
    chunk_count = math.ceil(length / max_size)
    return round_up(length / chunk_count, multiple)


def crop_array(
    array: np.ndarray, window: Window, fill: float = np.nan, array_window: Window | None = None
) -> np.ndarray:
    """Copy `window` out of `array` [H, W, ...], which covers the window `array_window`, by default at the origin.

    Returns:
        Array of shape [window.height, window.width, ...], with `fill` in the cells that `array` does not cover.
    """
    array_window = array_window or get_full_window(array.shape)
    intersection = window.intersect_with(array_window)
    if intersection == window:
        return np.array(array[window.to_slices(array_window)])
    result = np.full(window.shape + array.shape[2:], fill, array.dtype)
    if not intersection.is_empty:
        result[intersection.to_slices(window)] = array[intersection.to_slices(array_window)]
    return result
