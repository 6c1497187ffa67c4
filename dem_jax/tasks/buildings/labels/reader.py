"""Reads building labels from masks, polygon files and COCO files onto any grid, in the codes of `edges`."""

import collections
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import shapely
from rasterio.crs import CRS
from scipy import ndimage

from dem_jax.config.buildings import BuildingData
from dem_jax.errors import InputError
from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.geo.readers import vector
from dem_jax.geo.readers.file_listing import VECTOR_SUFFIXES
from dem_jax.geo.readers.raster import Raster
from dem_jax.geo.resampling.warp import Regridder
from dem_jax.tasks.buildings.labels import class_fields, coco, mask_codes, masks
from dem_jax.tasks.buildings.labels.edges import BUILDING, OTHER, UNLABELLED, WALL, find_region_borders
from dem_jax.windows import Window, get_full_window


# One file may label every image, and another hold a program's predictions for all of them.
@functools.lru_cache(4)
def _read_features_cached(path: Path, mtime_ns: int, crs: CRS | None) -> vector.Features:
    return vector.read_features(path, crs)


@functools.lru_cache(4)
def _build_tree_cached(path: Path, mtime_ns: int, crs: CRS | None, label_filter: str | None) -> shapely.STRtree:
    features = _read_features_cached(path, mtime_ns, crs)
    return shapely.STRtree(class_fields.apply_label_filter(features, label_filter, path))


@dataclass(frozen=True)
class LabelSource:
    """The labels of one image.

    Attributes:
        data: Gives the label codes and `label_filter`.
        codes: For a mask, how it is read. `resolve_labels` sets it.
        coco_image_id: For a COCO file, the id of the image.
    """

    path: Path
    data: BuildingData
    codes: mask_codes.MaskCodes | None = None
    coco_image_id: coco.ImageId | None = None

    @property
    def is_vector(self) -> bool:
        return self.path.suffix.lower() in VECTOR_SUFFIXES

    def list_dependencies(self) -> list[Path]:
        """Return every file that is read, such as a Shapefile's CRS and a GeoPackage's write-ahead log."""
        if not self.is_vector:
            return Raster(self.path).list_files()
        paths = [self.path, self.path.with_suffix(".prj"), Path(f"{self.path}-wal")]
        if self.data.label_filter:
            paths.append(self.path.with_suffix(".dbf"))
        return list(filter(Path.exists, paths))

    def read_features(self, image: Grid) -> vector.Features:
        """Return the polygons of every class, in the coordinates of `image`."""
        if self.coco_image_id is not None:
            return coco.read_features(self.path, self.coco_image_id, image)
        return _read_features_cached(self.path, self.path.stat().st_mtime_ns, image.crs)

    def build_tree(self, image: Grid) -> shapely.STRtree:
        """Return a spatial index of the building polygons, in the coordinates of `image`."""
        if self.coco_image_id is not None:
            features = self.read_features(image)
            return shapely.STRtree(class_fields.apply_label_filter(features, self.data.label_filter, self.path))
        return _build_tree_cached(self.path, self.path.stat().st_mtime_ns, image.crs, self.data.label_filter)

    def query_polygons(self, image: Grid) -> np.ndarray:
        """Return the building polygons whose bounds meet those of `image`."""
        tree = self.build_tree(image)
        return tree.geometries[tree.query(shapely.box(*image.bounds))]

    def locate_mask(self, mask: Grid, image: Grid) -> Grid:
        """Return the grid on which a mask lies. If it or its image is not georeferenced, that is the image's."""
        if not (mask.is_georeferenced and image.is_georeferenced):
            if mask.shape != image.shape:
                raise InputError(
                    f"{self.path} and its image are not both georeferenced, and have the shapes {mask.shape} and "
                    f"{image.shape}"
                )
            return image
        if bool(mask.crs) != bool(image.crs):
            raise InputError(f"only one of {self.path} and its image has a CRS; assign it to the other")
        if not mask.overlaps_with(image):
            raise InputError(f"{self.path} does not overlap its image")
        return mask

    def create_reader(self, image: Grid, grid: Grid) -> Callable[[Window], np.ndarray]:
        """Return a function that gives the uint8 labels, [H, W], of a window of `grid`. `image` is the image's grid."""
        if self.is_vector:
            tree = self.build_tree(image)

            def rasterize_window(window: Window) -> np.ndarray:
                regions = vector.rasterize_polygons(tree, grid.get_subgrid(window.add_margin(1)))
                return np.where(find_region_borders(regions), WALL, regions > 0).astype(np.uint8)[1:-1, 1:-1]

            return rasterize_window
        assert self.codes
        raster = Raster(self.path)
        regridder = Regridder(self.locate_mask(raster.grid, image), grid)
        read_fractions = functools.partial(mask_codes.read_building_fractions, raster, self.codes)

        def read_window(window: Window) -> np.ndarray:
            fractions = regridder.resample_window(read_fractions, window)
            labels = np.where(fractions > 0.5, BUILDING, OTHER)
            return np.where(np.isnan(fractions), UNLABELLED, labels).astype(np.uint8)

        return read_window

    def read_instances(self, image: Grid) -> np.ndarray:
        """Return, for each cell of `image`, the number of its polygon or of its connected mask region, or else 0."""
        if self.is_vector:
            return vector.rasterize_polygons(self.build_tree(image), image)
        return ndimage.label(self.create_reader(image, image)(get_full_window(image.shape)) == BUILDING)[0]


def check_polygon_sources(sources: Sequence[LabelSource], grids: Sequence[Grid]) -> int:
    """Check the vector files of one set for overlap with their images, and for other classes than buildings.

    Returns:
        The number of building polygons, in which a file that serves several images counts once.
    """
    images = collections.defaultdict(list)
    for source, grid in zip(sources, grids, strict=True):
        if source.is_vector:
            images[source].append(grid)
    summary = class_fields.ClassFieldSummary()
    polygon_count = 0
    for source, image_grids in images.items():
        if not source.data.label_filter:
            summary.add_features(source.read_features(image_grids[0]), source.path)
        count = len(source.build_tree(image_grids[0]))
        if count and not any(len(source.query_polygons(grid)) for grid in image_grids):
            raise InputError(f"no polygon of {source.path} overlaps its image; check the coordinate systems")
        polygon_count += count
    summary.check_single_class()
    return polygon_count


def check_shared_masks(sources: Sequence[LabelSource]) -> None:
    """Raise InputError if a mask that is not georeferenced serves several images."""
    for path, count in collections.Counter(source.path for source in sources if not source.is_vector).items():
        if count > 1 and not Raster(path).grid.is_georeferenced:
            raise InputError(f"{path} is not georeferenced, so it cannot label {count} images; name it after its image")


def resolve_labels(sources: Sequence[LabelSource], grids: Sequence[Grid]) -> list[LabelSource]:
    """Check the labels of one set against the grids of their images, and return them with the masks' codes."""
    check_shared_masks(sources)
    polygon_count = check_polygon_sources(sources, grids)
    for source in sources:
        if source.is_vector and source.data.label_filter not in (None, "none") and not polygon_count:
            raise InputError(
                f"label_filter {source.data.label_filter} selects no polygon, in {source.path} or elsewhere"
            )
    mask_paths: dict[BuildingData, dict[Path, None]] = collections.defaultdict(dict)  # ordered sets
    for source in sources:
        if not source.is_vector:
            mask_paths[source.data][source.path] = None
    codes: dict[Path, mask_codes.MaskCodes] = {}
    for data, paths in mask_paths.items():
        summaries = list(map(masks.summarize_mask, paths))
        codes.update(zip(paths, mask_codes.resolve_label_codes(summaries, data), strict=True))
    return [replace(source, codes=codes.get(source.path)) for source in sources]
