"""Runs a terrain model on any window of any output grid."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from dem_jax.config.terrain import GUIDE_FILL_VALUE, TerrainConfig
from dem_jax.errors import InputError, ModelError
from dem_jax.geo.georeferencing.grid import Grid, get_bounding_window
from dem_jax.geo.readers.elevation import Heights
from dem_jax.geo.readers.filled_heights import FilledHeights
from dem_jax.geo.readers.prepared_heights import prepare_heights
from dem_jax.geo.resampling import nodata_fill
from dem_jax.geo.resampling.warp import Positions, Regridder
from dem_jax.geo.writers.geotiff_profile import GEOTIFF_BLOCK_SIZE
from dem_jax.inference.executor import TileExecutor
from dem_jax.inference.receptive_field import get_receptive_field
from dem_jax.inference.tiler import Tiler
from dem_jax.models.adapter import NetworkAdapter
from dem_jax.serialization.model_file import Model
from dem_jax.tasks.terrain.guide import Guide
from dem_jax.tasks.terrain.inference import MIN_STANDARD_DEVIATION, Tiles, create_terrain_forward
from dem_jax.tasks.terrain.options import UpscaleOptions
from dem_jax.tasks.terrain.preprocessing import get_grid_adapter
from dem_jax.windows import (
    Shape,
    Window,
    compute_balanced_chunk_size,
    crop_array,
    get_full_window,
    round_up,
    subdivide_window,
)

_PAPER_TILE_SIZE = 200
_MAX_FINE_TILE_SIZE = 512
_MAX_COARSE_TILE_SIZE = 384
# A larger tile needs a scratch buffer of over 32 MB, which malloc obtains with a new mmap on every call.
_MAX_CPU_COARSE_TILE_SIZE = 136
# The side of an output window is about this many source cells, and at most `_MAX_BLOCK_SIZE` output cells.
_SOURCE_CELLS_PER_WINDOW = 256
_MAX_BLOCK_SIZE = 2048


def choose_window_shape(source: Grid, target: Grid) -> Shape:
    """Return the shape in which `target` is predicted and written, as a multiple of the GeoTIFF block size."""
    block_counts = [
        max(round(_SOURCE_CELLS_PER_WINDOW / size / GEOTIFF_BLOCK_SIZE), 1) for size in target.get_cell_size_in(source)
    ]
    max_height, max_width = (min(block_count * GEOTIFF_BLOCK_SIZE, _MAX_BLOCK_SIZE) for block_count in block_counts)
    return compute_balanced_chunk_size(target.shape[0], max_height, GEOTIFF_BLOCK_SIZE), compute_balanced_chunk_size(
        target.shape[1], max_width, GEOTIFF_BLOCK_SIZE
    )


class Upscaler:
    """A callable that predicts a window of `target`. Threads may share it, and it can be pickled.

    The network runs on the grid that its adapter chooses, and its output is resampled to `target`.

    Attributes:
        source: The DEM after the input rules, with its holes not filled.
        threads: The number of threads that keep the devices busy.
    """

    def __init__(
        self, source: Heights, target: Grid, model: Model, options: UpscaleOptions, guide: Guide | None = None
    ) -> None:
        assert isinstance(model.config, TerrainConfig)
        options.check_model(model, guide is not None)
        source = prepare_heights(source, target)
        self.source = source
        self.target = target
        self.model = model
        self.options = options
        self.guide = guide
        self.layer_count = len(options.list_layer_options())
        self._filled_heights = FilledHeights(source.heights) if options.fill_voids else None
        self._input = dataclasses.replace(source, heights=self._filled_heights or source.heights)
        self._adapter = get_grid_adapter(model.config)
        self._source_to_target = Regridder(source.grid, target)
        if min(self._source_to_target.cell_size) > 1.001:
            raise InputError("the output would be coarser than the input; use gdalwarp to downsample")
        self._scale = self._adapter.scale
        self._network_grid = self._adapter.get_network_grid(source.grid, target)
        self._source_to_network = Regridder(source.grid, self._network_grid)
        self._network_to_target = Regridder(self._network_grid, target)

        self._window_shape = choose_window_shape(source.grid, target)
        self._tiler = self._choose_tiler(model.config.get_network(), model.config.data.crop)
        forward = create_terrain_forward(model, options, self._tiler.margin)
        tiles = self._tiler.list_tiles(get_full_window(self._get_network_window_shape()))
        tile_shape = tiles[0].add_margin(self._tiler.margin).shape
        self._executor = TileExecutor(forward, model.variables["model"], tile_shape, len(tiles))
        self.threads = self._executor.thread_count

    def __reduce__(self) -> tuple[Any, ...]:
        return Upscaler, (self.source, self.target, self.model, self.options, self.guide)

    def list_windows(self) -> list[Window]:
        """Return the windows that cover `target`, in row-major order."""
        return subdivide_window(get_full_window(self.target.shape), self._window_shape)

    def _choose_tiler(self, network: NetworkAdapter, crop_size: int) -> Tiler:
        receptive_field = get_receptive_field(network, crop_size)
        grid_shape = self._network_grid.shape
        tile_size = self.options.tile
        stitch = self.options.stitch
        if not receptive_field:
            tile_size = tile_size or crop_size
            return Tiler(grid_shape, (tile_size, tile_size), "blend" if stitch == "halo" else stitch, 0, self._scale)
        if stitch != "halo":
            height = width = tile_size or _PAPER_TILE_SIZE
        elif tile_size:
            height, width = (min(tile_size, size) for size in grid_shape)
        else:
            height, width = self._choose_tile_shape()
        stride = receptive_field.stride
        tile_shape = round_up(height, stride), round_up(width, stride)
        halo = round_up(receptive_field.radius + self._adapter.radius, stride)
        return Tiler(grid_shape, tile_shape, stitch, halo, self._scale, stride)

    def _get_network_window_shape(self) -> Shape:
        """Return the shape of the part of the network's grid that a central output window depends on."""
        shape = self._window_shape
        if self._network_grid is not self.target:
            windows = self.list_windows()
            central_window = windows[len(windows) // 2]._replace(height=shape[0], width=shape[1])
            shape = (
                self._locate_in_network_output(central_window)
                .get_source_window()
                .coarsen_by(self._scale)
                .add_margin(1)
                .shape
            )
        return min(shape[0], self._network_grid.shape[0]), min(shape[1], self._network_grid.shape[1])

    def _choose_tile_shape(self) -> Shape:
        """Return a tile shape that divides one window into a few equal tiles."""
        window_shape = self._get_network_window_shape()
        if self._adapter.centre == "mean":  # The result depends on the tile size, so that stays near the paper's.
            max_size = _PAPER_TILE_SIZE
            alignment = 8
        else:
            max_coarse_size = _MAX_CPU_COARSE_TILE_SIZE if jax.default_backend() == "cpu" else _MAX_COARSE_TILE_SIZE
            max_size = _MAX_FINE_TILE_SIZE if self._adapter.has_upsampled_input else max_coarse_size
            # Rasters that fit in one window are rounded to a few shapes, so that they share compiled programs.
            alignment = max_size // 4 if window_shape == self._network_grid.shape else 4
        height, width = (compute_balanced_chunk_size(size, max_size, alignment) for size in window_shape)
        return height, width

    def _locate_in_network_output(self, window: Window) -> Positions:
        """Return the cell centres of a window of `target`, in cells of the network's output."""
        return self._network_to_target.compute_positions(window).scale_by(self._scale)

    def _read_tiles(self, tiles: list[Window]) -> list[np.ndarray | None]:
        """Return the heights of each tile and its halo on the network's grid, or None if the tile is all nodata."""
        margin = self._tiler.margin
        if not self._adapter.accepts_raw_heights:
            return [self._interpolate_tile(tile.add_margin(margin)) for tile in tiles]
        # The halos overlap, so one read for all tiles applies the input rules to fewer cells.
        input_window = self._tiler.get_bounding_window(tiles)
        heights = self._input.read_masked(input_window)
        return [
            None
            if np.isnan(heights[tile.to_slices(input_window)]).all()
            else heights[tile.add_margin(margin).to_slices(input_window)]
            for tile in tiles
        ]

    def _interpolate_tile(self, padded_tile: Window) -> np.ndarray | None:
        """Return the heights in metres of a window of the network's grid, or None if they are all nodata."""
        positions = self._source_to_network.compute_positions(padded_tile)
        fill_ring_count = math.ceil((self._tiler.halo + 1) * max(positions.cell_size))
        source_window = positions.get_source_window(fill_ring_count)
        heights = positions.interpolate_cubic(self._input.read_masked(source_window), source_window, fill_ring_count)
        heights_m = heights * np.float32(self.source.meters_per_unit)
        return None if np.isnan(heights_m).all() else nodata_fill.fill_with_mean(heights_m)

    def _create_network_inputs(self, tile: Window, heights: np.ndarray) -> Tiles:
        inputs = {"heights": heights[..., None]}
        if self.guide:
            guide_window = tile.add_margin(self._tiler.margin).scale_by(self._scale)
            colour = self.guide.read(self._network_grid.scale_by(self._scale), guide_window)
            inputs["guide"] = np.nan_to_num(colour, nan=GUIDE_FILL_VALUE)
        return inputs

    def _postprocess_output(
        self, tile: Window, output: np.ndarray, heights: np.ndarray, base: np.ndarray | None
    ) -> np.ndarray:
        """Check the network's `output` for the input `heights`, and convert it to the source's level and unit."""
        padded_tile = tile.add_margin(self._tiler.margin)
        nodata_count = np.count_nonzero(np.isnan(heights[tile.to_slices(padded_tile)])) * self._scale**2
        if np.count_nonzero(np.isfinite(output)) < output.size - nodata_count * self.layer_count:
            raise ModelError("the model predicts heights that are not finite")
        if base is None:  # The network received the heights in the source's unit.
            return output
        metres_per_unit = np.float32(self.source.meters_per_unit)
        interior = tile.scale_by(self._scale).to_slices(padded_tile.scale_by(self._scale))
        output_heights = (output[..., :1] + base[interior][..., None]) / metres_per_unit
        return np.concatenate([output_heights, output[..., 1:] - np.log(metres_per_unit)], -1)

    def _predict_tiles(self, tiles: list[Window]) -> list[np.ndarray]:
        """Return the network's output [H, W, layers] for tiles of its grid, in the source's unit."""
        prepared_tiles = {}
        for tile, heights in zip(tiles, self._read_tiles(tiles), strict=True):
            if heights is not None:
                prepared_tiles[tile] = self._adapter.prepare_input(heights)
        inputs = [self._create_network_inputs(tile, heights) for tile, (heights, _) in prepared_tiles.items()]
        results = {
            tile: self._postprocess_output(tile, output, *prepared_tiles[tile])
            for tile, output in zip(prepared_tiles, self._executor(inputs), strict=True)
        }
        nodata_tile = np.broadcast_to(np.float32(np.nan), (*tiles[0].scale_by(self._scale).shape, self.layer_count))
        return [results.get(tile, nodata_tile) for tile in tiles]

    def _predict_window(self, window: Window, source_positions: Positions) -> list[np.ndarray]:
        """Stitch the tiles under `window`, and resample them to `target` if the network runs on another grid."""
        if self._network_grid is self.target:
            return list(np.moveaxis(self._tiler.predict_window_batched(self._predict_tiles, window), -1, 0))
        if self._network_grid is self.source.grid:
            positions = source_positions.scale_by(self._scale)
        else:
            positions = self._locate_in_network_output(window)
        required_window = positions.get_source_window()
        network_window = required_window.coarsen_by(self._scale).intersect_with(
            get_full_window(self._network_grid.shape)
        )
        output = self._tiler.predict_window_batched(self._predict_tiles, network_window)
        output_window = network_window.scale_by(self._scale)
        return [
            positions.interpolate_cubic(crop_array(layer, required_window, np.nan, output_window), required_window)
            for layer in np.moveaxis(output, -1, 0)
        ]

    def _compute_deviation(self, log_deviation: np.ndarray, positions: Positions) -> np.ndarray:
        """Return the standard deviation [H, W] at `positions`: the network's, combined with that of filled holes."""
        self._input.restore_zeros(log_deviation, positions, math.log(MIN_STANDARD_DEVIATION))
        deviation = np.exp(log_deviation, out=log_deviation)
        if not self._filled_heights:
            return deviation
        source_window = positions.get_source_window()
        source_deviation = self._filled_heights.read_deviation(source_window)
        if not source_deviation.any():
            return deviation
        fill_deviation = positions.interpolate_cubic(source_deviation, source_window).clip(0)
        return np.sqrt(deviation**2 + fill_deviation**2)

    def __call__(self, window: Window) -> list[np.ndarray] | None:
        """Predict the heights of `window`, and with `options.deviation` the standard deviation of their error.

        Returns:
            `layer_count` float32 arrays [H, W] in the source's unit with NaN for nodata, or None if the whole window
            is nodata.
        """
        positions = self._source_to_target.compute_positions(window)
        source_window = get_bounding_window(positions.rows, positions.cols, 1e-6)
        if source_window.intersect_with(get_full_window(self.source.grid.shape)).is_empty:
            return None
        nodata_mask = np.isnan(self._input.heights.read(source_window))
        if nodata_mask.all():
            return None
        layers = self._predict_window(window, positions)
        self._input.restore_zeros(layers[0], positions)
        if self.options.deviation:
            layers[1] = self._compute_deviation(layers[1], positions)
        if nodata_mask.any():
            target_nodata_mask = positions.sample_nearest(nodata_mask, source_window)
            for layer in layers:
                np.copyto(layer, np.nan, where=target_nodata_mask)
        return layers
