"""Generates a synthetic town, on which the footprint code runs without any data."""

import functools
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from dem_jax.geo.noise import generate_gaussian_field

PIXEL_SIZE_M = 0.5  # the pixel size in metres
_PLOT_SIZE = 80  # in pixels
_ROOF_COLOURS = [(0.66, 0.36, 0.27), (0.36, 0.36, 0.39), (0.55, 0.42, 0.36), (0.7, 0.7, 0.7), (0.28, 0.29, 0.33)]


class Town(NamedTuple):
    """The layers of a synthetic town.

    Attributes:
        colour: uint8 [H, W, 3].
        surface: float32 [H, W], in metres above sea level.
        buildings: Boolean mask [H, W].
    """

    colour: np.ndarray
    surface: np.ndarray
    buildings: np.ndarray


def _generate_house(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the roof heights of one plot in metres, and their shading from -1 to 1."""
    y, x = np.indices((_PLOT_SIZE, _PLOT_SIZE)) - _PLOT_SIZE / 2
    angle = rng.choice([0, rng.uniform(0, np.pi)])
    u = x * np.cos(angle) + y * np.sin(angle)
    v = y * np.cos(angle) - x * np.sin(angle)
    half_length = rng.uniform(14, 23)
    half_width = rng.uniform(9, 12)
    shape_selector = rng.random()
    eave_distance = np.where(np.abs(u) < half_length, half_width - np.abs(v), 0)
    if shape_selector < 0.15:  # a block with a courtyard
        eave_distance = 7 - np.abs(np.maximum(np.abs(u), np.abs(v)) - 17)
    elif shape_selector < 0.45:  # an L-shaped house
        wing = np.where((v > 0) & (v < 22), 8 - np.abs(u - half_length + 8), 0)
        eave_distance = np.maximum(eave_distance, wing)
    heights = np.where(eave_distance > 0, rng.uniform(4, 9) + 0.35 * eave_distance, 0)
    y_gradient, x_gradient = np.gradient(eave_distance)
    return heights, np.clip(y_gradient + x_gradient, -1, 1)


def generate_town(plots_per_side: int = 5, seed: int = 0) -> Town:
    """Return a square of plots, each 40 m wide, with roads, houses, trees and shadows on a 2% slope."""
    rng = np.random.default_rng(seed)
    size = plots_per_side * _PLOT_SIZE
    generate_texture = functools.partial(generate_gaussian_field, rng, (size, size))
    colour = np.array([0.36, 0.44, 0.29]) * (1 + 0.1 * generate_texture(10) + 0.05 * generate_texture(1))[..., None]
    y, x = np.indices((size, size))
    is_road = ((y + 6) % (2 * _PLOT_SIZE) < 12) | ((x + 6) % (3 * _PLOT_SIZE) < 12)
    colour[is_road] = (0.56, 0.56, 0.57)
    heights = np.zeros((size, size))
    for row, col in np.ndindex(plots_per_side, plots_per_side):
        plot = np.s_[row * _PLOT_SIZE : (row + 1) * _PLOT_SIZE, col * _PLOT_SIZE : (col + 1) * _PLOT_SIZE]
        if rng.random() < 0.85:
            heights[plot], shading = _generate_house(rng)
            roof_colour = np.array(_ROOF_COLOURS[rng.integers(len(_ROOF_COLOURS))]) * (1 + 0.2 * shading[..., None])
            colour[plot] = np.where(heights[plot][..., None] > 0, roof_colour, colour[plot])
    buildings = heights > 0

    crowns = np.sqrt((generate_texture(6) - 1).clip(0)) * ~ndimage.binary_dilation(buildings | is_road, iterations=4)
    leaf_texture = 1 + 0.2 * generate_texture(1.2)
    colour = np.where(crowns[..., None] > 0, np.array([0.19, 0.3, 0.17]) * leaf_texture[..., None], colour)
    heights += 11 * crowns * leaf_texture
    is_shadow = np.any([np.roll(heights, (step, step), (0, 1)) - 1.2 * step > heights for step in range(1, 10)], 0)
    colour[is_shadow] *= (0.45, 0.5, 0.62)
    colour = ndimage.gaussian_filter(colour, (0.6, 0.6, 0)) + rng.normal(0, 0.012, colour.shape)
    surface = heights + 120 + 0.02 * PIXEL_SIZE_M * x
    return Town((colour.clip(0.02, 1) * 255).astype(np.uint8), surface.astype(np.float32), buildings)
