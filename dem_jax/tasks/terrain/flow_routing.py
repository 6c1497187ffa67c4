"""D8 flow accumulation, with depressions breached at their lowest pass.

Depressions are connected along the minimum spanning tree of the graph of basins, as in Cordonnier, Bovy and Braun
(2019), "A versatile, linear complexity algorithm for flow routing in topographies with depressions".
"""

import itertools
import math

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

_NEIGHBOR_OFFSETS = [offset for offset in itertools.product((-1, 0, 1), repeat=2) if any(offset)]


def _find_receivers(padded: np.ndarray, cell_size: tuple[float, float]) -> np.ndarray:
    """Return the flat index of each cell's steepest downhill neighbour, or its own. Voids drain to cell 0."""
    row_count, column_count = padded.shape
    heights = padded.ravel()
    interior = slice(column_count + 1, heights.size - column_count - 1)
    max_slopes = np.zeros_like(heights[interior])
    steps = np.zeros(max_slopes.shape, np.int32)
    for row_offset, column_offset in _NEIGHBOR_OFFSETS:
        step = row_offset * column_count + column_offset
        distance = math.hypot(row_offset * cell_size[0], column_offset * cell_size[1])
        slopes = (heights[interior] - heights[interior.start + step : interior.stop + step]) / distance
        steps[slopes > max_slopes] = step
        np.fmax(max_slopes, slopes, out=max_slopes)
    receivers = np.arange(row_count * column_count)
    receivers[interior] += steps
    receivers[np.isnan(heights)] = 0
    return receivers


def _label_basins(receivers: np.ndarray) -> np.ndarray:
    """Return the number, from 0, of the sink that each cell drains to."""
    sinks = receivers
    while not np.array_equal(sinks[sinks], sinks):
        sinks = sinks[sinks]
    return (np.cumsum(receivers == np.arange(len(receivers))) - 1)[sinks]


def _find_spillways(padded: np.ndarray, basins: np.ndarray) -> np.ndarray:
    """Return the pairs of adjacent cells, [2, basins - 1], that connect all basins over the lowest passes."""
    column_count = padded.shape[1]
    boundaries = []
    for step in (1, column_count - 1, column_count, column_count + 1):
        cells = np.flatnonzero(basins[:-step] != basins[step:])
        boundaries.append([cells, cells + step])
    pairs = np.hstack(boundaries)
    pairs = pairs[:, np.argsort(np.fmax(*padded.ravel()[pairs]), kind="stable")]
    basin_count = basins.max() + 1
    first_basins, second_basins = basins[pairs]
    lower_basins = np.minimum(first_basins, second_basins)
    upper_basins = np.maximum(first_basins, second_basins)
    ranks = np.unique(lower_basins * basin_count + upper_basins, return_index=True)[1]
    # An edge's weight is its rank by height plus 1, which is not zero and identifies its pair of cells in the tree.
    graph = sparse.csr_array((ranks + 1.0, (lower_basins[ranks], upper_basins[ranks])), (basin_count, basin_count))
    return pairs[:, csgraph.minimum_spanning_tree(graph).data.astype(int) - 1]


def compute_flow_accumulation(heights: np.ndarray, cell_size: tuple[float, float]) -> np.ndarray:
    """Count the cells that drain through each cell, itself included. Flow leaves at the edges and into voids.

    Args:
        heights: Array of shape [H, W], with NaN in voids.
        cell_size: The height and width of a cell.

    Returns:
        Array of shape [H, W], with 0 in voids.
    """
    padded = np.pad(heights, 1, constant_values=np.nan)
    cell_count = padded.size
    receivers = _find_receivers(padded, cell_size)
    spillways = _find_spillways(padded, _label_basins(receivers))
    edges = np.hstack([[np.arange(cell_count), receivers], spillways])
    tree = sparse.csr_array((np.ones(edges.shape[1]), tuple(edges)), (cell_count, cell_count))
    # Rooting the tree at cell 0 reverses the flow between each depression's sink and its spillway.
    downstream = csgraph.breadth_first_order(tree, 0, directed=False)[1].astype(int)
    downstream[0] = 0
    accumulation = 1.0 * ~np.isnan(padded.ravel())
    while downstream.any():  # pointer doubling: after k passes, a cell has counted those under 2**k steps upstream
        accumulation += np.bincount(downstream, accumulation, cell_count)
        downstream = downstream[downstream]
    return np.where(np.isnan(heights), 0, accumulation.reshape(padded.shape)[1:-1, 1:-1])
