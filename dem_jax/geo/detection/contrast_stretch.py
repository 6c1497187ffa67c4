"""Estimates the values that map to black and white in an image, excluding fill values, outliers and clouds."""

import numpy as np
from scipy import ndimage

from dem_jax.geo.detection.nodata import find_fill_candidates

_PERCENTILES = (0.2, 99.8)
# Black is at least this fraction of white below white, so that the noise of a uniform scene is not amplified.
_MIN_RANGE_FRACTION = 0.6
# Clouds are wider than this, and specular reflections and defective pixels are narrower.
_MIN_SURFACE_WIDTH_M = 8.0
# A thumbnail is subsampled by 2 along each axis that has at least this many cells.
_MIN_SUBSAMPLED_LENGTH = 512
# Multiples of the value range of the wide surfaces. If the percentiles span more than the first, the values beyond
# the second are outliers.
_MAX_RANGE_FACTOR = 3.0
_OUTLIER_FACTOR = 2.0

# Fractions of the range from black to white: the minimum of a cloud, and the maximum of the ground below one.
_MIN_CLOUD_BRIGHTNESS = 0.6
_MAX_GROUND_BRIGHTNESS = 0.7
_MIN_CLEAR_FRACTION = 0.05
# The largest fraction of the brightness of a cloud that its local minima remove.
_MAX_SHADOW_FRACTION = 0.1
# Cloud-free pixels whose brightness varies by less than this fraction are open water, and the "cloud" is land.
_MIN_GROUND_CONTRAST = 0.35


def _compute_percentiles(values: np.ndarray, mask: np.ndarray) -> tuple[float, float]:
    low, high = np.percentile(values[mask & ~np.isnan(values)], _PERCENTILES).tolist()
    return low, high


def find_extreme_fill_values(thumbnail: np.ndarray) -> list[float]:
    """Find the extreme values that fill all bands of some pixels and lie far outside the range of the others.

    Args:
        thumbnail: Float values of shape [3, h, w], with NaN for nodata.

    Returns:
        The minimum, the maximum, both or neither. A maximum may also be the saturation level of the sensor.
    """
    extremes = [np.fmin.reduce(thumbnail, None), np.fmax.reduce(thumbnail, None)]
    extreme_masks = [(thumbnail == extreme).all(0) for extreme in extremes]
    inlier_mask = ~(extreme_masks[0] | extreme_masks[1] | np.isnan(thumbnail).any(0))
    if not inlier_mask.any() or not np.any(extreme_masks):
        return []
    low, high = _compute_percentiles(thumbnail, inlier_mask)
    margin = max(high - low, _MIN_RANGE_FRACTION * abs(high))
    return [
        float(extreme)
        for extreme, mask in zip(extremes, extreme_masks, strict=True)
        if mask.any() and not low - margin <= extreme <= high + margin
    ]


def find_fill_pixels(pixels: np.ndarray) -> np.ndarray:
    """Return the mask [H, W] of the stored `pixels` [3, H, W] that have a negative or huge fill value in any band."""
    if pixels.dtype.kind == "u":
        return np.zeros(pixels.shape[1:], bool)
    return (find_fill_candidates(pixels) & ((pixels < 0) | (pixels > np.iinfo(np.int32).max - 1))).any(0)


def _compute_surface_range(sample: np.ndarray, usable_mask: np.ndarray, size: np.ndarray) -> tuple[float, float]:
    """Return the range of the values that remain after a morphological closing or opening, extended to zero."""
    brightest = np.where(usable_mask, np.fmax.reduce(sample), np.inf)
    darkest = np.where(usable_mask, np.fmin.reduce(sample), -np.inf)
    eroded = np.where(usable_mask, ndimage.minimum_filter(brightest, size), -np.inf)
    dilated = np.where(usable_mask, ndimage.maximum_filter(darkest, size), np.inf)
    low = _compute_percentiles(ndimage.minimum_filter(dilated, size), usable_mask)[0]
    high = _compute_percentiles(ndimage.maximum_filter(eroded, size), usable_mask)[1]
    return min(low, 0), high


def _find_clouds(brightness: np.ndarray, max_brightness: float, size: np.ndarray) -> np.ndarray:
    """Find the wide, smooth patches that are far brighter than the rest, with their borders.

    `brightness` is 0 at black, and `max_brightness` is the white level that includes the clouds. White roofs, sand and
    snow also occur in small patches, so they are not brighter than the rest.
    """
    valid_mask = ~np.isnan(brightness)
    eroded = ndimage.minimum_filter(np.where(valid_mask, brightness, np.inf), size)
    nearby_brightness = ndimage.maximum_filter(np.where(valid_mask, eroded, -np.inf), 2 * size + 1)
    saturated_mask = brightness == np.fmax.reduce(brightness, None)
    white = max_brightness
    # The border of a cloud is a gradient, so the white level is lowered iteratively.
    while white > 0:
        bright_mask = valid_mask & (saturated_mask | (nearby_brightness > _MIN_CLOUD_BRIGHTNESS * white))
        if (valid_mask & ~bright_mask).sum() <= _MIN_CLEAR_FRACTION * valid_mask.sum():
            break
        previous_white = white
        white = _compute_percentiles(brightness, ~bright_mask)[1]
        if white > _MAX_GROUND_BRIGHTNESS * previous_white:
            break
    if not 0 < white <= _MAX_GROUND_BRIGHTNESS * max_brightness:
        return np.zeros_like(valid_mask)
    labels, patch_count = ndimage.label(bright_mask)
    smoothed = ndimage.uniform_filter(np.where(valid_mask, brightness, max_brightness), 3)
    core_mask = bright_mask & (_MAX_GROUND_BRIGHTNESS * smoothed >= white)
    shadow_depth = ndimage.grey_closing(smoothed, size) - smoothed
    shadow_sums = np.bincount(labels[core_mask], shadow_depth[core_mask], patch_count + 1)
    brightness_sums = np.bincount(labels[core_mask], smoothed[core_mask], patch_count + 1)
    is_cloud = shadow_sums < _MAX_SHADOW_FRACTION * brightness_sums
    return bright_mask & (is_cloud[labels] | saturated_mask)


def compute_stretch_range(
    thumbnail: np.ndarray, cell_size_m: tuple[float, float], may_have_outliers: bool
) -> tuple[float, float]:
    """Estimate the stored values that map to black and white.

    Args:
        thumbnail: Float values of shape [3, h, w], with NaN for nodata.
        cell_size_m: The height and width of a cell of the thumbnail.
        may_have_outliers: False for 8-bit data, whose range leaves no room for outliers.

    Returns:
        The black level and the white level.
    """
    saturated_mask = (thumbnail == np.fmax.reduce(thumbnail, None)).all(0)
    usable_mask = ~(np.isnan(thumbnail).all(0) | saturated_mask)
    if not usable_mask.any():
        return 0, 255
    black, white = _compute_percentiles(thumbnail, usable_mask)
    strides = np.where(np.array(usable_mask.shape) >= _MIN_SUBSAMPLED_LENGTH, 2, 1)
    sample = thumbnail[:, :: strides[0], :: strides[1]]
    usable_mask = usable_mask[:: strides[0], :: strides[1]]
    size = np.maximum(2 * np.round(_MIN_SURFACE_WIDTH_M / 2 / (strides * cell_size_m)).astype(int) + 1, 3)

    if may_have_outliers and usable_mask.any():
        low, high = _compute_surface_range(sample, usable_mask, size)
        extent = high - low
        has_outliers = max(white - low, high - black) > _MAX_RANGE_FACTOR * extent
        min_value = high - _OUTLIER_FACTOR * extent
        max_value = low + _OUTLIER_FACTOR * extent
        outlier_mask = usable_mask & ((sample < min_value) | (sample > max_value)).any(0)
        if has_outliers and (usable_mask & ~outlier_mask).any():
            usable_mask = usable_mask & ~outlier_mask
            # Bright outliers stay in the sample as saturated pixels, because they may be the centre of a cloud.
            sample = np.where((sample < min_value).any(0, keepdims=True), np.nan, np.minimum(sample, max_value))
            black, white = _compute_percentiles(sample, usable_mask)

    brightness = np.fmax.reduce(sample)
    cloud_mask = _find_clouds(brightness - black, white - black, size)
    ground_mask = usable_mask & ~cloud_mask
    if cloud_mask.any() and ground_mask.any():
        # The median and lower percentile are not affected by the border of the bright patch.
        darkest, median = np.percentile(brightness[ground_mask], [_PERCENTILES[0], 50])
        if 2 * (median - darkest) > _MIN_GROUND_CONTRAST * abs(median):
            white = _compute_percentiles(sample, ground_mask)[1]
    return min(black, white - _MIN_RANGE_FRACTION * abs(white) - 1e-6), white
