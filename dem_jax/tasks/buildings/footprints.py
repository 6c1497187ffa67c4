"""`footprints`: from imagery to a layer of building polygons."""

import contextlib
import logging
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dem_jax._internal.atomic_write import open_output_transaction
from dem_jax._internal.files import StrPath, expand_path
from dem_jax._internal.imports import import_extra
from dem_jax.config.buildings import BuildingsConfig
from dem_jax.errors import InputError, OutputError
from dem_jax.geo.detection.options import SourceNodata, SourceOptions, Stretch
from dem_jax.geo.georeferencing.grid import Bounds
from dem_jax.geo.readers.data_array import RasterSource
from dem_jax.geo.readers.elevation import Elevation
from dem_jax.geo.readers.imagery import Imagery
from dem_jax.geo.writers.geotiff_profile import GeoTiffProfile, reserve_geotiff_output
from dem_jax.geo.writers.vector import reserve_polygon_file
from dem_jax.inference import change_detection, streaming
from dem_jax.inference.precision import select_precision
from dem_jax.serialization import provenance
from dem_jax.serialization.model_file import Model, Precision, list_model_files, load_model
from dem_jax.tasks.buildings import raster_outputs, resumable
from dem_jax.tasks.buildings.inputs import Inputs, open_inputs
from dem_jax.tasks.buildings.prediction import BuildingPredictor
from dem_jax.tasks.buildings.scene import Scene
from dem_jax.tasks.buildings.vectorization.scene_polygons import (
    BuildingCriteria,
    Buildings,
    find_buildings,
    stream_buildings,
)

_logger = logging.getLogger("dem_jax")


def _create_predictor(
    inputs: Inputs, model: Model, bounds: Bounds | None = None, tile: int | None = None
) -> BuildingPredictor:
    config = model.config
    assert isinstance(config, BuildingsConfig)
    if config.finds == "edges":
        raise InputError("this model finds edges, not footprints; `dem-jax eval` can score it")
    if not inputs.dsm and config.needs_heights:
        raise InputError("this model was trained only with heights, so it needs `dsm=`")
    if config.data.pixel_size and not inputs.image.grid.is_georeferenced:
        _logger.warning(f"{inputs.image.path} has no pixel size; taking it to be {config.data.pixel_size:g} m")
    return BuildingPredictor(Scene(inputs.image, inputs.dsm, config.data, bounds, inputs.dtm), model, tile)


def predict_buildings(imagery: Imagery, surface: Elevation | None, model: Model) -> Buildings:
    """Return the buildings of an image, in memory."""
    predictor = _create_predictor(Inputs(imagery, surface), model)
    return find_buildings(predictor, predictor.list_windows(), predictor.scene.grid, predictor.scene.image_pixel_size_m)


def _format_inference_tags(scene: Scene) -> dict[str, str]:
    inferences = scene.image.inferences.to_dict()
    if scene.dsm:
        inferences |= scene.dsm.inferences.to_dict("dsm_")
    if scene.dtm:
        inferences |= scene.dtm.inferences.to_dict("dtm_")
    return provenance.format_inference_tags(inferences)


def footprints(
    image: RasterSource,
    dst: StrPath | None = None,
    *,
    dsm: "RasterSource | None" = None,
    dtm: "RasterSource | None" = None,
    allow_height_mismatch: bool = False,
    bounds: Bounds | None = None,
    threshold: float = BuildingCriteria.threshold,
    min_area: float = BuildingCriteria.min_area,
    min_height: float | None = None,
    mask: StrPath | None = None,
    probability: StrPath | None = None,
    preview: StrPath | None = None,
    bands: Sequence[int] | None = None,
    src_crs: str | None = None,
    src_nodata: SourceNodata | None = None,
    dsm_nodata: SourceNodata | None = None,
    src_unit: str | None = None,
    stretch: Stretch | None = None,
    model: StrPath | Model = "buildings",
    precision: Precision = "float32",
    tile: int | None = None,
    scheduler: str | None = None,
    overwrite: bool = False,
) -> Any:
    """Outline the buildings in an image, and return their count, or with no `dst` a GeoDataFrame of them.

    Args:
        image: Any raster that GDAL reads, or a DataArray, in colour or in grey.
        dst: A `.gpkg`, in the image's CRS, or a `.geojson`, in WGS84.
        dsm: Surface heights on any grid, absolute or above the ground.
        dtm: The ground under `dsm`, on any grid. It is subtracted in place of an estimate.
        allow_height_mismatch: Accept a `dsm` and a `dtm` that appear swapped, or on different vertical datums.
        bounds: Work only on this box, given in the image's CRS as west, south, east and north.
        threshold: The probability above which a pixel is a building. A lower one finds more.
        min_area: Drop buildings of fewer square metres.
        min_height: Drop buildings that the DSM shows to be lower, in metres.
        mask: Also write the polygons as a 0/1 GeoTIFF on the image's grid.
        probability: Also write the probability of a building, from 0 to 1, as a GeoTIFF on that grid.
        preview: Also draw the outlines on the image, as a `.png`.
        bands: The numbers of the red, green and blue bands.
        src_crs: The CRS of an image, a DSM or a DTM that names none, such as `EPSG:4326`.
        src_nodata: An untagged value that marks voids in the rasters, or `"none"` if only the metadata does.
        dsm_nodata: Replaces `src_nodata` for the DSM and the DTM.
        src_unit: The unit of a DSM or a DTM whose metadata states none, such as `"m"` or `"ft"`.
        stretch: The image values that map to black and white, or `"none"` for the range of the data type.
        model: A shipped name, a model file, a run directory or a loaded model.
        precision: "float32", or the faster "tf32" or "bfloat16" of a GPU.
        tile: The tile size, in pixels of the grid that the networks run on.
        scheduler: The address of a Dask scheduler to run the tiles on. Such a run resumes.
        overwrite: Replace the outputs. A GeoPackage keeps its other layers.
    """
    criteria = BuildingCriteria(threshold, min_area, min_height)
    if min_height is not None and dsm is None:
        raise InputError("`min_height=` needs `dsm=`, which gives the heights")
    if dtm is not None and dsm is None:
        raise InputError("`dtm=` requires `dsm=`, because heights are the DSM minus the DTM")
    if allow_height_mismatch and dtm is None:
        raise InputError("allow_height_mismatch=True applies to dtm, which is not given")
    if dsm is None and (src_unit is not None or dsm_nodata is not None):
        raise InputError("`src_unit=` and `dsm_nodata=` apply to `dsm=`, which is not given")
    if preview and expand_path(preview).suffix.lower() != ".png":
        raise OutputError(f"{preview}: the preview is a PNG, so its name must end in .png")
    if scheduler and dst is None:
        raise InputError("`scheduler=` keeps its partial results beside the output, so give a destination")
    geopandas = import_extra("geopandas", "gis") if dst is None else None
    source_options = SourceOptions(src_nodata, src_unit, stretch)
    inputs = open_inputs(image, dsm, source_options, dtm=dtm, bands=bands, src_crs=src_crs, dsm_nodata=dsm_nodata)
    imagery = inputs.image
    rasters = [raster for raster in inputs if raster]
    input_paths = [path for raster in rasters for path in (Path(raster.path), *raster.list_files())]
    monitor = change_detection.monitor_data_files(input_paths)
    settings = asdict(criteria) | {"bounds": bounds, "bands": bands, "src_crs": src_crs, "tile": tile}
    settings |= asdict(source_options) | {
        "dsm_nodata": dsm_nodata,
        "allow_height_mismatch": allow_height_mismatch or None,
    }
    with (
        open_output_transaction(input_paths + list_model_files(model), overwrite=overwrite) as transaction,
        contextlib.ExitStack() as stack,
    ):
        write_polygons = None if dst is None else reserve_polygon_file(transaction, expand_path(dst), imagery.grid.crs)
        predictor = _create_predictor(inputs, select_precision(load_model(model, "buildings"), precision), bounds, tile)
        scene = predictor.scene
        if not allow_height_mismatch:
            scene.check_dtm()
        tags = provenance.format_tags(image, model, predictor.model, {"dsm": dsm, "dtm": dtm}, **settings)

        def get_tags() -> dict[str, str]:
            return tags | _format_inference_tags(scene)

        def reserve_geotiff(path: StrPath | None, file_format: GeoTiffProfile) -> Path | None:
            return (
                reserve_geotiff_output(transaction, expand_path(path), scene.output_grid, file_format) if path else None
            )

        mask_path = reserve_geotiff(mask, raster_outputs.MASK_FORMAT)
        probability_path = reserve_geotiff(probability, raster_outputs.PROBABILITY_FORMAT)
        preview_path = transaction.reserve_file(expand_path(preview)) if preview else None
        map_windows: streaming.WindowMapper = streaming.map_windows
        if scheduler and dst:
            job = {
                "tags": tags,
                "sources": list(map(change_detection.get_raster_fingerprint, rasters)),
                "chances": bool(probability),
            }
            map_windows = stack.enter_context(resumable.open_resumable_backend(scheduler, expand_path(dst), job))
        write_probability = None
        if probability_path:
            write_probability = stack.enter_context(
                raster_outputs.open_probability_writer(probability_path, scene, get_tags)
            )
        stream = stream_buildings(
            predictor,
            predictor.list_windows(),
            scene.grid,
            scene.image_pixel_size_m,
            criteria,
            write_probability,
            map_windows,
        )
        batches: Iterable[Buildings] = stack.enter_context(contextlib.closing(stream))
        if mask or preview or geopandas:  # these need every polygon at once
            buildings = Buildings.from_batches(batches)
            batches = [buildings]
        if mask_path:
            raster_outputs.write_mask(mask_path, scene, buildings.polygons, get_tags)
        if preview_path:
            raster_outputs.write_preview(preview_path, scene, buildings.polygons)
        building_count = write_polygons(batches, get_tags) if write_polygons else None
        monitor.check_unchanged()
    if not geopandas:
        return building_count
    frame = geopandas.GeoDataFrame(buildings.fields, geometry=buildings.polygons, crs=imagery.grid.crs)
    frame.attrs |= get_tags()
    return frame
