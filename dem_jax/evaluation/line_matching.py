"""Compares two masks of thin lines, such as outlines or streams, with a tolerance of two pixels."""

import numpy as np
from scipy import ndimage

_LINE_TOLERANCE = np.hypot(*np.mgrid[-2:3, -2:3]) <= 2


def count_line_matches(predicted: np.ndarray, target: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Return the matched and the total number of predicted line pixels, and then the same of the target's."""
    predicted = predicted & valid
    target = target & valid
    matched_predicted = predicted & ndimage.binary_dilation(target, _LINE_TOLERANCE)
    matched_target = target & ndimage.binary_dilation(predicted, _LINE_TOLERANCE)
    return np.array([matched_predicted.sum(), predicted.sum(), matched_target.sum(), target.sum()])


def compute_f1(counts: np.ndarray) -> np.ndarray:
    """Return F1 in per cent, [draws], from sums of `count_line_matches`, [4, draws]. It is NaN if both are empty."""
    precision = counts[0] / np.maximum(counts[1], 1)
    recall = counts[2] / np.maximum(counts[3], 1)
    return np.where(counts[1] + counts[3], 200 * precision * recall / np.maximum(precision + recall, 1e-12), np.nan)
