"""The terrain figures of the reports."""

from collections.abc import Mapping, Sequence

import numpy as np

from dem_jax.config.terrain import TerrainConfig
from dem_jax.evaluation import plots
from dem_jax.geo.georeferencing.grid import get_bounding_window
from dem_jax.models import DSRFB
from dem_jax.serialization.model_file import Model
from dem_jax.tasks.terrain.cases import Case
from dem_jax.tasks.terrain.dataset import read_in_meters
from dem_jax.tasks.terrain.evaluation import ReportExample
from dem_jax.tasks.terrain.options import UpscaleOptions
from dem_jax.windows import get_full_window

_SAMPLE_SLOPE = 0.4  # the mean gradient to which a sample is scaled for shading, because its cell size varies


def _shade_coarse_input(case: Case) -> np.ndarray:
    """Return the hillshade of the coarse DEM on the truth's grid, by nearest neighbour."""
    grid = case.coarse.grid
    rows, cols = case.truth.grid.locate_in(grid, *np.indices(case.truth.grid.shape) + 0.5)
    window = get_bounding_window(rows, cols, 1).intersect_with(get_full_window(grid.shape))
    if window.is_empty:
        return np.full(rows.shape, np.nan)
    shade = plots.compute_hillshade(read_in_meters(case.coarse, grid, window), grid.get_ground_resolution())
    indices = (rows - window.row).astype(int), (cols - window.col).astype(int)
    return shade.flat[np.ravel_multi_index(indices, shade.shape, mode="clip")]


def draw_example(example: ReportExample, models: Mapping[str, Model]) -> plots.CaptionedFigures:
    """Yield the figures of one scored case."""
    case = example.case
    truth = case.truth.values
    cell_size = case.truth.grid.get_ground_resolution()
    estimates = {"bicubic": case.interpolate_cubic()} | example.surfaces

    def shade_surfaces(surfaces: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {name: plots.compute_hillshade(heights, cell_size) for name, heights in surfaces.items()}

    shades = {"the input": _shade_coarse_input(case)} | shade_surfaces(estimates | {"the truth": truth})
    yield "Hillshades", plots.draw_hillshades(shades)
    errors = {name: heights - truth for name, heights in estimates.items()}
    yield "Errors: red is below the ground, blue above", plots.draw_error_maps(errors)
    for name, model in models.items():
        network = model.network()
        if isinstance(network, DSRFB):
            steps = {
                f"step {step + 1}": case.predict_heights(model, UpscaleOptions(step=step))
                for step in range(network.steps)
            }
            yield f"Each feedback step of {name}", plots.draw_hillshades(shade_surfaces(steps))
            errors = {step: heights - truth for step, heights in steps.items()}
            yield "Each feedback step's error", plots.draw_error_maps(errors)
    profiles = {name: heights[len(heights) // 2] for name, heights in (estimates | {"the truth": truth}).items()}
    yield "Height profile", plots.draw_profiles(profiles, cell_size[1])


def _shade_sample(heights: np.ndarray) -> np.ndarray:
    gradients = np.abs(np.diff(heights))
    gradients = gradients[np.isfinite(gradients)]
    spacing = max(float(gradients.mean()) / _SAMPLE_SLOPE, 1e-6) if gradients.size else 1
    return plots.compute_hillshade(heights, (spacing, spacing))


def render_samples(samples: Sequence[Mapping[str, np.ndarray]], config: TerrainConfig) -> dict[str, list[np.ndarray]]:
    """Return images from 0 to 1 of the HWC training samples, under the title of each row of the sheet."""
    targets = [np.where(sample["valid"], sample["target"], np.nan) for sample in samples]
    return {
        "input": [_shade_sample(sample["input"][..., 0]) for sample in samples],
        "target": [_shade_sample(target[..., 0]) for target in targets],
    }
