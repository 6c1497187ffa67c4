"""Estimates the ground under a DSM, so that absolute and normalized heights give the same result."""

import numpy as np
from scipy import ndimage

from dem_jax.tasks.buildings.ndsm.plateaus import find_wide_roofs

# The cell size of the grid on which the ground is estimated.
CELL_SIZE_M = 4.0
# Radii in cells: of the local plane, and of the widest object that each opening removes.
_PLANE_RADIUS = 10
_OPENING_RADII = (6, 12, 12)
# The number of cells that `estimate_ground` reads around each cell.
RADIUS = sum(_PLANE_RADIUS + 2 * radius for radius in _OPENING_RADII)
# A cell that is less than this above the previous estimate may be ground.
_GROUND_TOLERANCE_M = 1.0


def _fit_local_planes(z: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Evaluate at each cell the weighted least-squares plane around it. Unlike a blur, it is unbiased at edges."""
    valid_mask = ~np.isnan(z)
    y, x = np.indices(z.shape, float)

    def sum_weighted(values: np.ndarray | float) -> np.ndarray:
        weighted = np.where(valid_mask, weights * values, 0.0)
        return ndimage.uniform_filter(weighted, 2 * _PLANE_RADIUS + 1, mode="constant")

    total_weight = np.maximum(sum_weighted(1), 1e-9)
    mean_y, mean_x, mean_z = (sum_weighted(values) / total_weight for values in (y, x, z))
    cov_yy = sum_weighted(y * y) / total_weight - mean_y * mean_y + 1e-3
    cov_xx = sum_weighted(x * x) / total_weight - mean_x * mean_x + 1e-3
    cov_yx = sum_weighted(y * x) / total_weight - mean_y * mean_x
    cov_yz = sum_weighted(y * z) / total_weight - mean_y * mean_z
    cov_xz = sum_weighted(x * z) / total_weight - mean_x * mean_z
    y_term = (cov_xx * cov_yz - cov_yx * cov_xz) * (y - mean_y)
    x_term = (cov_yy * cov_xz - cov_yx * cov_yz) * (x - mean_x)
    return mean_z + (y_term + x_term) / np.maximum(cov_yy * cov_xx - cov_yx * cov_yx, 1e-9)


def _remove_objects(surface: np.ndarray) -> np.ndarray:
    """Apply morphological openings to `surface`, after subtracting the local slope."""
    nodata_mask = np.isnan(surface)
    surface = surface.astype(float)
    ground = surface
    for radius in _OPENING_RADII:
        # Where the previous pass found bare ground, the surface itself gives the better slope.
        bare_weight = 1 / (1 + ((surface - ground) / _GROUND_TOLERANCE_M) ** 4)
        trend = _fit_local_planes(ground + bare_weight * (surface - ground), bare_weight + 0.01)
        residual = np.where(nodata_mask, np.inf, surface - trend)
        size = 2 * radius + 1
        eroded = ndimage.minimum_filter(residual, size, mode="constant", cval=np.inf)
        opened = ndimage.maximum_filter(np.where(nodata_mask, -np.inf, eroded), size, mode="constant", cval=-np.inf)
        ground = np.where(nodata_mask, np.nan, trend + opened)
    return ground


def estimate_ground(surface: np.ndarray) -> np.ndarray:
    """Estimate the ground under `surface`. Under a roof too wide for the opening, it is a plane fitted around the roof.

    Args:
        surface: Heights in metres of shape [H, W], in cells of `CELL_SIZE_M`, with NaN for nodata.

    Returns:
        Float32 array of shape [H, W], in metres.
    """
    roof_labels, roof_count = ndimage.label(find_wide_roofs(surface))
    ground = _remove_objects(np.where(roof_labels, np.nan, surface))
    plane_terms = np.dstack([np.ones(surface.shape), *np.indices(surface.shape)])
    valid_mask = ~np.isnan(ground)
    for label in range(1, roof_count + 1):
        roof_mask = roof_labels == label
        border_mask = ndimage.binary_dilation(roof_mask, iterations=2) & valid_mask
        if border_mask.any():
            coefficients = np.linalg.lstsq(plane_terms[border_mask], ground[border_mask])[0]
            ground[roof_mask] = plane_terms[roof_mask] @ coefficients
    return np.where(np.isnan(surface), np.nan, ground).astype(np.float32)
