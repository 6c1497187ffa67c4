"""Metrics of masks, outlines and single buildings, as counts that add up over images."""

import numpy as np
import shapely
from scipy import ndimage

from dem_jax.evaluation.bootstrap import divide_or_nan
from dem_jax.evaluation.line_matching import compute_f1, count_line_matches

FOOTPRINT_STATISTIC_COUNT = 14
EDGE_STATISTIC_COUNT = 4


def count_pixels(predicted: np.ndarray, target: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Return the true negatives, false negatives, false positives and true positives of two boolean masks."""
    return np.bincount(2 * predicted[valid] + target[valid], minlength=4)


def find_boundary(mask: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Return the pixels of `mask` that touch valid background."""
    return mask & ~ndimage.binary_erosion(mask | ~valid, border_value=1)


def count_instance_matches(predicted: np.ndarray, target: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Return the counts of `count_line_matches` for numbered regions, which match at an IoU over one half."""
    predicted = predicted[valid].astype(np.int64)
    target = target[valid].astype(np.int64)
    predicted_areas = np.bincount(predicted, minlength=1)
    target_areas = np.bincount(target, minlength=1)
    is_shared = (predicted > 0) & (target > 0)
    pairs, intersections = np.unique(predicted[is_shared] * len(target_areas) + target[is_shared], return_counts=True)
    area_sums = predicted_areas[pairs // len(target_areas)] + target_areas[pairs % len(target_areas)]
    match_count = (3 * intersections > area_sums).sum()
    predicted_count = np.count_nonzero(predicted_areas[1:])
    return np.array([match_count, predicted_count, match_count, np.count_nonzero(target_areas[1:])])


def compute_footprint_statistics(
    predicted: np.ndarray, target: np.ndarray, valid: np.ndarray, polygons: np.ndarray | None
) -> np.ndarray:
    """Return the pixel, boundary and instance counts of numbered buildings, and the vertex and polygon counts."""
    shapes = np.empty(0, object) if polygons is None else polygons
    vertex_counts = shapely.get_num_coordinates(shapes) - 1 - shapely.get_num_interior_rings(shapes)
    pixels = count_pixels(predicted > 0, target > 0, valid)
    lines = count_line_matches(find_boundary(predicted > 0, valid), find_boundary(target > 0, valid), valid)
    instances = count_instance_matches(predicted, target, valid)
    return np.array([*pixels, *lines, *instances, vertex_counts.sum(), len(shapes)])


def compute_edge_metrics(totals: np.ndarray) -> dict[str, np.ndarray]:
    """Return "edge_f1", [draws], from summed line counts, [draws, 4]."""
    return {"edge_f1": compute_f1(totals.T)}


def compute_footprint_metrics(totals: np.ndarray) -> dict[str, np.ndarray]:
    """Return each metric, [draws], from summed statistics, [draws, values]. All but "vertices" are in per cent."""
    (tn, fn, fp, tp), lines, instances, (vertex_count, polygon_count) = np.split(totals.T, [4, 8, 12])
    return {
        "iou": 100 * divide_or_nan(tp, tp + fp + fn),
        "f1": 100 * divide_or_nan(2 * tp, 2 * tp + fp + fn),
        "precision": 100 * divide_or_nan(tp, tp + fp),
        "recall": 100 * divide_or_nan(tp, tp + fn),
        "accuracy": 100 * divide_or_nan(tp + tn, tn + fn + fp + tp),
        "boundary_f1": compute_f1(lines),
        "building_f1": compute_f1(instances),
        "vertices": divide_or_nan(vertex_count, polygon_count),
    }
