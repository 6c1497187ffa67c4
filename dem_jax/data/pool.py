"""The pool: the scenes, or a random subset of their windows, as flat arrays that stay on the device.

The host fills a pool with `PoolReader`, and JAX code draws from it with `Pool.draw_location` and `Region`.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dem_jax.data.random import RandomDraws
from dem_jax.data.scenes import PATCH, Scenes
from dem_jax.errors import ConfigError
from dem_jax.windows import Window, get_full_window, round_up

_MAX_INT32 = 2**31 - 1  # pixel offsets and cumulative weights are int32
_MAX_WEIGHT_RESOLUTION = 2**23  # the number of values of a uniform float32
# A streamed pool uses smaller windows if it could not otherwise hold this many.
_MIN_WINDOW_COUNT = 16


class Pool(NamedTuple):
    """Rectangular regions of scenes, and a table of the patches on which crops are centered.

    Attributes:
        layers: For each layer, the pixels of all regions in row-major order: [pixels] or [pixels, bands].
        offsets: For each layer, the index of each region's first pixel, or -1 if the region lacks the layer.
        shapes: [regions, 2].
        cell_sizes: [regions, 2], in meters, or 0 if unknown.
        patches: [patches, 3]: the index of the region, and the patch's first row and column in it.
        cumulative_weights: [patches]. Set i occupies the values from i to i + 1 times `weight_resolution`.
    """

    layers: dict[str, Any]
    offsets: dict[str, Any]
    shapes: Any
    cell_sizes: Any
    patches: Any
    cumulative_weights: Any
    weight_resolution: Any

    def draw_location(self, draws: RandomDraws, set_index: Array | int = 0, count: int = 1) -> tuple[Array, Array]:
        """Draw `count` points in or near the valid pixels of one set.

        Returns:
            The indices of their regions, [count], and their (row, column) in those regions, [count, 2].
        """
        fractions = draws.uniform(shape=(count,))
        weights = set_index * self.weight_resolution + (fractions * self.weight_resolution).astype(jnp.int32)
        indices = jnp.searchsorted(self.cumulative_weights, weights, side="right", method="scan_unrolled")
        patches = self.patches[indices]
        return patches[:, 0], patches[:, 1:] + PATCH * draws.uniform(shape=(count, 2))


class Region(NamedTuple):
    """One region of a pool, inside a JAX function."""

    pool: Pool
    region_index: Array

    @property
    def shape(self) -> Array:
        return self.pool.shapes[self.region_index]

    def has_layer(self, name: str) -> Array | bool:
        """Return whether the region has the layer, or a Python False if no region has it."""
        return name in self.pool.layers and self.pool.offsets[name][self.region_index] >= 0

    def get_cell_size(self, pixel_size: Array | float) -> Array:
        """Return the (y, x) size in meters of a cell of `pixel_size` pixels, or 1 if the scene's is unknown."""
        cell_size = self.pool.cell_sizes[self.region_index]
        return jnp.where(cell_size > 0, cell_size * pixel_size, 1)

    def get_crop_origin(self, center: Array, size: Array | int) -> Array:
        """Return the integer (row, column) of a crop around `center`, moved into the region as far as it fits."""
        return jnp.maximum(jnp.minimum(center - size / 2, self.shape - size), 0).astype(jnp.int32)

    def read_pixels(self, name: str, rows: Array, columns: Array, fill_value: float) -> Array:
        """Gather a layer at integer `rows` and `columns`, which broadcast. Missing pixels are `fill_value`."""
        height, width = self.shape
        layer = self.pool.layers[name]
        offset = self.pool.offsets[name][self.region_index]
        indices = jnp.maximum(offset, 0) + rows.clip(0, height - 1) * width + columns.clip(0, width - 1)
        is_inside = (offset >= 0) & (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        values = layer.at[indices].get(mode="clip", wrap_negative_indices=False)
        return jnp.where(is_inside[..., None] if layer.ndim > 1 else is_inside, values, fill_value)

    def read_window(self, name: str, origin: Array, size: int, fill_value: float, stride: int = 1) -> Array:
        """Return `size` × `size` pixels of a layer, `stride` apart, from the integer (row, column) `origin`."""
        steps = stride * jnp.arange(size)
        return self.read_pixels(name, origin[0] + steps[:, None], origin[1] + steps[None], fill_value)


class PoolCapacity(NamedTuple):
    """The lengths of a pool's arrays. Pools of one capacity share a compiled sampler."""

    pixel_counts: dict[str, int]
    layer_types: dict[str, np.dtype]  # of one pixel, with a sub-array for its bands
    region_count: int
    patch_count: int

    def get_shapes(self, sharding: Any) -> Pool:
        """Return a pool of `ShapeDtypeStruct`s with `sharding`."""

        def describe_array(dtype: Any, *shape: int) -> jax.ShapeDtypeStruct:
            dtype = np.dtype(dtype)
            return jax.ShapeDtypeStruct(shape + dtype.shape, dtype.base, sharding=sharding)

        return Pool(
            {name: describe_array(self.layer_types[name], count) for name, count in self.pixel_counts.items()},
            dict.fromkeys(self.pixel_counts, describe_array(np.int32, self.region_count)),
            describe_array(np.int32, self.region_count, 2),
            describe_array(np.float32, self.region_count, 2),
            describe_array(np.int32, self.patch_count, 3),
            describe_array(np.int32, self.patch_count),
            describe_array(np.int32),
        )


def merge_capacities(capacities: Sequence[PoolCapacity]) -> PoolCapacity:
    """Return the smallest capacity that holds a pool of any of `capacities`."""
    layer_types = {name: dtype for capacity in capacities for name, dtype in capacity.layer_types.items()}
    return PoolCapacity(
        {name: max(capacity.pixel_counts.get(name, 0) for capacity in capacities) for name in layer_types},
        layer_types,
        max(capacity.region_count for capacity in capacities),
        max(capacity.patch_count for capacity in capacities),
    )


@dataclass(frozen=True)
class _Scene:
    scenes: Scenes
    index: int
    shape: tuple[int, ...]
    layer_types: dict[str, np.dtype]
    patch_weights: np.ndarray  # [rows, columns] of patches


class _Selection(NamedTuple):
    """A window of a scene to copy into a pool, and the (row, column) and weight of its patches."""

    scene: _Scene
    window: Window
    patch_origins: np.ndarray
    patch_weights: np.ndarray


def _describe_scene(scenes: Scenes, index: int) -> _Scene:
    entry = scenes.entries[index]
    layers = {name: scenes.open_layer(index, name) for name in entry["layers"]}
    layer_types = {name: np.dtype((layer.dtype, layer.shape[2:])) for name, layer in layers.items()}
    # A scene is weighted by the cube root of its area, so that one large survey does not dominate the others.
    patch_weights = scenes.open_layer(index, "patches") * (np.cbrt(entry["pixels"]) / entry["pixels"])
    return _Scene(scenes, index, next(iter(layers.values())).shape[:2], layer_types, patch_weights)


def _select_whole_scene(scene: _Scene) -> _Selection:
    is_used = scene.patch_weights > 0
    return _Selection(scene, get_full_window(scene.shape), PATCH * np.argwhere(is_used), scene.patch_weights[is_used])


class PoolReader:
    """Reads the pools of one split: one with every scene, or if that exceeds `size_bytes`, a random series.

    A streamed pool holds tiles, each with the margin that its crops need. Tiles are drawn in proportion to their
    weight and then count equally, so that crops have the same distribution either way.

    Args:
        sets: The scenes of each set, with the set's weight.
        window_size: The largest extent, in pixels, that one sample reads.
        alignment: A region starts at a multiple of this in its scene.
        size_bytes: The limit on the size of a pool's layers.
    """

    def __init__(self, sets: Sequence[tuple[Scenes, float]], window_size: int, alignment: int, size_bytes: int) -> None:
        self._sets = [[_describe_scene(scenes, index) for index in range(len(scenes.entries))] for scenes, _ in sets]
        self._window_size = window_size
        self._alignment = alignment
        scenes = [scene for members in self._sets for scene in members]
        layer_types = {name: dtype for scene in scenes for name, dtype in scene.layer_types.items()}
        pixel_counts = {
            name: sum(math.prod(scene.shape) for scene in scenes if name in scene.layer_types) for name in layer_types
        }
        total_bytes = sum(count * layer_types[name].itemsize for name, count in pixel_counts.items())
        patch_count = sum(int(np.count_nonzero(scene.patch_weights)) for scene in scenes)
        self.is_streamed = total_bytes > size_bytes or max(pixel_counts.values()) > _MAX_INT32
        self.capacity = PoolCapacity(pixel_counts, layer_types, len(scenes), patch_count)
        if self.is_streamed:
            self._plan_tiles(np.array([weight for _, weight in sets]), size_bytes)

    def _plan_tiles(self, set_weights: np.ndarray, size_bytes: int) -> None:
        layer_types = self.capacity.layer_types
        pixel_bytes = sum(dtype.itemsize for dtype in layer_types.values())
        max_shape = np.max([scene.shape for members in self._sets for scene in members], 0)
        for tile_size in range(round_up(self._window_size, PATCH), 0, -PATCH):
            self._tile_size = tile_size
            self._region_size = tile_size + self._window_size + 2 * self._alignment
            region_pixel_count = int(np.minimum(self._region_size, max_shape).prod())
            region_count = min(size_bytes // pixel_bytes, _MAX_INT32) // region_pixel_count
            if region_count >= _MIN_WINDOW_COUNT * len(self._sets):
                break
        if region_count < len(self._sets):
            min_bytes = len(self._sets) * region_pixel_count * pixel_bytes
            raise ConfigError(f"data.pool_size_bytes must be at least {min_bytes} for these crops; got {size_bytes}")
        spare_count = region_count - len(self._sets)
        self._tile_counts = 1 + (spare_count * set_weights / set_weights.sum()).astype(int)
        pixel_counts = dict.fromkeys(layer_types, region_count * region_pixel_count)
        patch_count = region_count * (tile_size // PATCH) ** 2
        self.capacity = PoolCapacity(pixel_counts, layer_types, region_count, patch_count)

    def _select_tile(self, scene: _Scene, rng: np.random.Generator) -> _Selection:
        weights = scene.patch_weights
        patch = np.unravel_index(rng.choice(weights.size, p=weights.ravel() / weights.sum()), weights.shape)
        side = self._tile_size // PATCH
        row, column = np.array(patch) // side * side
        weights = weights[row : row + side, column : column + side]
        tile_origin = PATCH * np.array([row, column])
        origin = tile_origin - (self._region_size - self._tile_size) // 2
        origin = np.maximum(np.minimum(origin, np.subtract(scene.shape, self._region_size)), 0)
        origin = -(-origin // self._alignment) * self._alignment
        window = Window(int(origin[0]), int(origin[1]), self._region_size, self._region_size).intersect_with(
            get_full_window(scene.shape)
        )
        patch_origins = PATCH * np.argwhere(weights > 0) + tile_origin - origin
        return _Selection(scene, window, patch_origins, weights[weights > 0] / weights.sum())

    def _select_regions(self, set_index: int, rng: np.random.Generator) -> list[_Selection]:
        scenes = self._sets[set_index]
        if not self.is_streamed:
            return [_select_whole_scene(scene) for scene in scenes]
        weights = np.array([scene.patch_weights.sum() for scene in scenes])
        # Systematic sampling gives each scene its expected number of tiles, to within one.
        count = self._tile_counts[set_index]
        indices = np.searchsorted(weights.cumsum(), (np.arange(count) + rng.random()) * weights.sum() / count)
        return [self._select_tile(scenes[index], rng) for index in indices.clip(max=len(scenes) - 1)]

    def read(self, seed: int, index: int, capacity: PoolCapacity, map_function: Any = map) -> Pool:
        """Read pool number `index` into NumPy arrays that are padded to `capacity`.

        Args:
            map_function: Applies the function that copies one region, as `map` does, possibly in threads.
        """
        rng = np.random.default_rng([seed, index])
        sets = [self._select_regions(set_index, rng) for set_index in range(len(self._sets))]
        regions = [region for members in sets for region in members]
        layers = {name: np.zeros(count, capacity.layer_types[name]) for name, count in capacity.pixel_counts.items()}
        offsets = {name: _compute_offsets(regions, name, capacity.region_count) for name in layers}

        def copy_region(region_index: int) -> None:
            scene, window, *_ = regions[region_index]
            for name in scene.layer_types:
                pixels = scene.scenes.open_layer(scene.index, name)[window.to_slices(get_full_window(scene.shape))]
                destination = layers[name][offsets[name][region_index] :][: math.prod(window.shape)]
                destination.reshape(pixels.shape)[:] = pixels

        list(map_function(copy_region, range(len(regions))))
        resolution = min(_MAX_WEIGHT_RESOLUTION, _MAX_INT32 // (len(sets) + 1))
        cumulative_weights = []
        for set_index, members in enumerate(sets):
            sums = np.concatenate([region.patch_weights for region in members]).cumsum()
            cumulative_weights.append(np.round((set_index + sums / sums[-1]) * resolution))
        patches = [np.insert(region.patch_origins, 0, index, axis=1) for index, region in enumerate(regions)]
        cell_sizes = [region.scene.scenes.entries[region.scene.index].get("cell_size") or (0, 0) for region in regions]
        return Pool(
            layers,
            offsets,
            _pad_rows([region.window.shape for region in regions], capacity.region_count, np.int32),
            _pad_rows(cell_sizes, capacity.region_count, np.float32),
            _pad_rows(np.concatenate(patches), capacity.patch_count, np.int32),
            _pad_rows(np.concatenate(cumulative_weights), capacity.patch_count, np.int32),
            np.int32(resolution),
        )


def _compute_offsets(regions: Iterable[_Selection], name: str, row_count: int) -> np.ndarray:
    sizes = np.array([math.prod(region.window.shape) * (name in region.scene.layer_types) for region in regions])
    return _pad_rows(np.where(sizes > 0, sizes.cumsum() - sizes, -1), row_count, np.int32)


def _pad_rows(rows: Any, row_count: int, dtype: type) -> np.ndarray:
    """Repeat the last row up to `row_count` rows. A repeated cumulative weight is never drawn."""
    return np.asarray(rows, dtype)[np.arange(row_count).clip(max=len(rows) - 1)]
