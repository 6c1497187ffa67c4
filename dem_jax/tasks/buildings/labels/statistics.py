"""The label codes and the class balance of a split, for `inspect`."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.tasks.buildings.labels import masks
from dem_jax.tasks.buildings.labels.edges import OTHER, UNLABELLED
from dem_jax.tasks.buildings.labels.reader import LabelSource
from dem_jax.windows import get_full_window, subdivide_window

_BLOCK_SHAPE = (2048, 2048)


def _describe_codes(source: LabelSource) -> dict[str, str]:
    """Return the class of each code in a mask, or a description of a vector file's polygons."""
    if not source.codes:
        label_filter = source.data.label_filter
        return {"polygons" if label_filter in (None, "none") else f"polygons with {label_filter}": "building"}
    classes = {}
    prefix = {"codes": "", "one_hot": "one-hot band ", "lossy": "thresholded ", "named_band": "building band "}
    summary = masks.summarize_mask(source.path)
    for code in summary.counts:
        name = f"#{int(code) - masks.COLOUR_OFFSET:06x}" if code >= masks.COLOUR_OFFSET else f"{code:g}"
        meaning = "unlabelled" if code in source.codes.unlabelled_codes else "background"
        classes[prefix[source.codes.encoding] + name] = "building" if code in source.codes.building_codes else meaning
    if summary.has_nodata and summary.nodata not in source.codes.building_codes:
        classes["nodata"] = "unlabelled"
    return classes


def summarize_labels(sources: Sequence[LabelSource], grids: Sequence[Grid]) -> dict[str, Any]:
    """Read the labels of each image on its grid.

    Returns:
        The class of each code under "label_codes", and each class's per cent of the pixels under "class_balance".
    """
    label_codes: dict[str, str] = {}
    for source in dict.fromkeys(sources):
        label_codes |= _describe_codes(source)
    counts: collections.Counter[str] = collections.Counter(building=0, background=0, unlabelled=0)
    for source, grid in zip(sources, grids, strict=True):
        read_labels = source.create_reader(grid, grid)
        for window in subdivide_window(get_full_window(grid.shape), _BLOCK_SHAPE):
            labels = read_labels(window)
            counts["background"] += int(np.count_nonzero(labels == OTHER))
            counts["unlabelled"] += int(np.count_nonzero(labels == UNLABELLED))
            counts["building"] += int(np.count_nonzero((labels != OTHER) & (labels != UNLABELLED)))
    class_balance = {name: 100 * count / counts.total() for name, count in counts.items()}
    return {"label_codes": label_codes, "class_balance": class_balance}
