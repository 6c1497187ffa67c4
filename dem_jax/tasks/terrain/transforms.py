"""Draws one terrain sample on the device: a coarse input and its fine target."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from dem_jax import ops
from dem_jax.config.terrain import GUIDE_FILL_VALUE, TerrainData, get_sampling_code
from dem_jax.data.pool import Pool, Region
from dem_jax.data.random import RandomDraws
from dem_jax.data.transforms import (
    Flag,
    Sample,
    apply_random_dihedral,
    blur_image,
    combine_flags,
    generate_correlated_noise,
    negate_flag,
)
from dem_jax.tasks.terrain import preprocessing, resampling, synthesis
from dem_jax.tasks.terrain.coarsening import evaluate_sampling_kernel
from dem_jax.tasks.terrain.preprocessing import CUBIC_RADIUS, FILL_RING_COUNT, GridAdapter

_SOFTENED_RATIO_RANGE = (2, 4.5)
_NO_GUIDE = round(255 * GUIDE_FILL_VALUE)
_LATTICE_SIZE = 24  # a crop's level and its sea level are estimated from this many points along each axis


class _CropParameters(NamedTuple):
    """The kind of terrain that a crop shows, and how it is coarsened."""

    is_generated: Flag
    has_hills: Flag
    is_plane: Flag
    is_softened: Flag
    has_structures: Flag
    ratios: Array  # fine pixels per coarse cell, along the rows and the columns
    sampling_index: Array


class _CropGeometry(NamedTuple):
    """Positions in a window of fine pixels. The first axis of each array is (rows, columns)."""

    shape: Array
    margin: Array  # fine pixels around the target
    pixel_sizes: Array  # fine pixels per target pixel
    target_centers: Array
    cell_centers: Array
    target_cells: Array  # the target's centers in units of coarse cells


class _Pair(NamedTuple):
    heights: Array  # on the network's grid
    target: Array
    guide: Array | None  # from 0 to 255, on the target's grid
    cell_size: Array
    sampling: Array
    has_structures: Array


def _draw_crop_parameters(data: TerrainData, draws: RandomDraws) -> _CropParameters:
    generated_fraction = data.synthetic + data.smooth
    is_generated = draws.bernoulli(generated_fraction)
    has_hills = combine_flags(is_generated, draws.bernoulli(data.synthetic / (generated_fraction or 1)))
    is_plane = combine_flags(combine_flags(is_generated, negate_flag(has_hills)), draws.bernoulli(0.25))
    is_softened = combine_flags(negate_flag(is_generated), draws.bernoulli(data.softened))
    has_structures = draws.bernoulli(data.works)
    ratio = jnp.where(is_generated, draws.log_uniform(*synthesis.GENERATED_RATIO_RANGE), draws.log_uniform(*data.ratio))
    ratio = jnp.where(is_softened, draws.uniform(*_SOFTENED_RATIO_RANGE), ratio)
    aspect = jnp.where(draws.bernoulli(data.oblong), draws.uniform(0.5, 1), 1)
    ratios = jnp.where(has_structures, synthesis.STRUCTURE_RATIO, jnp.stack([ratio * aspect, ratio]))
    sampling_index = draws.draw_index(list(data.sampling.values()))
    return _CropParameters(is_generated, has_hills, is_plane, is_softened, has_structures, ratios, sampling_index)


def _list_special_ratios(data: TerrainData) -> list[float]:
    """Return the bounds of the ratios that generated, softened and built terrain use in place of `data.ratio`."""
    return [
        *(synthesis.GENERATED_RATIO_RANGE if data.synthetic or data.smooth else ()),
        *(_SOFTENED_RATIO_RANGE if data.softened else ()),
        *([synthesis.STRUCTURE_RATIO] if data.works else ()),
    ]


def _generate_terrain(crop: _CropParameters, landscapes: Array, size: int, draws: RandomDraws) -> Array:
    def generate_smooth() -> Array:
        plane = synthesis.generate_plane(draws, size)
        return ops.select_branch(
            crop.is_plane, lambda: plane, lambda: plane + synthesis.generate_smooth_terrain(draws, size)
        )

    return ops.select_branch(crop.has_hills, lambda: synthesis.generate_hills(draws, landscapes, size), generate_smooth)


def _sample_lattice(heights: Array, shape: Array) -> Array:
    rows, columns = shape[:, None] * jnp.arange(_LATTICE_SIZE)[None] // _LATTICE_SIZE
    return heights[rows[:, None], columns[None]]


def _add_sensor_errors(coarse: Array, crop: _CropParameters, data: TerrainData, draws: RandomDraws) -> Array:
    """Add the noise, quantization and voids that sensors and file formats cause."""

    def add_noise() -> Array:
        sigma = jnp.where(draws.bernoulli(0.3), draws.uniform(0.4, 1.2), 0.01)
        return coarse + draws.log_uniform(*data.noise) * generate_correlated_noise(draws, coarse.shape, sigma)

    def add_voids() -> Array:
        field = generate_correlated_noise(draws, coarse.shape, draws.log_uniform(0.3, 6))
        return jnp.where(field > draws.uniform(0.5, 2), jnp.nan, coarse)

    def add_slight_noise() -> Array:  # too small for a pit to be mistaken for it
        return coarse + draws.log_uniform(0.01, 0.5) * draws.normal_field(coarse.shape)

    is_noisy = draws.bernoulli(data.noisy)
    coarse = ops.select_branch(is_noisy, add_noise, lambda: coarse)
    # A plane is always rounded, because its steps then repeat exactly, unlike those of rough terrain.
    is_rounded = (draws.uniform() < data.rounded * jnp.where(is_noisy, 2, 1)) | crop.is_plane
    coarse = jnp.where(is_rounded, coarse.round(), coarse)
    coarse = ops.select_branch(draws.bernoulli(data.voids), add_voids, lambda: coarse)
    return ops.select_branch(combine_flags(crop.has_structures, draws.bernoulli(0.4)), add_slight_noise, lambda: coarse)


@dataclass(frozen=True)
class TerrainSampler:
    """The `draw_sample` of a `Sampler`, for the network that `adapter` feeds. Its constants are the landscapes."""

    data: TerrainData
    adapter: GridAdapter
    is_guided: bool = False

    @property
    def target_size(self) -> int:
        return self.data.crop * self.adapter.scale

    @property
    def window_size(self) -> int:
        """The largest extent, in fine pixels, that one sample reads."""
        return max(self._get_window_size(max(*self.data.ratio, *_list_special_ratios(self.data))), self.target_size)

    @property
    def _margin_cell_count(self) -> int:
        """The cells of an upsampled input lie at a random phase, and its cubic reads beyond the crop."""
        return 2 * CUBIC_RADIUS + 1 if self.adapter.has_upsampled_input else CUBIC_RADIUS

    def _get_window_size(self, ratio: float) -> int:
        extent = self.data.crop if self.adapter.has_upsampled_input else math.ceil(self.data.crop * ratio)
        return extent + 2 * math.ceil(self._margin_cell_count * ratio)

    def __call__(self, pool: Pool, landscapes: Array, draws: RandomDraws) -> Sample:
        """Return "input", "target" and "valid" [H, W, 1], "guide" [H, W, 3] if guided, and the crop's metadata."""
        (region_index,), (center,) = pool.draw_location(draws)
        region = Region(pool, region_index)
        pair = ops.select_branch(
            region.has_layer("coarse"),
            lambda: self._read_real_pair(region, center),
            lambda: self._simulate_pair(region, center, landscapes, draws),
        )
        is_valid = ~jnp.isnan(pair.target)
        cubic = (
            pair.heights
            if self.adapter.has_upsampled_input
            else self._upsample_heights(resampling.fill_voids(pair.heights, 2))
        )
        network_input, base = self._center_heights(pair.heights)
        sample = {
            "input": network_input[..., None],
            "target": jnp.where(is_valid, pair.target - base, 0)[..., None],
            "valid": is_valid[..., None],
            "cubic_error": jnp.where(is_valid, jnp.square(cubic - pair.target), 0).sum() / is_valid.sum().clip(1),
            "abrupt": pair.has_structures,
            "sampling": pair.sampling,
            "cell_size": pair.cell_size,
        }
        return apply_random_dihedral(sample if pair.guide is None else sample | {"guide": pair.guide / 255}, draws)

    def _upsample_heights(self, heights: Array) -> Array:
        matrix = preprocessing.create_upsampling_matrix(self.data.crop, self.adapter.scale).astype(np.float32)
        return resampling.apply_matrices(heights, matrix, matrix, heights.mean())

    def _center_heights(self, heights: Array) -> tuple[Array, Array | float]:
        """Return the network's input and what is added to its output, as `adapter.prepare_input` does."""
        if self.adapter.centre == "none":
            return heights, 0
        if not self.adapter.has_upsampled_input:
            heights = resampling.fill_voids(heights, FILL_RING_COUNT)
        if self.adapter.centre == "mean":
            return heights - heights.mean(), heights.mean()
        matrix = preprocessing.create_local_mean_matrix(self.data.crop).astype(np.float32)
        base = resampling.apply_matrices(heights, matrix, matrix, heights.mean())
        return heights - base, base if self.adapter.has_upsampled_input else self._upsample_heights(base)

    def _read_guide(self, region: Region, origin: Array, size: int) -> Array:
        return region.read_window("guide", origin, size, _NO_GUIDE).astype(jnp.float32)

    def _read_real_pair(self, region: Region, center: Array) -> _Pair:
        """Both layers are on the fine grid, and "coarse" repeats each cell `scale` times."""
        scale = self.adapter.scale
        origin = region.get_crop_origin(center, self.target_size) // scale * scale
        coarse = region.read_window("coarse", origin, self.data.crop, jnp.nan, scale)
        fine = region.read_window("fine", origin, self.target_size, jnp.nan)
        return _Pair(
            resampling.fill_voids(coarse, FILL_RING_COUNT) if self.adapter.has_upsampled_input else coarse,
            jnp.where(jnp.isnan(coarse).repeat(scale, 0).repeat(scale, 1), jnp.nan, fine),
            self._read_guide(region, origin, self.target_size) if self.is_guided else None,
            region.get_cell_size(1),
            jnp.int32(0),
            jnp.bool_(False),
        )

    def _compute_geometry(self, ratios: Array, draws: RandomDraws) -> _CropGeometry:
        data = self.data
        margin = jnp.ceil(self._margin_cell_count * ratios.max())
        if self.adapter.has_upsampled_input:
            min_ratio = min(*data.ratio, *_list_special_ratios(data)) * (0.5 if data.oblong else 1)
            cell_indices = jnp.arange(math.ceil(data.crop / min_ratio) + self._margin_cell_count)[None]
            # The array is sized for the smallest ratio. With a larger one, its last cell repeats.
            cell_indices = jnp.minimum(cell_indices, jnp.ceil(data.crop / ratios[:, None]) + 2 * CUBIC_RADIUS)
            pixel_sizes = jnp.ones(2)
            first_edges = margin - (CUBIC_RADIUS + draws.uniform(shape=(2,))) * ratios
        else:
            cell_indices = jnp.arange(data.crop)[None]
            pixel_sizes = ratios / self.adapter.scale
            first_edges = jnp.full(2, margin)
        target_centers = margin + (jnp.arange(self.target_size)[None] + 0.5) * pixel_sizes[:, None]
        return _CropGeometry(
            (jnp.ceil(self.target_size * pixel_sizes) + 2 * margin).astype(jnp.int32),
            margin.astype(jnp.int32),
            pixel_sizes,
            target_centers,
            first_edges[:, None] + (cell_indices + 0.5) * ratios[:, None],
            (target_centers - first_edges[:, None]) / ratios[:, None],
        )

    def _simulate_pair(self, region: Region, center: Array, landscapes: Array, draws: RandomDraws) -> _Pair:
        """Coarsen a window of a fine DEM, or generated terrain."""
        data = self.data
        crop = _draw_crop_parameters(data, draws)
        geometry = self._compute_geometry(crop.ratios, draws)
        # A scene that is narrower than the margin would otherwise have no pixel in the target.
        origin = jnp.where(
            region.shape > geometry.margin, region.get_crop_origin(center, geometry.shape), -geometry.margin
        )
        coarsen = functools.partial(self._coarsen_window, region, origin, geometry, landscapes, draws)

        # The window has a static size, so crops with a small ratio get a smaller one. Only those may be generated.
        small_ratio = max(_list_special_ratios(data), default=max(data.ratio))
        plain_crop = _CropParameters(False, False, False, False, False, crop.ratios, crop.sampling_index)
        is_large = max(data.ratio) > small_ratio and crop.ratios.max() > small_ratio
        exact_coarse, target, guide, has_sea = ops.select_branch(
            is_large,
            lambda: coarsen(plain_crop, self._get_window_size(max(data.ratio))),
            lambda: coarsen(crop, self._get_window_size(small_ratio)),
        )
        coarse = _add_sensor_errors(exact_coarse, crop, data, draws)
        coarse = jnp.where(has_sea & (exact_coarse == 0), 0, coarse)  # producers flatten water after measuring
        rows, columns = geometry.target_cells.astype(jnp.int32)
        target = jnp.where(jnp.isnan(coarse)[rows][:, columns], jnp.nan, target)
        if self.adapter.has_upsampled_input:
            coarse = resampling.interpolate_cubic(resampling.fill_voids(coarse, 4), geometry.target_cells)
        codes = jnp.array([get_sampling_code(name) for name in data.sampling], jnp.int32)
        sampling = jnp.where(draws.bernoulli(data.told), codes[crop.sampling_index], 0)
        cell_size = region.get_cell_size(geometry.pixel_sizes)
        return _Pair(coarse, target, guide, cell_size, sampling, jnp.asarray(crop.has_structures))

    def _coarsen_window(
        self,
        region: Region,
        origin: Array,
        geometry: _CropGeometry,
        landscapes: Array,
        draws: RandomDraws,
        crop: _CropParameters,
        size: int,
    ) -> tuple[Array, Array, Array | None, Array]:
        """Return the coarse cells, the target, the guide, and whether the crop has a sea at height 0."""
        fine = ops.select_branch(
            crop.is_generated,
            lambda: _generate_terrain(crop, landscapes, size, draws),
            lambda: region.read_window("fine", origin, size, jnp.nan),
        )
        fine, level, has_sea = self._reshape_relief(fine, geometry, crop, draws)
        fine, fine_target = ops.select_branch(
            crop.has_structures, lambda: self._add_structures(fine, draws), lambda: (fine, fine)
        )
        distances = jnp.arange(size)[None, None] + 0.5 - geometry.cell_centers[..., None]
        spread = draws.uniform(0.1, 0.5)
        weights = sum(
            evaluate_sampling_kernel(name, distances, crop.ratios[:, None, None], spread)
            * (crop.sampling_index == index)
            for index, name in enumerate(self.data.sampling)
        )
        rows, columns = weights / jnp.sum(weights, -1, keepdims=True)
        coarse = resampling.resample_valid_heights(fine, rows, columns, level)
        target = resampling.interpolate_cubic(fine_target, geometry.target_centers)
        if not self.is_guided:
            return coarse, target, None, has_sea
        bands = jnp.unstack(jnp.where(crop.is_generated, _NO_GUIDE, self._read_guide(region, origin, size)), axis=2)
        guide = jnp.stack([resampling.interpolate_cubic(band, geometry.target_centers) for band in bands], -1)
        return coarse, target, guide.clip(0, 255), has_sea

    def _reshape_relief(
        self, fine: Array, geometry: _CropGeometry, crop: _CropParameters, draws: RandomDraws
    ) -> tuple[Array, Array, Array]:
        """Soften, scale and flood `fine`. Returns it, a level near its heights, and whether it has a sea."""
        lattice = _sample_lattice(fine, geometry.shape)
        level = resampling.compute_mean_height(lattice)
        # Softening imitates a survey that was gridded more finely than it was measured.
        fine = ops.select_branch(
            crop.is_softened, lambda: resampling.blur_heights(fine, draws.uniform(0.4, 1.1), level), lambda: fine
        )
        # Structures stand on terrain that may be nearly or wholly flat.
        flattening = jnp.array([0, draws.log_uniform(0.003, 0.3), 1])[draws.draw_index([0.25, 0.4, 0.35])]
        gain = draws.log_uniform(*self.data.relief) * jnp.where(crop.has_structures, flattening, 1)
        has_sea = combine_flags(draws.bernoulli(self.data.coasts), ~jnp.isnan(lattice).all())
        sea_level = ops.select_branch(
            has_sea, lambda: jnp.nanquantile(lattice, draws.uniform(0.05, 0.5)), lambda: jnp.float32(0)
        )
        fine = gain * jnp.where(has_sea, jnp.maximum(fine - sea_level, 0), fine)
        return fine, jnp.where(has_sea, 0, gain * level), jnp.asarray(has_sea)

    def _add_structures(self, fine: Array, draws: RandomDraws) -> tuple[Array, Array]:
        """Return the heights to coarsen and the target, whose steps are blurred so that resampling does not ring."""
        structures = synthesis.generate_structures(draws, self._get_window_size(synthesis.STRUCTURE_RATIO))
        padding = (0, len(fine) - len(structures))
        blurred = blur_image(structures, 0.75, precision="highest")
        return fine + jnp.pad(structures, padding, "edge"), fine + jnp.pad(blurred, padding, "edge")
