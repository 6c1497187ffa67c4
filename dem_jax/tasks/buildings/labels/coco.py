"""Reads polygon annotations in the COCO format, whose coordinates are pixels of each image."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import shapely

from dem_jax.errors import InputError
from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.geo.readers.json_files import read_json
from dem_jax.geo.readers.vector import Features, extract_polygons

type ImageId = int | str


@contextlib.contextmanager
def _report_malformed(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, OverflowError, AttributeError) as error:
        raise InputError(f"{path} is not a valid COCO file ({type(error).__name__}: {error})") from None


def _count_common_parts(first: Sequence[str], second: Sequence[str]) -> int:
    """Return the length of the common prefix."""
    return sum(itertools.takewhile(bool, map(str.__eq__, first, second)))


def match_images(image_paths: Sequence[Path], coco_paths: Sequence[Path]) -> dict[Path, tuple[Path, ImageId]]:
    """Return the COCO file and the image id of each image that one of `coco_paths` names.

    Of several entries with one file name, that with the most matching directories wins.
    """
    entries = collections.defaultdict(list)
    for coco_path in coco_paths:
        with _report_malformed(coco_path):
            for image in read_json(coco_path)["images"]:
                file_name = PurePosixPath(image["file_name"].replace("\\", "/").lower())
                entries[file_name.stem].append((coco_path, image["id"], file_name.parent.parts[::-1]))
    matches: dict[Path, tuple[Path, ImageId]] = {}
    for path in image_paths:
        directories = [part.lower() for part in reversed(path.parent.parts)]
        ranked = collections.defaultdict(list)
        for coco_path, image_id, entry_directories in entries.get(path.stem.lower(), ()):
            rank = _count_common_parts(path.parts, coco_path.parts), _count_common_parts(directories, entry_directories)
            ranked[rank].append((coco_path, image_id))
        if not ranked:
            continue
        best, *others = ranked[max(ranked)]
        if others:
            raise InputError(f"{best[0]} and {others[0][0]} both have an entry for {path}; remove one")
        matches[path] = best
    for (coco_path, image_id), count in collections.Counter(matches.values()).items():
        if count > 1:
            raise InputError(f"the image {image_id} of {coco_path} matches {count} files; add their directories to it")
    return matches


@functools.lru_cache(2)
def _index_annotations(path: Path, mtime_ns: int) -> dict[ImageId, tuple[Any, list[Any]]]:
    content = read_json(path)
    index: dict[ImageId, tuple[Any, list[Any]]] = {image["id"]: (image, []) for image in content["images"]}
    for annotation in content["annotations"]:
        index[annotation["image_id"]][1].append(annotation)
    return index


def read_features(path: Path, image_id: ImageId, grid: Grid) -> Features:
    """Return the annotations of one image in the map coordinates of `grid`, with the field "category"."""
    with _report_malformed(path):
        image, annotations = _index_annotations(path, path.stat().st_mtime_ns)[image_id]
        shape = tuple(int(image.get(key, length)) for key, length in zip(("height", "width"), grid.shape, strict=True))
        if shape != grid.shape:
            raise InputError(f"{path} gives {image['file_name']} the shape {shape}, but it has {grid.shape}")
        category_names = {category["id"]: category["name"] for category in read_json(path).get("categories", ())}
        geometries = []
        categories = []
        for annotation in annotations:
            rings = annotation.get("segmentation")
            if not rings or not isinstance(rings, list):
                raise InputError(
                    f"the COCO annotation {annotation.get('id')} of {path} is a box or a run-length encoding; "
                    "export the labels as polygons or as masks"
                )
            coordinates = [np.array(ring, float).reshape(-1, 2) for ring in rings]
            if not all(np.isfinite(ring).all() for ring in coordinates):
                raise ValueError("a coordinate is not a number")
            parts = [shapely.Polygon(grid.to_map(ring[:, 1], ring[:, 0]).T) for ring in coordinates]
            geometries.append(shapely.GeometryCollection(parts))
            categories.append(category_names.get(annotation.get("category_id"), annotation.get("category_id")))
    polygons, indices = extract_polygons(np.array(geometries, object))
    return Features(polygons, {"category": np.array(categories, object)[indices]})
