"""Detects two DEMs of the same ground whose heights differ by a unit or by a vertical datum."""

import numpy as np

_MIN_SAMPLE_COUNT = 9
# The smallest ratio between two common units is that of the metre to the foot, 3.28.
_MIN_UNIT_RATIO = 2.5
_MIN_CORRELATION = 0.9
# The median difference between SRTM and bare-earth LiDAR, over forested mountains too, is a few metres.
_MAX_MEDIAN_OFFSET_METERS = 10.0
# Vegetation leaves open ground where the two DEMs agree, whereas a datum shifts every cell.
_MIN_SHIFTED_FRACTION = 0.9


def detect_height_ratio(coarse: np.ndarray, fine: np.ndarray) -> float | None:
    """Return the factor by which the relief of `fine` exceeds that of `coarse`, if it indicates another unit.

    Both arguments are finite heights of shape [N], at the same positions.
    """
    if len(fine) < _MIN_SAMPLE_COUNT or not (np.ptp(coarse) and np.ptp(fine)):
        return None
    ratio = float(fine.std(dtype=float) / coarse.std(dtype=float))
    is_correlated = np.corrcoef(coarse, fine)[0, 1] > _MIN_CORRELATION
    return ratio if is_correlated and max(ratio, 1 / ratio) > _MIN_UNIT_RATIO else None


def detect_height_offset(coarse: np.ndarray, fine: np.ndarray) -> float | None:
    """Return the median of `coarse - fine` in metres, if it indicates another vertical datum.

    Both arguments are finite heights in metres of shape [N], at the same positions.
    """
    if len(fine) < _MIN_SAMPLE_COUNT:
        return None
    differences = coarse - fine
    offset = float(np.median(differences))
    is_uniform = np.mean(differences * offset > 0) >= _MIN_SHIFTED_FRACTION
    return offset if is_uniform and abs(offset) > _MAX_MEDIAN_OFFSET_METERS else None
