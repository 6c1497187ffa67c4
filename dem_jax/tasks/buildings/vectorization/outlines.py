"""Traces raw outlines from the probabilities of one window, and merges outlines across window borders."""

from dataclasses import dataclass

import numpy as np
import shapely
from rasterio import features
from rasterio.transform import Affine
from scipy import ndimage, sparse
from skimage import segmentation

from dem_jax.geo import gdal
from dem_jax.geo.resampling import kernels
from dem_jax.tasks.buildings.labels.edges import find_region_borders
from dem_jax.tasks.buildings.prediction import WINDOW_MARGIN, WindowPrediction
from dem_jax.windows import Window

_UPSAMPLING_FACTOR = 2  # Outlines are traced on a grid this many times finer than the network's.
_MIN_CORE_PIXELS = 30  # A smaller core is not split from its component.


@dataclass(frozen=True)
class Outline:
    """A traced polygon and the values of the N upsampled pixels inside it.

    Attributes:
        polygon: In pixels of the network's grid.
        probabilities: [N], of a building.
        heights: [N], in metres above the ground, with NaN where unknown.
    """

    polygon: shapely.Polygon
    probabilities: np.ndarray
    heights: np.ndarray


def _find_party_walls(mask: np.ndarray, edge_probability: np.ndarray, split_at: float) -> np.ndarray:
    """Return the watershed lines of each component of `mask` that the predicted edges divide into several cores."""
    components, _ = ndimage.label(mask)
    cores, core_count = ndimage.label(mask & (edge_probability < split_at))
    is_large_core = np.bincount(cores.ravel()) >= _MIN_CORE_PIXELS * _UPSAMPLING_FACTOR**2
    is_large_core[0] = False
    core_components = np.zeros(core_count + 1, int)
    core_components[cores] = components
    walls = np.zeros_like(mask)
    boxes = ndimage.find_objects(components)
    for component in np.flatnonzero(np.bincount(core_components[is_large_core]) > 1):
        box = boxes[component - 1]
        is_inside = components[box] == component
        markers = cores[box] * (is_large_core[cores[box]] & is_inside)
        walls[box] |= find_region_borders(segmentation.watershed(edge_probability[box], markers, mask=is_inside))
    return walls


def trace_outlines(
    prediction: WindowPrediction, window: Window, threshold: float
) -> tuple[list[Outline], list[Outline]]:
    """Polygonize the pixels of `window` whose building probability exceeds `threshold`.

    Returns:
        The outlines that lie entirely inside `window`, and those that touch its border.
    """
    factor = _UPSAMPLING_FACTOR
    weights = [
        kernels.build_cubic_matrix((np.arange(size * factor) + 0.5) / factor, size)
        for size in prediction.building.shape
    ]
    probability = kernels.resample_separable(np.nan_to_num(prediction.building), *weights)
    edge_probability = kernels.resample_separable(np.nan_to_num(prediction.edge), *weights)
    mask = probability > threshold
    mask &= ~_find_party_walls(mask, edge_probability, prediction.split_at)

    interior = window.scale_by(factor).to_slices(window.add_margin(WINDOW_MARGIN).scale_by(factor))
    mask = mask[interior]
    probability = probability[interior]
    heights = (
        prediction.height[WINDOW_MARGIN:-WINDOW_MARGIN, WINDOW_MARGIN:-WINDOW_MARGIN]
        .repeat(factor, 0)
        .repeat(factor, 1)
    )
    components, _ = ndimage.label(mask)
    boxes = ndimage.find_objects(components)
    transform = Affine(1 / factor, 0, window.col, 0, 1 / factor, window.row)
    with (
        gdal.suppress_georeferencing_warning()
    ):  # serializes threads, because rasterio modifies the warning filters here
        shapes = list(features.shapes(components, mask, transform=transform))

    complete_outlines: list[Outline] = []
    partial_outlines: list[Outline] = []
    for shape, component in shapes:
        box = boxes[int(component) - 1]
        is_inside = components[box] == component
        shell, *holes = map(np.array, shape["coordinates"])
        outline = Outline(shapely.Polygon(shell, holes), probability[box][is_inside], heights[box][is_inside])
        touches_border = any(span.start == 0 or span.stop == size for span, size in zip(box, mask.shape, strict=True))
        (partial_outlines if touches_border else complete_outlines).append(outline)
    return complete_outlines, partial_outlines


def merge_outlines(outlines: list[Outline]) -> list[Outline]:
    """Return the union of each group of `outlines` that are connected by shared line segments."""
    polygons = np.array([outline.polygon for outline in outlines], object)
    first, second = shapely.STRtree(polygons).query(polygons, "touches")
    shares_segment = shapely.relate_pattern(polygons[first], polygons[second], "****1****")
    pairs = first[shares_segment], second[shares_segment]
    graph = sparse.coo_array((np.ones(shares_segment.sum()), pairs), (len(outlines),) * 2)
    group_count, group_ids = sparse.csgraph.connected_components(graph, directed=False)
    groups = [[outlines[index] for index in np.flatnonzero(group_ids == group_id)] for group_id in range(group_count)]
    return [
        Outline(
            shapely.union_all([outline.polygon for outline in group]),
            np.concatenate([outline.probabilities for outline in group]),
            np.concatenate([outline.heights for outline in group]),
        )
        for group in groups
    ]
