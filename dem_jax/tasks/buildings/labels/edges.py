"""Label codes, and the edge labels that are derived from them."""

from typing import TYPE_CHECKING

import numpy as np
from skimage import feature

if TYPE_CHECKING:
    from jax import Array

OTHER = 0
BUILDING = 1
WALL = 2  # a party wall, where two labelled polygons touch
UNLABELLED = 255


def is_building[ArrayType: (np.ndarray, "Array")](labels: ArrayType) -> ArrayType:
    """Return the mask of the `labels` that are a building or a party wall."""
    return (labels == BUILDING) | (labels == WALL)


def compute_edge_labels(labels: np.ndarray) -> np.ndarray:
    """Return the mask [H, W] of the Canny edges of the building mask, as in the paper, and of the party walls."""
    return feature.canny(is_building(labels).astype(np.float32), mask=labels != UNLABELLED) | (labels == WALL)


def find_region_borders(regions: np.ndarray) -> np.ndarray:
    """Return the mask [H, W] of the borders, one pixel wide, between different non-zero values of `regions`."""
    is_border = np.zeros(regions.shape, bool)
    is_border[1:] = (regions[1:] != regions[:-1]) & (regions[:-1] > 0)
    is_border[:, 1:] |= (regions[:, 1:] != regions[:, :-1]) & (regions[:, :-1] > 0)
    return is_border & (regions > 0)
