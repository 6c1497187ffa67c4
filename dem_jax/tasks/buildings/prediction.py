"""Runs the networks of a footprint model on any window of a scene."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from dem_jax.config.buildings import BuildingsConfig
from dem_jax.errors import InputError, ModelError
from dem_jax.geo.resampling import nodata_fill
from dem_jax.inference.executor import TileExecutor
from dem_jax.inference.receptive_field import get_receptive_field
from dem_jax.inference.tiler import Tiler
from dem_jax.serialization.model_file import Model
from dem_jax.tasks.buildings.inference import create_building_forward
from dem_jax.tasks.buildings.scene import Scene
from dem_jax.windows import (
    Shape,
    Window,
    compute_balanced_chunk_size,
    crop_array,
    get_full_window,
    round_up,
    subdivide_window,
)

WINDOW_MARGIN = 24  # A prediction covers its window and this many pixels on each side.
# The receptive fields of the built-in networks are larger, but pixels beyond this have a negligible effect.
_BUILTIN_HALO = 40
_DEFAULT_TILE_SIZE = 512


class WindowPrediction(NamedTuple):
    """Arrays [H, W] for one window and its margin, with NaN where there is no imagery.

    Attributes:
        building: The probability of a building.
        edge: The probability of an edge.
        height: Metres above the ground.
        split_at: The edge probability above which touching buildings are separated.
    """

    building: np.ndarray
    edge: np.ndarray
    height: np.ndarray
    split_at: float = 0.5


def _choose_tiler(config: BuildingsConfig, shape: Shape, tile_size: int | None) -> tuple[Shape, Tiler]:
    """Return the window shape, and a tiler that covers a window and its margin with one tile if it can."""
    fields = {
        role: get_receptive_field(config.get_network(role), config.data.crop) for role in config.get_channel_counts()
    }
    bounded_fields = {role: field for role, field in fields.items() if field}
    stride = math.lcm(*(field.stride for field in bounded_fields.values()), 32)
    height, width = (compute_balanced_chunk_size(size, tile_size or _DEFAULT_TILE_SIZE, stride) for size in shape)
    if len(bounded_fields) < len(fields):
        return (height, width), Tiler(shape, (config.data.crop,) * 2, "blend")
    is_builtin = {role: getattr(config, role).is_builtin for role in bounded_fields}
    radius = sum(field.radius for role, field in bounded_fields.items() if not is_builtin[role])
    radius += _BUILTIN_HALO * any(is_builtin.values())
    halo = round_up(WINDOW_MARGIN + radius, stride) - WINDOW_MARGIN
    tile_shape = height + 2 * WINDOW_MARGIN, width + 2 * WINDOW_MARGIN
    return (height, width), Tiler(shape, tile_shape, "halo", halo, 1, stride)


class BuildingPredictor:
    """A callable that predicts one of the windows of `scene.grid`. Threads may share it, and it can be pickled.

    Attributes:
        threads: The number of threads that keep the devices busy.
    """

    def __init__(self, scene: Scene, model: Model, tile_size: int | None = None) -> None:
        if tile_size is not None and not 32 <= tile_size <= 4096:
            raise InputError(f"the tile size must be from 32 to 4096, not {tile_size}")
        config = model.config
        assert isinstance(config, BuildingsConfig)
        self.scene = scene
        self.model = model
        self._config = config
        self._tile_size = tile_size
        self._window_shape, self._tiler = _choose_tiler(config, scene.grid.shape, tile_size)
        tiles = self._tiler.list_tiles(get_full_window(self._window_shape))
        variables = {role: model.load_all_variables(role) for role in config.get_channel_counts()}
        tile_shape = tiles[0].add_margin(self._tiler.margin).shape
        self._executor = TileExecutor(create_building_forward(model), variables, tile_shape, len(tiles))
        self.threads = self._executor.thread_count

    def __reduce__(self) -> tuple[Any, ...]:
        return BuildingPredictor, (self.scene, self.model, self._tile_size)

    def list_windows(self) -> list[Window]:
        """Return the windows that cover `scene.grid`, in row-major order."""
        return subdivide_window(get_full_window(self.scene.grid.shape), self._window_shape)

    def _predict_tiles(self, inputs: np.ndarray, input_window: Window, tiles: list[Window]) -> list[np.ndarray]:
        """Return probabilities [H, W, 2] for each of `tiles`, from the `inputs` that cover `input_window`."""
        padding = self._tiler.margin
        outputs = self._executor([crop_array(inputs, tile.add_margin(padding), np.nan, input_window) for tile in tiles])
        return [output[tile.to_slices(tile.add_margin(padding))] for tile, output in zip(tiles, outputs, strict=True)]

    def __call__(self, window: Window) -> WindowPrediction | None:
        """Return the prediction for `window` and its margin, or None if there is no imagery near it."""
        output_window = window.add_margin(WINDOW_MARGIN)
        clipped_window = output_window.intersect_with(get_full_window(self.scene.grid.shape))
        input_window = self._tiler.get_input_window(clipped_window)
        image = self.scene.read_image(input_window)
        if np.isnan(image[..., 0]).all():
            return None
        inputs = np.dstack([image, self.scene.read_heights(input_window)])
        nodata_mask = np.isnan(inputs[..., 0])
        if nodata_mask.any():  # The networks would predict a roof in a constant fill, and a wall at its border.
            inputs[nodata_mask] = inputs[nodata_fill.get_reflection_indices(nodata_mask)]
        output_slices = clipped_window.to_slices(input_window)
        heights = inputs[output_slices][..., -1].copy()
        if not self._config.saw_heights:
            inputs[..., -1] = np.nan

        predict_tiles = functools.partial(self._predict_tiles, inputs, input_window)
        probabilities = self._tiler.predict_window_batched(predict_tiles, clipped_window)
        if not np.isfinite(probabilities).all():
            raise ModelError("the model predicts NaN")
        result = np.dstack([probabilities, heights])
        result[nodata_mask[output_slices]] = np.nan
        building, edge, height = np.moveaxis(crop_array(result, output_window, np.nan, clipped_window), 2, 0)
        return WindowPrediction(building, edge, height, self._config.split_at)
