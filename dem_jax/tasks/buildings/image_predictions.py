"""The prediction of a model, or of another program, for a labelled image, on that image's grid."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
from scipy import ndimage

from dem_jax.config.buildings import BuildingsConfig
from dem_jax.data.directory_names import DataFile
from dem_jax.data.listing import scan_directory
from dem_jax.errors import InputError
from dem_jax.geo.georeferencing.grid import Grid
from dem_jax.geo.readers import vector
from dem_jax.geo.resampling.warp import Regridder
from dem_jax.geo.writers.geotiff import save_array
from dem_jax.serialization.model_file import Model
from dem_jax.tasks.buildings.dataset import Example
from dem_jax.tasks.buildings.labels import class_fields, mask_codes, masks, reader
from dem_jax.tasks.buildings.labels.reader import LabelSource
from dem_jax.tasks.buildings.layout import match_or_share, select_label_files
from dem_jax.tasks.buildings.prediction import WINDOW_MARGIN, BuildingPredictor, WindowPrediction
from dem_jax.tasks.buildings.scene import Scene
from dem_jax.tasks.buildings.vectorization.scene_polygons import find_buildings
from dem_jax.windows import Window, crop_array, get_full_window


class ImagePrediction(NamedTuple):
    """A prediction on an image's grid.

    Attributes:
        instances: Under "mask" and "polygons", each cell's building number, or 0. An edge model has neither.
        edge_probability: Of shape [H, W], if edges are predicted.
    """

    instances: dict[str, np.ndarray]
    polygons: np.ndarray | None = None
    edge_probability: np.ndarray | None = None


def predict_image(model: Model, example: Example, grid: Grid) -> ImagePrediction:
    """Run the predictor and the vectorization of `footprints`, and record the probabilities on the way."""
    config = model.config
    assert isinstance(config, BuildingsConfig)
    if config.needs_heights and not example.dsm_path:
        raise InputError(f"the model was trained only with heights, but {example.image_path} has no file in dsm/")
    scene = Scene(*example.open_rasters(), config.data)
    predictor = BuildingPredictor(scene, model)
    probabilities = np.full((*scene.grid.shape, 2), np.nan, np.float32)

    def predict_window(window: Window) -> WindowPrediction | None:
        prediction = predictor(window)
        if prediction:
            layers = np.stack([prediction.building, prediction.edge], -1)
            probabilities[window.to_slices(get_full_window(scene.grid.shape))] = layers[
                WINDOW_MARGIN:-WINDOW_MARGIN, WINDOW_MARGIN:-WINDOW_MARGIN
            ]
        return prediction

    polygons = find_buildings(predict_window, predictor.list_windows(), scene.grid, scene.image_pixel_size_m).polygons
    resampled = Regridder(scene.grid, grid).resample_window(
        functools.partial(crop_array, probabilities), get_full_window(grid.shape)
    )
    if config.finds == "edges":
        return ImagePrediction({}, edge_probability=resampled[..., 0])
    instances = {
        "mask": ndimage.label(resampled[..., 0] > 0.5)[0],
        "polygons": vector.rasterize_polygons(shapely.STRtree(polygons), grid),
    }
    return ImagePrediction(instances, polygons, resampled[..., 1] if config.predicts_edges else None)


def save_prediction(directory: Path, name: str, prediction: ImagePrediction, grid: Grid) -> None:
    """Write each scored mask as 0 and 1, in `directory/<mask, polygons or edges>/<name>.tif`."""
    layers = {method: instances > 0 for method, instances in prediction.instances.items()}
    if prediction.edge_probability is not None:
        layers["edges"] = prediction.edge_probability > 0.5
    for layer_name, mask in layers.items():
        path = directory / layer_name / f"{name}.tif"
        path.parent.mkdir(parents=True, exist_ok=True)
        save_array(path, mask.astype(np.uint8), grid, compress="deflate")


def _match_prediction_files(directory: Path, examples: Sequence[Example]) -> list[Path]:
    """Return each example's file, which is named after its image or after its label file."""
    files = select_label_files(scan_directory(directory, {})[0], {})
    paths_by_name = {file.name: file.path for file in files}
    images = {example.name: DataFile(example.image_path, example.name) for example in examples}
    matches = match_or_share(images, files, "prediction")
    paths = []
    for example in examples:
        path = matches[example.name].path if example.name in matches else paths_by_name.get(example.labels.path.stem)
        if not path:
            raise InputError(f"{example.image_path} has no file of the same name in {directory}")
        paths.append(path)
    return paths


def _create_prediction_source(path: Path, example: Example, grid: Grid) -> LabelSource:
    """The labels' filter applies to a polygon file only if that has the filter's field."""
    data = example.labels.data
    source = LabelSource(path, data)
    if not (source.is_vector and data.label_filter and data.label_filter != "none"):
        return source
    if class_fields.get_field_values(source.read_features(grid), data.label_filter.partition("=")[0]) is not None:
        return source
    return LabelSource(path, data.model_copy(update={"label_filter": None}))


def create_prediction_reader(
    directory: Path, examples: Sequence[Example]
) -> Callable[[Example, Grid], ImagePrediction]:
    """Check another program's masks or polygons, and return a function that reads those of one example."""
    grids = [example.grid for example in examples]
    paths = _match_prediction_files(directory, examples)
    sources = list(map(_create_prediction_source, paths, examples, grids))
    reader.check_shared_masks(sources)
    reader.check_polygon_sources(sources, grids)
    mask_paths = list(dict.fromkeys(source.path for source in sources if not source.is_vector))
    summaries = list(map(masks.summarize_mask, mask_paths))
    codes = dict(zip(mask_paths, mask_codes.resolve_prediction_codes(summaries, examples[0].labels.data), strict=True))
    sources_by_name = {
        example.name: LabelSource(source.path, source.data, codes.get(source.path))
        for example, source in zip(examples, sources, strict=True)
    }

    def read_prediction(example: Example, grid: Grid) -> ImagePrediction:
        source = sources_by_name[example.name]
        instances = dict.fromkeys(["mask", "polygons"], source.read_instances(grid))
        return ImagePrediction(instances, source.query_polygons(grid) if source.is_vector else None)

    return read_prediction
