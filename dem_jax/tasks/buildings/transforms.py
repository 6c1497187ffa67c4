"""Draws one augmented crop of color, height and labels on the device."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dem_jax import ops
from dem_jax.config.buildings import BuildingData, BuildingsConfig
from dem_jax.data.pool import Pool, Region
from dem_jax.data.random import RandomDraws
from dem_jax.data.transforms import Sample, apply_random_dihedral, combine_flags, generate_correlated_noise, negate_flag
from dem_jax.tasks.buildings import color_augmentation
from dem_jax.tasks.buildings.edge_targets import compute_canny_edges, compute_edge_bands
from dem_jax.tasks.buildings.labels.edges import OTHER, UNLABELLED, WALL, is_building
from dem_jax.tasks.buildings.synthesis import simulate_heights

# Rejection sampling always accepts a crop with at least this fraction of buildings, or of pavement.
_BUILT_UP_FRACTION = 0.2
_PAVED_FRACTION = 0.35
_CANDIDATE_COUNT = 20
_LATTICE_SIZE = 16  # those fractions are estimated from this many points along each axis


class _Crop(NamedTuple):
    rgb: Array  # [H, W, 3] from 0 to 1, and NaN where there is no imagery
    heights: Array  # [H, W] in meters, and NaN where unknown
    labels: Array  # [H, W] label codes
    extra_bands: list[Array]  # each [H, W] from 0 to 1


def _read_lattice(region: Region, center: Array, crop_size: int, name: str, fill_value: int) -> Array:
    steps = (2 * np.arange(_LATTICE_SIZE) + 1) * crop_size // (2 * _LATTICE_SIZE)
    row, column = region.get_crop_origin(center, crop_size)
    return region.read_pixels(name, row + steps[:, None], column + steps[None], fill_value)


def _score_built_up(region: Region, center: Array, crop_size: int) -> Array:
    return is_building(_read_lattice(region, center, crop_size, "label", OTHER)).mean() / _BUILT_UP_FRACTION


def _score_paved(region: Region, center: Array, crop_size: int) -> Array:
    """Score gray ground that is not a building, such as a motorway. It is rare, and resembles a flat roof."""
    red, green, blue = jnp.unstack(_read_lattice(region, center, crop_size, "colour", 0).astype(jnp.int32), axis=2)
    is_gray = (abs(2 * green - red - blue) < 10) & (abs(blue - red - 4) < 14) & (green > 70)
    is_ground = _read_lattice(region, center, crop_size, "label", UNLABELLED) == OTHER
    return ((is_gray & is_ground).mean() / _PAVED_FRACTION) ** 3


def _decode_band(stored: Array) -> Array:
    """In the cache, 0 is nodata, and 1 to 255 span black to white."""
    return jnp.where(stored == 0, jnp.nan, (stored - 1.0) / 254)


def _read_crop(region: Region, positions: Array, extra_layer_names: list[str]) -> _Crop:
    """Interpolate the layers bilinearly at `positions` [2, H, W]. An integer position reads exactly one pixel."""
    floors = jnp.floor(positions)
    fractions = positions - floors
    rows = [floors[0].astype(jnp.int32), jnp.ceil(positions[0]).astype(jnp.int32)]
    columns = [floors[1].astype(jnp.int32), jnp.ceil(positions[1]).astype(jnp.int32)]

    def interpolate_layer(name: str, fill_value: float, decode: Any) -> Array:
        corners = [[decode(region.read_pixels(name, row, column, fill_value)) for column in columns] for row in rows]
        row_weight, column_weight = fractions.reshape(*fractions.shape, *[1] * (corners[0][0].ndim - 2))
        top, bottom = (left + column_weight * (right - left) for left, right in corners)
        return top + row_weight * (bottom - top)

    rgb = interpolate_layer("colour", 0, _decode_band)
    extra_bands = [interpolate_layer(name, 0, _decode_band) for name in extra_layer_names]
    has_heights = "height" in region.pool.layers
    heights = interpolate_layer("height", jnp.nan, jnp.asarray) if has_heights else jnp.full(rgb.shape[:2], jnp.nan)
    building_mask = interpolate_layer("label", UNLABELLED, lambda codes: is_building(codes).astype(jnp.float32)) > 0.5
    nearest_rows, nearest_columns = jnp.round(positions).astype(jnp.int32)
    nearest = region.read_pixels("label", nearest_rows, nearest_columns, UNLABELLED)
    labels = jnp.where((nearest == UNLABELLED) | (nearest == WALL), nearest, building_mask.astype(jnp.uint8))
    return _Crop(rgb, heights, labels, extra_bands)


def _draw_half_plane(size: int, draws: RandomDraws) -> Array:
    rows, columns = jnp.ogrid[:size, :size]
    return rows + columns * draws.uniform(-0.5, 0.5) < draws.uniform(0.1, 0.7) * size


def _augment_colors(rgb: Array, data: BuildingData, draws: RandomDraws) -> Array:
    rgb = color_augmentation.jitter_colors(rgb, data.jitter, draws)
    rgb = ops.select_branch(draws.bernoulli(data.hue), lambda: color_augmentation.rotate_hue(rgb, draws), lambda: rgb)
    rgb = ops.select_branch(
        draws.bernoulli(data.grey), lambda: color_augmentation.convert_to_grayscale(rgb, draws), lambda: rgb
    )
    return ops.select_branch(
        draws.bernoulli(data.blur), lambda: color_augmentation.blur_or_sharpen(rgb, draws), lambda: rgb
    )


def _augment_crop(crop: _Crop, region: Region, data: BuildingData, has_teacher: bool, draws: RandomDraws) -> _Crop:
    def simulate_crop_heights() -> Array:
        heights = simulate_heights(crop.rgb, is_building(crop.labels), data.pixel_size or 1, draws)
        # The simulation puts no roof on an unlabelled pixel, so a teacher would predict no building there.
        return jnp.where(crop.labels == UNLABELLED, jnp.nan, heights) if has_teacher else heights

    has_dsm = region.has_layer("height")
    heights = ops.select_branch(
        combine_flags(negate_flag(has_dsm), draws.bernoulli(data.simulate_heights)),
        simulate_crop_heights,
        lambda: crop.heights,
    )
    is_dropped = _draw_half_plane(data.crop, draws) | combine_flags(has_dsm, draws.bernoulli(0.7))
    heights = jnp.where(is_dropped & draws.bernoulli(data.drop_heights), jnp.nan, heights)
    heights *= jnp.exp(draws.uniform(-data.jitter, data.jitter))
    # A white border that the image's file does not mark as nodata.
    is_collar = _draw_half_plane(data.crop, draws) & draws.bernoulli(data.jitter / 10)
    return _Crop(
        jnp.where(is_collar[..., None], 1, _augment_colors(crop.rgb, data, draws)),
        jnp.where(is_collar, jnp.nan, heights),
        jnp.where(is_collar, OTHER, crop.labels),
        [jnp.where(is_collar, 1, band) for band in crop.extra_bands],
    )


@dataclass(frozen=True, eq=False)
class BuildingSampler:
    """The `draw_sample` of a `Sampler`.

    Attributes:
        role: The network that is trained: "model" or "edge_model".
        set_weights: The weight of each set in the pool.
        is_training: Whether to augment.
        paved_fraction: The fraction of crops that are drawn from pavement.
        has_teacher: Whether a teacher will label the unlabelled pixels.
    """

    config: BuildingsConfig
    role: str
    set_weights: tuple[float, ...]
    is_training: bool
    paved_fraction: float = 0
    has_teacher: bool = False

    @property
    def window_size(self) -> int:
        """The largest extent, in pixels, that one sample reads."""
        data = self.config.data
        is_warped = self.is_training and data.warp
        return max(data.crop, math.ceil(data.crop * math.sqrt(2) / min(data.zoom)) + 2 if is_warped else 0)

    def __call__(self, pool: Pool, constants: Any, draws: RandomDraws) -> Sample:
        """Return "colour" [H, W, 3 + extra bands], "cell_size", and as [H, W, 1] "height", "valid" and the targets."""
        config = self.config
        data = config.data
        region, center = self._draw_location(pool, draws)
        positions, pixel_size = self._draw_positions(region, center, draws)
        crop = _read_crop(region, positions, data.extra_layer_names)
        if self.is_training:
            crop = _augment_crop(crop, region, data, self.has_teacher, draws)

        layers = {"height": crop.heights, "valid": (crop.labels != UNLABELLED) & ~jnp.isnan(crop.rgb[..., 0])}
        learns_edges = self.role == "edge_model" or config.finds == "edges"
        layers["target"] = compute_canny_edges(crop.labels) if learns_edges else is_building(crop.labels)
        if config.edge_output:
            layers["outlines"], layers["walls"] = compute_edge_bands(crop.labels)
        if self.role == "model" and config.train_edges == "labelled":
            layers["edges"] = compute_canny_edges(crop.labels)
        elif self.role == "model" and config.edge_model and self.is_training and data.drop_edges:
            # With every predicted edge, stage 2 relies on stage 1 and learns fewer features of its own.
            threshold = jnp.where(draws.bernoulli(data.drop_edges), draws.uniform(-1, 3), -jnp.inf)
            layers["edges_kept"] = generate_correlated_noise(draws, crop.labels.shape, data.crop / 10) > threshold
        sample = {name: layer[..., None] for name, layer in layers.items()}
        sample["colour"] = jnp.dstack([crop.rgb, *crop.extra_bands])
        sample["cell_size"] = region.get_cell_size(pixel_size)
        return apply_random_dihedral(sample, draws)

    def _draw_location(self, pool: Pool, draws: RandomDraws) -> tuple[Region, Array]:
        """Draw a set, and then a crop's center, by rejection sampling if the crop is to be paved or built up."""
        data = self.config.data
        is_paved = draws.bernoulli(self.paved_fraction if self.is_training else 0)
        is_aimed = draws.bernoulli(data.aim)
        count = 1 if is_paved is False and is_aimed is False else _CANDIDATE_COUNT
        region_indices, centers = pool.draw_location(draws, draws.draw_index(self.set_weights), count)

        def select_candidate(score: Any) -> Array:
            scores = jax.vmap(lambda index, center: score(Region(pool, index), center, data.crop))(
                region_indices, centers
            )
            return (scores > draws.uniform(shape=(count,))).at[-1].set(True).argmax()

        index = ops.select_branch(
            is_paved,
            lambda: select_candidate(_score_paved),
            lambda: ops.select_branch(is_aimed, lambda: select_candidate(_score_built_up), lambda: jnp.int32(0)),
        )
        return Region(pool, region_indices[index]), centers[index]

    def _draw_positions(self, region: Region, center: Array, draws: RandomDraws) -> tuple[Array, Array]:
        """Return each pixel's position in the region, [2, H, W], which may be rotated and zoomed, and their spacing."""
        data = self.config.data
        is_warped = draws.bernoulli(data.warp if self.is_training else 0)
        angle = jnp.where(is_warped, draws.uniform(0, np.pi / 2), 0)
        spacing = jnp.where(is_warped, 1 / draws.log_uniform(*data.zoom), 1)
        cos = spacing * jnp.cos(angle)
        sin = spacing * jnp.sin(angle)
        extent = jnp.where(is_warped, jnp.ceil(data.crop * (cos + sin)) + 2, data.crop)
        half_extents = jnp.where(is_warped, jnp.minimum(extent, region.shape), data.crop) / 2
        row, column = region.get_crop_origin(center, extent) + half_extents
        y, x = (steps - data.crop / 2 for steps in jnp.ogrid[: data.crop, : data.crop])
        return jnp.stack([row + cos * y - sin * x, column + sin * y + cos * x]), spacing
