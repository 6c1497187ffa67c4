"""The coarse inputs that terrain is scored on, each with its ground truth."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rasterio.transform import Affine

from dem_jax.config.terrain import KnownSampling, TerrainConfig
from dem_jax.errors import InputError
from dem_jax.geo.detection.options import SourceOptions
from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.geo.noise import generate_gaussian_field
from dem_jax.geo.readers.elevation import Elevation, HeightArray, Heights
from dem_jax.geo.writers.geotiff import save_array
from dem_jax.serialization.model_file import Model
from dem_jax.tasks.terrain import coarsening
from dem_jax.tasks.terrain.dataset import Example, open_heights, read_in_meters
from dem_jax.tasks.terrain.options import UpscaleOptions
from dem_jax.tasks.terrain.upscale import upscale_to_grid
from dem_jax.windows import get_full_window

REAL_SAMPLING = "real"
# Each simulated sampling, with the kernel that it coarsens with.
SAMPLINGS: dict[str, KnownSampling] = {
    "area": "area",
    "tent": "tent",
    "point": "point",
    "rounded": "area",
    "noisy": "area",
}
_NOISE_METERS = 1.5
_MAX_GAP_FRACTION = 0.5

_logger = logging.getLogger("dem_jax")


def _resample_to_grid(heights: Heights, grid: Grid) -> np.ndarray:
    return read_in_meters(heights, grid, get_full_window(grid.shape))


@dataclass(frozen=True)
class Case:
    """One coarse input, and its ground truth in metres.

    Attributes:
        offsets: The shifts and the bias that co-registration removed, in metres, or none without it.
    """

    example: Example
    sampling: str
    coarse: Heights
    truth: HeightArray
    offsets: tuple[float, ...] = ()

    @classmethod
    def from_example(cls, example: Example, sampling: str, scale: float) -> "Case":
        """Return a real pair as it is, or else the fine DEM coarsened `scale` times with `sampling`."""
        fine = HeightArray(_resample_to_grid(example.fine, example.fine.grid), example.fine.grid)
        if example.coarse:
            return cls(example, REAL_SAMPLING, example.coarse, fine)
        if min(fine.grid.shape) < scale:
            raise InputError(f"{example.fine_path} is too small to coarsen {scale:g} times")
        values = coarsening.coarsen(fine.values, scale, SAMPLINGS[sampling])
        if sampling == "noisy":
            values += _NOISE_METERS * generate_gaussian_field(np.random.default_rng(0), values.shape)
        if sampling in ("noisy", "rounded"):
            values = values.round()
        grid = Grid(values.shape, fine.grid.transform @ Affine.scale(scale), fine.grid.crs)
        coarse = HeightArray(values, grid, options=SourceOptions(src_nodata=example.options.src_nodata))
        covered_window = get_full_window((int(values.shape[0] * scale), int(values.shape[1] * scale)))
        return cls(
            example, sampling, coarse, HeightArray(fine.read(covered_window), fine.grid.get_subgrid(covered_window))
        )

    def read_coarse(self) -> np.ndarray:
        """Return the whole coarse DEM in metres."""
        return _resample_to_grid(self.coarse, self.coarse.grid)

    def interpolate_cubic(self) -> np.ndarray:
        """Return the cubic baseline in metres, on the truth's grid."""
        return _resample_to_grid(self.coarse, self.truth.grid)

    def predict_heights(self, model: Model, options: UpscaleOptions | None = None) -> np.ndarray:
        """Return what `upscale` gives on the truth's grid, in metres."""
        assert isinstance(model.config, TerrainConfig)
        guide = self.example.open_guide() if model.config.is_guided else None
        heights = upscale_to_grid(self.coarse, self.truth.grid, model, options or UpscaleOptions(), guide)
        return heights * np.float32(self.coarse.meters_per_unit)

    def _open_prediction(self, path: Path) -> Heights:
        """A prediction that declares no unit has that of the input that it was made from."""
        options = self.example.options
        heights = open_heights(path, SourceOptions(src_nodata=options.src_nodata))
        if self.sampling == REAL_SAMPLING and isinstance(heights, Elevation) and not heights.unit:
            return open_heights(path, options)
        return heights

    def read_prediction(self, path: Path) -> np.ndarray:
        """Return another program's result in metres on the truth's grid, with NaN in its gaps."""
        prediction = self._open_prediction(path)
        grid = prediction.grid
        fine_grid = self.example.fine.grid
        if not grid.is_georeferenced and grid.shape in (fine_grid.shape, self.truth.grid.shape):
            prediction = HeightArray(
                _resample_to_grid(prediction, grid), fine_grid.get_subgrid(get_full_window(grid.shape))
            )
        elif not (grid.is_georeferenced and bool(grid.crs) == bool(fine_grid.crs) and grid.overlaps_with(fine_grid)):
            raise InputError(f"{path} does not lie on {self.example.fine_path}")
        heights = _resample_to_grid(prediction, self.truth.grid)
        is_scored = ~np.isnan(self.interpolate_cubic() + self.truth.values)
        gap_fraction = np.isnan(heights[is_scored]).sum() / max(is_scored.sum(), 1)
        if gap_fraction > _MAX_GAP_FRACTION:
            raise InputError(f"{path} has no height for {gap_fraction:.0%} of {self.example.fine_path}")
        if gap_fraction:
            _logger.warning(f"{path} has no height for {gap_fraction:.1%} of the cells; cubic's are scored there")
        return heights

    def _save_heights(self, directory: Path, heights: np.ndarray, grid: Grid) -> None:
        path = directory / self.sampling / f"{self.example.name}.tif"
        path.parent.mkdir(parents=True, exist_ok=True)
        save_array(path, heights, grid, nodata=np.nan, unit="metre")

    def save_input(self, directory: Path) -> None:
        """Write the coarse DEM as `directory/<sampling>/<name>.tif`."""
        self._save_heights(directory, self.read_coarse(), self.coarse.grid)

    def save_prediction(self, directory: Path, heights: np.ndarray) -> None:
        """Write `heights`, in metres on the truth's grid, as `directory/<sampling>/<name>.tif`."""
        self._save_heights(directory, heights, self.truth.grid)
