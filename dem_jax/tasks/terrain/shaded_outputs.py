"""Writes the hillshade and the preview of an upscale, from the heights that it has written."""

import contextlib
import functools
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dem_jax._internal.atomic_write import OutputTransaction
from dem_jax._internal.files import StrPath, expand_path
from dem_jax.errors import OutputError
from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.geo.hillshade import HILLSHADE_NODATA, Hillshader
from dem_jax.geo.readers.raster import Raster
from dem_jax.geo.resampling.warp import Regridder, WindowReader
from dem_jax.geo.writers.geotiff_profile import GeoTiffProfile, reserve_geotiff_output
from dem_jax.inference import streaming
from dem_jax.tasks.terrain.plan import UpscalePlan
from dem_jax.windows import Window, get_full_window, subdivide_window

_HILLSHADE_WINDOW_SHAPE = (1024, 2048)
# A preview shows a square of this many source cells, within this range of output cells.
_PREVIEW_SOURCE_CELL_COUNT = 96
_PREVIEW_SIZE_RANGE = (256, 1024)
_PREVIEW_CANDIDATES_PER_AXIS = 5
_PREVIEW_DPI = 190


@dataclass(frozen=True)
class _HillshadeProfile(GeoTiffProfile):
    """The storage format of a hillshade."""

    dtype: str = "uint8"

    @property
    def nodata(self) -> float:
        return HILLSHADE_NODATA

    @property
    def compression_ratio(self) -> float:
        return 0.7


@contextlib.contextmanager
def _open_heights(path: Path) -> Iterator[WindowReader]:
    """Yield a reader of the float32 raster `path`, with no inference about its values."""
    raster = Raster(path)

    def read_heights(window: Window) -> np.ndarray:
        values, nodata_mask = raster.read_raw(window)
        return np.where(nodata_mask, np.float32(np.nan), values[..., 0])

    with raster.dataset:
        yield read_heights


def _choose_preview_window(read_heights: WindowReader, grid: Grid, cell_size: float) -> Window:
    """Return the window with the most relief among evenly spaced ones. `cell_size` is in source cells."""
    size = int(np.clip(_PREVIEW_SOURCE_CELL_COUNT / cell_size, *_PREVIEW_SIZE_RANGE))
    height, width = (min(size, length) for length in grid.shape)
    rows, cols = (
        np.unique(np.linspace(0, max(length - size, 0), _PREVIEW_CANDIDATES_PER_AXIS, dtype=int)).tolist()
        for length in grid.shape
    )

    def measure_relief(window: Window) -> float:
        return float(np.nansum(np.abs(np.diff(read_heights(window)))))

    return max((Window(row, col, height, width) for row, col in itertools.product(rows, cols)), key=measure_relief)


class ShadedOutputs:
    """Reserves the GeoTIFF `hillshade` and the PNG `preview` in `transaction`. Either may be None.

    The hillshade takes the tags of `heights_format` and is a COG if that is. Its creation options are the defaults,
    since those for float32 heights may be invalid for bytes.
    """

    def __init__(
        self,
        transaction: OutputTransaction,
        plan: UpscalePlan,
        heights_format: GeoTiffProfile,
        hillshade: StrPath | None,
        preview: StrPath | None,
    ) -> None:
        self.is_requested = bool(hillshade or preview)
        if not self.is_requested:
            return
        self._plan = plan
        self._shader = Hillshader(plan.target, plan.dem.meters_per_unit)
        settings = json.loads(heights_format.tags["DEM_JAX_SETTINGS"]) | {"layer": "hillshade"}
        tags = {**heights_format.tags, "DEM_JAX_SETTINGS": json.dumps(settings)}
        self._format = _HillshadeProfile(cog=heights_format.cog, tags=tags)
        self._hillshade_path = None
        if hillshade:
            path = expand_path(hillshade).absolute()
            self._hillshade_path = reserve_geotiff_output(transaction, path, plan.target, self._format)
        if preview and expand_path(preview).suffix.lower() != ".png":
            raise OutputError(f"{preview}: the preview is a PNG, so its name must end in .png")
        self._preview_path = transaction.reserve_file(preview) if preview else None

    def _write_hillshade(self, path: Path, read_heights: WindowReader) -> None:
        grid = self._plan.target
        windows = subdivide_window(get_full_window(grid.shape), _HILLSHADE_WINDOW_SHAPE)
        shade_window = functools.partial(self._shader.shade_window, read_heights)
        get_tags = self._plan.format_inference_tags
        streaming.to_file(shade_window, windows, path, grid, self._format, "Writing the hillshade", get_tags)

    def _write_preview(self, path: Path, read_heights: WindowReader) -> None:
        from dem_jax.evaluation import plots  # matplotlib is slow to import

        dem = self._plan.dem
        regridder = Regridder(dem.grid, self._plan.target)
        window = _choose_preview_window(read_heights, self._plan.target, max(regridder.cell_size))
        read_cubic: WindowReader = functools.partial(regridder.resample_window, dem.read)
        readers = {"cubic": read_cubic, "dem-jax": read_heights}
        shades = {title: self._shader.shade_window(read, window) for title, read in readers.items()}
        images = {title: np.where(shade == HILLSHADE_NODATA, np.nan, shade) for title, shade in shades.items()}
        plots.draw_hillshades(images).savefig(path, format="png", dpi=_PREVIEW_DPI)

    def write(self, heights_path: Path) -> None:
        """Write the requested outputs from the complete raster of upscaled heights at `heights_path`."""
        with _open_heights(heights_path) as read_heights:
            if self._hillshade_path:
                self._write_hillshade(self._hillshade_path, read_heights)
            if self._preview_path:
                self._write_preview(self._preview_path, read_heights)
