"""Writes and lists small data sets."""

import json

import numpy as np
import pyogrio
import shapely
from helpers import NORTH, WEST, generate_dem, write_raster
from rasterio.transform import Affine

import dem_jax
from dem_jax.config.buildings import BuildingData
from dem_jax.tasks import registry
from dem_jax.tasks.buildings.layout import find_examples
from dem_jax.windows import get_full_window

NOT_GEOREFERENCED = {"crs": None, "transform": None}
MASK = np.zeros((40, 40), "uint8")
MASK[10:20, 5:15] = MASK[10:20, 25:35] = 1
BOXES = [shapely.box(WEST + x, NORTH - 20, WEST + x + 10, NORTH - 10) for x in (5, 25)]
GREY_IMAGE = np.full((40, 40, 3), 99, "uint8")


def write_tile(path, column=0, row=0, values=None, cell_size=1, **options):
    """Write a raster whose origin is `column` and `row` metres from that of `helpers.write`."""
    transform = Affine(cell_size, 0, WEST + column, 0, -cell_size, NORTH - row)
    return write_raster(path, generate_dem((16, 16)) if values is None else values, transform=transform, **options)


def write_polygons(path, shapes=BOXES, geometry_type="Polygon", fields=None, crs="EPSG:32632", **options):
    columns = [np.array(values, object if isinstance(values[0], str) else None) for values in (fields or {}).values()]
    path.parent.mkdir(parents=True, exist_ok=True)
    pyogrio.raw.write(
        path, shapely.to_wkb(shapes), columns, list(fields or {}), geometry_type=geometry_type, crs=crs, **options
    )
    return path


def write_coco(path, file_names, categories=("building", "building")):
    """Write the two squares of MASK as the annotations of each image."""
    images = [{"id": index, "file_name": name, "width": 40, "height": 40} for index, name in enumerate(file_names)]
    annotations = [
        {"image_id": image["id"], "category_id": category, "segmentation": [[x, 10, x + 10, 10, x + 10, 20, x, 20]]}
        for image in images
        for category, x in enumerate((5, 25))
    ]
    category_list = [{"id": index, "name": name} for index, name in enumerate(categories)]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": category_list}))
    return path


def list_splits(directory, config="dsrfb_small", settings=(), previous_labels=()):
    """Return the scenes that `train` would cache."""
    loaded_config = dem_jax.load_config(config, settings)
    spec = registry.get_task(loaded_config.task).get_dataset_spec(loaded_config)
    return spec.list_splits(directory, previous_labels)


def list_scene_names(directory, config="dsrfb_small", settings=(), previous_labels=()):
    splits = list_splits(directory, config, settings, previous_labels)
    return {split: [source.name for source in sources] for split, sources in splits.items()}


def read_labels(directory, index=0, **settings):
    """Return the labels of one image of a split."""
    example = find_examples(directory, BuildingData(**settings))[index]
    return example.labels.create_reader(example.grid, example.grid)(get_full_window(example.grid.shape))
