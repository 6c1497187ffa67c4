"""Simulates a surface model, with the errors of a real one, for labelled imagery that has none."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from dem_jax.data.random import RandomDraws
from dem_jax.data.transforms import blur_image, generate_correlated_noise

# Each round carries a label along whole rows and columns. A more winding building gets several heights.
_LABELING_ROUND_COUNT = 3
_ROOF_TYPE_COUNT = 251  # a prime, so that labels in one column get different roofs


def label_components(mask: Array) -> Array:
    """Return a positive int32 label for each 4-connected component of `mask` [H, W], and 0 outside it."""
    label_limit = (2**31 - 1) // (max(mask.shape) + 1)
    # An offset that grows at every gap makes a cumulative maximum restart in each run of the mask.
    run_offsets = [label_limit * jnp.cumsum(~mask, axis, jnp.int32) for axis in (0, 1)]

    def propagate_labels(_: Array, labels: Array) -> Array:
        for axis, offsets in enumerate(run_offsets):
            labels = lax.cummax(labels + offsets, axis) - offsets
            labels = jnp.where(mask, lax.cummax(labels - offsets, axis, reverse=True) + offsets, 0)
        return labels

    labels = jnp.where(mask, 1 + jnp.arange(mask.size).reshape(mask.shape) % (label_limit - 1), 0)
    return lax.fori_loop(0, _LABELING_ROUND_COUNT, propagate_labels, labels)


def compute_inward_distance(mask: Array, max_distance: int) -> Array:
    """Return the taxicab distance from each pixel of `mask` to the nearest one outside it, up to `max_distance`."""

    def relax_distances(_: Array, distances: Array) -> Array:
        padded = jnp.pad(distances, 1, constant_values=max_distance)
        vertical = jnp.minimum(padded[:-2, 1:-1], padded[2:, 1:-1])
        horizontal = jnp.minimum(padded[1:-1, :-2], padded[1:-1, 2:])
        return jnp.minimum(distances, jnp.minimum(vertical, horizontal) + 1)

    return lax.fori_loop(0, max_distance - 1, relax_distances, mask * jnp.int32(max_distance))


def _simulate_roofs(is_building: Array, cell_size: float, draws: RandomDraws) -> Array:
    roof_types = jax.random.uniform(draws.split_key(), (4, _ROOF_TYPE_COUNT))
    eave_heights = (2.2 - draws.uniform(1, 7) * jnp.log1p(-roof_types[0])) * (roof_types[1] > 0.04)
    pitches = 0.8 * roof_types[2] * (roof_types[3] > 0.3)
    roof_indices = label_components(is_building) % _ROOF_TYPE_COUNT
    eave_heights = eave_heights[roof_indices]
    inward_m = compute_inward_distance(is_building, min(int(5 / cell_size) + 1, len(is_building))) * cell_size
    roofs = eave_heights + pitches[roof_indices] * jnp.minimum(inward_m, 5)
    is_annex = generate_correlated_noise(draws, is_building.shape, 4 / cell_size) > 0.8
    roofs *= jnp.where(is_annex, draws.uniform(0.4, 1), 1)
    roofs = jnp.where(is_building, jnp.maximum(roofs, 2 * (eave_heights > 0)), 0)
    # Dense image matching widens buildings.
    widened = lax.reduce_window(roofs, -jnp.inf, lax.max, (2, 2), (1, 1), ((1, 0), (1, 0)))
    return jnp.where(draws.bernoulli(0.4), widened, roofs)


def simulate_heights(rgb: Array, is_building: Array, cell_size: float, draws: RandomDraws) -> Array:
    """Return heights above the ground [H, W] in meters, for pixels of `cell_size` meters.

    Trees ensure that height alone does not identify a building.
    """
    pixels_per_meter = 1 / cell_size

    def generate_noise(sigma_m: Array | float) -> Array:
        return generate_correlated_noise(draws, is_building.shape, sigma_m * pixels_per_meter)

    # Trees stand mostly where the image is green or dark, and may overhang a roof.
    red, green, blue = jnp.unstack(jnp.nan_to_num(rgb), axis=2)
    vegetation = blur_image(4 * (green - (red + blue) / 2) - (red + green + blue) / 3, 1.2 * pixels_per_meter)
    vegetation = (vegetation - vegetation.mean()) / (vegetation.std() + 0.02)
    cover = vegetation * draws.uniform(0.4, 1.2) + 0.6 * generate_noise(draws.uniform(2, 6)) - draws.uniform(0, 1.8)
    crowns = jnp.sqrt((cover - 2 * is_building).clip(0, 1.5)) * draws.uniform(3, 20)
    crowns *= 1 + draws.uniform(0.05, 0.3) * generate_noise(draws.uniform(0.7, 2))
    clutter = (generate_noise(1) > draws.uniform(1.8, 3)) * draws.uniform(0.5, 3)
    heights = jnp.maximum(_simulate_roofs(is_building, cell_size, draws), jnp.maximum(crowns, clutter))

    # The blur includes that of a misregistration by linear interpolation, whose variance is 1/6 on average.
    shift = 0.6 * pixels_per_meter**0.5 * draws.normal((2,))
    sigma = jnp.sqrt(draws.uniform(0.2, max(pixels_per_meter, 1)) ** 2 + 1 / 6)
    ground_error = -0.5 * jnp.log1p(-draws.uniform()) * jnp.abs(generate_noise(8))
    noise = draws.uniform(0, 0.25) * draws.normal_field(heights.shape)
    return blur_image(heights, sigma, shift=shift) + ground_error + noise
