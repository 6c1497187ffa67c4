"""Chooses the validation scenes of a set that has no validation split, away from the training scenes."""

import itertools
from collections.abc import Collection
from dataclasses import replace

import numpy as np
from scipy import sparse

from dem_jax.data.overlap import compute_geographic_outline, compute_intersection, find_nearby_pairs, has_map_position
from dem_jax.data.sources import SceneSource, Splits
from dem_jax.errors import InputError
from dem_jax.windows import Window

_MIN_UNIT_COUNT = 5  # regions or tiles that are needed to hold out a whole one
_HOLD_OUT_PERIOD = 8  # one region or tile in this many is held out
_NEIGHBOR_MARGIN = 0.1  # the largest gap between neighbouring tiles, as a fraction of their size
_TRAIN_STRIP_FRACTION = 0.8


def _create_adjacency_matrix(count: int, pairs: np.ndarray) -> sparse.csr_array:
    return sparse.csr_array((np.ones(pairs.shape[1], bool), tuple(pairs)), (count, count))


def _find_neighbors(sources: list[SceneSource]) -> sparse.csr_array:
    """Return the symmetric adjacency matrix of the georeferenced scenes that touch or overlap."""
    indices = np.flatnonzero([source.is_georeferenced and source.grid.is_georeferenced for source in sources])
    pairs = np.zeros((2, 0), int)
    if indices.size:
        pairs = indices[find_nearby_pairs([sources[index].grid for index in indices], _NEIGHBOR_MARGIN)]
    adjacency = _create_adjacency_matrix(len(sources), pairs)
    return adjacency + adjacency.T


def _cut_strips(source: SceneSource) -> dict[str, SceneSource]:
    """Return the first four fifths of a scene's rows under "train", and the rest under "val"."""
    height, width = source.area.shape
    cut_row = int(_TRAIN_STRIP_FRACTION * height) // 8 * 8
    return {
        "train": replace(source, area=Window(0, 0, cut_row, width)),
        "val": replace(source, area=Window(cut_row, 0, height - cut_row, width)),
    }


def _restore_splits(sources: list[SceneSource], previous_labels: Collection[str]) -> Splits:
    splits: Splits = {"train": [], "val": []}
    for split, members in splits.items():
        for source in sources:
            candidates = {scene.area: scene for scene in (source, _cut_strips(source)[split])}
            members += [scene for scene in candidates.values() if scene.get_label(split) in previous_labels]
    return splits


def _compute_centers(sources: list[SceneSource]) -> np.ndarray:
    """Return the centre of each scene, [N, 2], in map units if the scenes share a CRS, and otherwise in degrees."""
    grids = [source.grid for source in sources]
    outlines = [None] * len(grids)
    if len({str(grid.crs) for grid in grids}) > 1:
        outlines = [compute_geographic_outline(grid) for grid in grids]
    bounds = [(outline or grid).bounds for grid, outline in zip(grids, outlines, strict=True)]
    return np.reshape(bounds, (-1, 2, 2)).mean(1)


def _select_whole_scenes(sources: list[SceneSource]) -> Splits | None:
    """Return splits of whole scenes, or None if the set has too few that are not neighbours."""
    count = len(sources)
    neighbors = _find_neighbors(sources)
    _, first_indices, name_ids = np.unique([scene.region for scene in sources], return_index=True, return_inverse=True)
    same_region = _create_adjacency_matrix(count, np.array([np.arange(count), first_indices[name_ids]]))
    region_count, region_ids = sparse.csgraph.connected_components(neighbors + same_region, directed=False)
    if region_count >= _MIN_UNIT_COUNT:
        is_validation = region_ids % _HOLD_OUT_PERIOD == _MIN_UNIT_COUNT - 1
    elif 1 < region_count < count:
        is_validation = region_ids == np.bincount(region_ids).argmin()
    elif count >= _MIN_UNIT_COUNT:  # one region: hold out a corner, and leave its neighbours unused
        centers = _compute_centers(sources)
        distances = np.abs(centers - centers[centers.sum(1).argmax()]).max(1)
        is_validation = np.zeros(count, bool)
        is_validation[distances.argsort(kind="stable")[: max(1, count // _HOLD_OUT_PERIOD)]] = True
    else:
        return None
    is_training = ~(is_validation | neighbors @ is_validation)
    if is_training.sum() < is_validation.sum():
        return None
    return {
        "train": list(itertools.compress(sources, is_training)),
        "val": list(itertools.compress(sources, is_validation)),
    }


def _remove_overlapping_strips(splits: Splits) -> list[SceneSource]:
    """Return the validation strips that overlap no training strip of another scene."""
    strips = [*splits["val"], *splits["train"]]
    grids = [strip.grid.get_subgrid(strip.area) for strip in strips]
    is_located = [strip.is_georeferenced and has_map_position(strip.grid) for strip in strips]
    validation_count = len(splits["val"])
    overlapping_indices = {
        first
        for first, second in find_nearby_pairs(grids).T
        if first < validation_count <= second
        and is_located[first]
        and is_located[second]
        and compute_intersection(grids[first], grids[second]).area
    }
    return [strip for index, strip in enumerate(splits["val"]) if index not in overlapping_indices]


def hold_out_validation(
    sources: list[SceneSource], previous_labels: Collection[str], allow_overlap: bool = False
) -> Splits:
    """Divide `sources` into "train" and "val", by region.

    The splits that `previous_labels` describe are kept if they name the same scenes.
    """
    previous_splits = _restore_splits(sources, previous_labels)
    previous_names = {source.name for members in previous_splits.values() for source in members}
    if previous_names == {source.name for source in sources}:
        return previous_splits
    splits = _select_whole_scenes(sources)
    if splits:
        return splits
    splits = {split: [_cut_strips(source)[split] for source in sources] for split in ("train", "val")}
    for strip in splits["train"]:
        if strip.area.is_empty:
            raise InputError(f"{strip.name} is too small to train on: it has {strip.grid.shape[0]} rows")
    if not allow_overlap:
        splits["val"] = _remove_overlapping_strips(splits)
    if not splits["val"]:
        raise InputError(
            f"every validation strip of {sources[0].name} and its neighbours overlaps training data; add a val/ "
            "directory, or accept this with data.allow_split_overlap=true"
        )
    return splits
