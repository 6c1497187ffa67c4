"""The georeferencing of a raster, and the grids that are derived from it."""

import contextlib
import math
from dataclasses import dataclass, field, replace

import numpy as np
import rasterio
from rasterio import warp
from rasterio._err import CPLE_BaseError
from rasterio.crs import CRS
from rasterio.transform import Affine

from dem_jax.errors import InputError
from dem_jax.geo.georeferencing import crs as crs_utils
from dem_jax.windows import Shape, Window, get_full_window

Bounds = tuple[float, float, float, float]  # west, south, east, north

# Positions that differ by less than this many cells are equal.
_TOLERANCE_CELLS = 1e-6


def reproject_points(source: CRS, target: CRS, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Transform the points (`x`, `y`) from the CRS `source` to the CRS `target`.

    Returns:
        Array of shape [2, *x.shape]: x and y in the map unit of `target`.
    """
    try:
        points = np.array(warp.transform(source, target, x.ravel(), y.ravel())).reshape(2, *x.shape)
    except CPLE_BaseError as error:
        raise InputError(f"cannot convert between the two coordinate systems here: {error}") from None
    if not np.isfinite(points).all():
        raise InputError("cannot convert between the two coordinate systems here: a point is outside one of them")
    return points


def normalize_bounds(bounds: Bounds, is_geographic: bool) -> Bounds:
    """Validate `bounds`, and return them with an eastern edge beyond 180 if they cross the antimeridian."""
    west, south, east, north = bounds
    east += 360 * bool(is_geographic and west - east > 180)
    if not (west < east and south < north and np.isfinite(bounds).all()):
        raise InputError(f"the bounds must be west, south, east, north, in that order; got {_format_bounds(bounds)}")
    return west, south, east, north


def _format_bounds(bounds: Bounds) -> str:
    return " ".join(f"{edge:.10g}" for edge in bounds)


@dataclass(frozen=True)
class Grid:
    """The shape and the georeferencing of a raster.

    Attributes:
        shape: The height and width in cells.
        transform: Maps (column, row) to (x, y). Cell i spans [i, i + 1].
        crs: If None, the map unit is assumed to be the metre.
        unit_error_message: Set if the map unit is ambiguous. Methods that need the unit raise it as an `InputError`.
    """

    shape: Shape
    transform: Affine = Affine.identity()  # noqa: RUF009 (immutable)
    crs: CRS | None = None
    unit_error_message: str | None = field(default=None, compare=False)

    @property
    def bounds(self) -> Bounds:
        height, width = self.shape
        x, y = self.to_map(np.array([0, 0, height, height]), np.array([0, width, 0, width]))
        return x.min(), y.min(), x.max(), y.max()

    @property
    def is_georeferenced(self) -> bool:
        """Whether the grid has a CRS or a transform other than the identity."""
        return bool(self.crs) or not self.transform.is_identity

    @property
    def is_geographic(self) -> bool:
        return bool(self.crs and self.crs.is_geographic)

    @property
    def meters_per_map_unit(self) -> float:
        """Metres in one map unit of a projected CRS, and 1 otherwise."""
        return self.crs.units_factor[1] if self.crs and not self.is_geographic else 1.0

    @property
    def center_x(self) -> float:
        return (self.bounds[0] + self.bounds[2]) / 2

    @property
    def wraparound_column_count(self) -> int | None:
        """The number of columns in 360 degrees of longitude, or None if the grid does not span all longitudes."""
        transform = self.transform
        if not self.is_geographic or transform.b or transform.d:
            return None
        count = 360 / abs(transform.a)
        return round(count) if abs(count - round(count)) < 0.05 and round(count) <= self.shape[1] else None

    def _require_unit(self) -> None:
        if self.unit_error_message:
            raise InputError(self.unit_error_message)

    def _compute_longitude_offsets(self, x: np.ndarray) -> np.ndarray:
        """Return the multiple of 360 that moves each longitude in `x` nearest to this grid."""
        west, _, east, _ = self.bounds
        return np.where((x < west) | (x > east), 360 * np.round((self.center_x - x) / 360), 0)

    def wrap_longitudes(self, x: np.ndarray) -> np.ndarray:
        """Return `x` in this grid's longitude range: -170 is 190 across the antimeridian. Eastings are unchanged."""
        return x + self._compute_longitude_offsets(x) if self.is_geographic else x

    def translate_x(self, offset: float) -> "Grid":
        """Return this grid moved east by `offset` map units."""
        return replace(self, transform=Affine.translation(offset, 0) @ self.transform)

    def to_map(self, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        """Return the map coordinates (x, y), as an array [2, ...], of fractional rows and columns."""
        a, b, c, d, e, f = self.transform[:6]
        return np.array([a * cols + b * rows + c, d * cols + e * rows + f])

    def to_cells(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the fractional (rows, columns), as an array [2, ...], of map coordinates."""
        a, b, c, d, e, f = (~self.transform)[:6]
        return np.array([d * x + e * y + f, a * x + b * y + c])

    def get_sample_points(self) -> np.ndarray:
        """Return evenly spaced (rows, columns) from edge to edge, as an array [2, 65, 65]."""
        return np.array(np.meshgrid(*(np.linspace(0, length, 65) for length in self.shape), indexing="ij"))

    def get_ground_resolution(self) -> tuple[float, float]:
        """Return the height and width in metres of the central cell, corrected for the projection's distortion."""
        self._require_unit()
        x, y = self.to_map(self.shape[0] / 2 + np.array([0, 1, 0]), self.shape[1] / 2 + np.array([0, 0, 1]))
        points = np.array([x, y]) * self.meters_per_map_unit
        if crs_utils.is_geographic_or_projected(self.crs):
            geocentric_crs, radius_m = crs_utils.get_geocentric_crs(self.crs)
            if self.is_geographic:
                points = np.radians([x * np.cos(np.radians(y[0])), y]) * radius_m
            with contextlib.suppress(CPLE_BaseError):  # raised for coordinates outside the domain of the CRS
                geocentric_points = np.array(warp.transform(self.crs, geocentric_crs, x, y, np.zeros(3)))
                points = geocentric_points if np.isfinite(geocentric_points).all() else points
        y_resolution, x_resolution = np.linalg.norm(points[:, 1:] - points[:, :1], axis=0)
        return float(y_resolution), float(x_resolution)

    def resize_to(self, shape: Shape) -> "Grid":
        """Return a grid of `shape` cells with the same bounds."""
        scaling = Affine.scale(self.shape[1] / shape[1], self.shape[0] / shape[0])
        return replace(self, shape=shape, transform=self.transform @ scaling)

    def scale_by(self, factor: float) -> "Grid":
        """Return a grid with the same bounds and `factor` times as many cells along each axis, rounded."""
        return self.resize_to((max(1, round(self.shape[0] * factor)), max(1, round(self.shape[1] * factor))))

    def resize_to_ground_resolution(self, resolution_m: float) -> "Grid":
        """Return a grid with the same bounds and cells of about `resolution_m`. An axis within 2% is unchanged."""
        factors = np.array(self.get_ground_resolution()) / resolution_m
        height, width = np.where(abs(factors - 1) < 0.02, 1, factors) * self.shape
        return self.resize_to((max(1, round(height)), max(1, round(width))))

    def align_to_resolution(self, resolution_m: float) -> "Grid":
        """Return an aligned grid of square cells of `resolution_m`, or in degrees the nearest integer scale."""
        if self.is_geographic:
            return self.scale_by(max(1, round(self.get_ground_resolution()[0] / resolution_m)))
        self._require_unit()
        return self.align_to_cell_size(resolution_m / self.meters_per_map_unit)

    def align_to_cell_size(self, cell_size: float) -> "Grid":
        """Return a covering grid of square cells whose edges are multiples of `cell_size` map units (GDAL's -tap)."""
        west, south, east, north = np.array(self.bounds) / cell_size
        left = math.floor(west + _TOLERANCE_CELLS)
        top = math.ceil(north - _TOLERANCE_CELLS)
        height = top - math.floor(south + _TOLERANCE_CELLS)
        width = math.ceil(east - _TOLERANCE_CELLS) - left
        return Grid((height, width), Affine(cell_size, 0, left * cell_size, 0, -cell_size, top * cell_size), self.crs)

    def get_subgrid(self, window: Window) -> "Grid":
        """Return the grid of the cells in `window`."""
        return replace(self, shape=window.shape, transform=self.transform @ Affine.translation(window.col, window.row))

    def clip_to_bounds(self, bounds: Bounds) -> "Grid":
        """Return the cells that intersect `bounds`, which are in this grid's CRS and may cross the antimeridian."""
        west, south, east, north = normalize_bounds(bounds, self.is_geographic)
        grid = self
        if self.is_geographic:
            grid = self.translate_x(-float(self._compute_longitude_offsets(np.array((west + east) / 2))))
        rows, cols = grid.to_cells(np.array([west, west, east, east]), np.array([south, north, south, north]))
        window = get_bounding_window(rows, cols, -_TOLERANCE_CELLS)
        can_wrap = self.wraparound_column_count and east - west < 360
        window = window.intersect_with(
            Window(0, window.col, self.shape[0], window.width) if can_wrap else get_full_window(self.shape)
        )
        if window.is_empty:
            raise InputError(f"the bounds lie outside the raster, which covers {_format_bounds(self.bounds)}")
        return grid.get_subgrid(window)

    def shares_crs(self, other: "Grid") -> bool:
        """Return whether both grids have the same horizontal CRS. Raise `InputError` if only one has a CRS."""
        if bool(self.crs) != bool(other.crs):
            raise InputError("one raster has a coordinate system and the other has none")
        if self.crs == other.crs:
            return True
        return crs_utils.get_horizontal_crs(self.crs) == crs_utils.get_horizontal_crs(other.crs)

    def locate_in(self, other: "Grid", rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        """Return the fractional (rows, columns) on `other`, as an array [2, ...], of positions on this grid."""
        x, y = self.to_map(rows, cols)
        if not self.shares_crs(other):
            x, y = reproject_points(self.crs, other.crs, x, y)
        return other.to_cells(other.wrap_longitudes(x), y)

    def is_parallel_to(self, other: "Grid") -> bool:
        """Return whether `other` has the same CRS and no relative rotation, so that resampling is separable."""
        relative = ~other.transform @ self.transform
        return self.shares_crs(other) and max(abs(relative.b), abs(relative.d)) * max(self.shape) < _TOLERANCE_CELLS

    def get_cell_size_in(self, other: "Grid") -> tuple[float, float]:
        """Return the height and width of a cell in cells of `other`, measured at the center of the smaller grid."""
        if self.shares_crs(other):
            relative = ~other.transform @ self.transform
            return round(math.hypot(relative.b, relative.e), 7), round(math.hypot(relative.a, relative.d), 7)
        area, other_area = (math.prod(grid.get_ground_resolution()) * math.prod(grid.shape) for grid in (self, other))
        if area > 4 * other_area:
            row, col = other.locate_in(self, np.array([other.shape[0] / 2]), np.array([other.shape[1] / 2]))[:, 0]
        else:
            row = self.shape[0] / 2
            col = self.shape[1] / 2
        x, y = reproject_points(self.crs, other.crs, *self.to_map(row + np.array([0, 1, 0]), col + np.array([0, 0, 1])))
        points = other.to_cells(np.unwrap(x, period=360) if other.is_geographic else x, y)
        height, width = np.linalg.norm(points[:, 1:] - points[:, :1], axis=0).round(7)
        return float(height), float(width)

    def overlaps_with(self, other: "Grid") -> bool:
        """Return whether the bounds of the two grids intersect."""
        if self.shares_crs(other):
            west, south, east, north = self.bounds
        elif self.is_geographic and not other.is_geographic:  # this grid may exceed the domain of the projection
            return other.overlaps_with(self)
        else:
            try:
                with rasterio.Env():
                    west, south, east, north = warp.transform_bounds(self.crs, other.crs, *self.bounds)
            except CPLE_BaseError:  # no transformation exists, as between two planets
                return False
        left, bottom, right, top = other.bounds
        if other.is_geographic:
            east += 360 * (west > east)
            west, east = np.array([west, east]) + other._compute_longitude_offsets(np.array((west + east) / 2))
        return bool(south < top and north > bottom and west < right and east > left)


def get_bounding_window(rows: np.ndarray, cols: np.ndarray, margin: float) -> Window:
    """Return the bounding window of the fractional positions (`rows`, `cols`), with `margin` cells on each side."""
    row = math.floor(rows.min() - margin)
    col = math.floor(cols.min() - margin)
    return Window(row, col, math.ceil(rows.max() + margin) - row, math.ceil(cols.max() + margin) - col)
