"""`upscale_file`: from a raster to a GeoTIFF, or to a mosaic that resumes."""

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dem_jax._internal.atomic_write import open_output_transaction
from dem_jax._internal.files import StrPath, expand_path
from dem_jax.config.terrain import KnownSampling
from dem_jax.errors import InputError
from dem_jax.geo.detection.options import SourceNodata, SourceOptions, SourceResolution, Stretch
from dem_jax.geo.georeferencing.grid import Bounds
from dem_jax.geo.readers.data_array import RasterSource
from dem_jax.geo.readers.raster import Raster
from dem_jax.geo.writers.geotiff import write_raster
from dem_jax.geo.writers.geotiff_profile import GeoTiffProfile, reserve_geotiff_output
from dem_jax.inference import change_detection, dask_backend, streaming
from dem_jax.inference.layer_writer import write_layers
from dem_jax.inference.mosaic import Mosaic
from dem_jax.inference.precision import select_precision
from dem_jax.inference.tiler import Stitch
from dem_jax.serialization.model_file import Model, Precision, list_model_files, load_model
from dem_jax.tasks.terrain.options import Ensemble, UpscaleOptions
from dem_jax.tasks.terrain.plan import UpscalePlan, format_output_tags, plan_raster
from dem_jax.tasks.terrain.prediction import Upscaler
from dem_jax.tasks.terrain.shaded_outputs import ShadedOutputs

# Source cells around the target that the checksum covers. It exceeds a network's radius plus a hole's size.
_CHECKSUM_MARGIN = 512


def _describe_jobs(
    upscaler: Upscaler, formats: dict[int, GeoTiffProfile], source_options: SourceOptions
) -> dict[int, dict[str, Any]]:
    """Return what the tiles of each layer in `formats` depend on, apart from their grid. `job.json` stores the keys."""
    if not formats:
        return {}
    margin = max(_CHECKSUM_MARGIN, upscaler.options.tile or 0)
    inputs = {
        "source": change_detection.compute_heights_digest(upscaler.source, upscaler.target, margin),
        "guide": upscaler.guide and change_detection.get_raster_fingerprint(upscaler.guide.image),
        "model": upscaler.model.digest,
    }
    jobs = {}
    for index, file_format in formats.items():
        layer = upscaler.options.list_layer_options()[index]
        options = dataclasses.asdict(layer) | dataclasses.asdict(file_format) | {"tags": None}
        # Unset options are omitted, so that a record without these keys still matches.
        if not layer.fill_voids:
            del options["fill_voids"]
        options |= {key: str(value) for key, value in dataclasses.asdict(source_options).items() if value is not None}
        if upscaler.model.precision != "float32":
            options["precision"] = upscaler.model.precision
        jobs[index] = inputs | {"set of options": options}
    return jobs


def _write_outputs(
    upscaler: Upscaler,
    plan: UpscalePlan,
    destinations: list[Mosaic | Path],
    formats: list[GeoTiffProfile],
    shaded_outputs: ShadedOutputs,
    *,
    source_options: SourceOptions,
    monitor: change_detection.FileChangeMonitor,
    map_windows: streaming.WindowMapper,
) -> None:
    """Run the network once, write each layer to its destination, and then shade the heights that were written."""
    windows = upscaler.list_windows()
    mosaics = {index: mosaic for index, mosaic in enumerate(destinations) if isinstance(mosaic, Mosaic)}
    # The checksum reads the whole source in this process, which completes the inference tags.
    jobs = _describe_jobs(upscaler, {index: formats[index] for index in mosaics}, source_options)
    tiles = {index: mosaic.prepare_tiles(windows, jobs[index]) for index, mosaic in mosaics.items()}
    with streaming.gdal_cache_limit, contextlib.ExitStack() as stack:
        geotiffs = {
            index: stack.enter_context(
                write_raster(path, plan.target, formats[index], plan.format_inference_tags, is_block_aligned=True)
            )
            for index, path in enumerate(destinations)
            if isinstance(path, Path)
        }
        write_layers(
            upscaler, windows, "Upscaling", geotiffs=geotiffs, mosaics=tiles, monitor=monitor, map_function=map_windows
        )
    if shaded_outputs.is_requested:
        heights = destinations[0]
        heights_path = heights if isinstance(heights, Path) else heights.write_staging_vrt(tiles[0].store, windows)
        shaded_outputs.write(heights_path)
    for index, mosaic in mosaics.items():
        mosaic.write_vrt(tiles[index].store, windows, plan.format_inference_tags())


def upscale_file(
    src: RasterSource,
    dst: StrPath,
    *,
    scale: float | None = None,
    resolution: float | None = None,
    like: "RasterSource | None" = None,
    crs: str | None = None,
    bounds: Bounds | None = None,
    band: int | None = None,
    src_crs: str | None = None,
    src_nodata: SourceNodata | None = None,
    src_unit: str | None = None,
    src_resolution: SourceResolution | None = None,
    stretch: Stretch | None = None,
    guide: "RasterSource | None" = None,
    sampling: KnownSampling | None = None,
    fill_voids: bool = False,
    uncertainty: StrPath | None = None,
    hillshade: StrPath | None = None,
    preview: StrPath | None = None,
    model: StrPath | Model = "terrain",
    precision: Precision = "float32",
    tile: int | None = None,
    stitch: Stitch = "halo",
    ensemble: Ensemble | None = None,
    creation_options: Mapping[str, str] | None = None,
    cog: bool = False,
    scheduler: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Upscale any raster that GDAL reads, streamed, and return the path written.

    Args:
        src: The coarse DEM.
        dst: A GeoTIFF; or a `.vrt`, for a directory of tiles that a rerun completes.
        scale: How many times finer, over the same bounds. The default is 8.
        resolution: Or the cell size in metres, on a grid snapped to its multiples.
        like: Or a raster whose grid to take, in any CRS.
        crs: The output's CRS, or `utm` for the zone of the DEM's centre.
        bounds: Keep only this box of the output, given in its CRS.
        band: The number of the band that holds the heights, if there are several.
        src_crs: The CRS of a source that names none, such as `EPSG:4326`.
        src_nodata: An untagged value that marks voids, or `"none"` if only the metadata marks them.
        src_unit: The unit of heights whose metadata states none, such as `"m"` or `"ft"`.
        src_resolution: The cell size in metres from which the DEM was upsampled, or `"native"` if it was not.
        stretch: The values of `guide` that map to black and white, or `"none"` for the range of its data type.
        guide: An orthophoto, for a model that takes one.
        sampling: How the DEM's cells were made: `area`, `tent` or `point`. Without it, the model infers that.
        fill_voids: Fill the holes of the DEM with a smooth surface. Other voids stay nodata.
        uncertainty: Also write one standard deviation of the error here, as `dst` is written.
        hillshade: Also write a hillshade of the result to this GeoTIFF.
        preview: Also draw part of the result beside cubic interpolation, in this PNG.
        model: A shipped name, a model file, a run directory or a loaded model.
        precision: "float32", or the faster "tf32" or "bfloat16" of a GPU.
        tile: The tile size, in pixels of the grid that the network runs on.
        stitch: How tiles are joined.
        ensemble: Average over the feedback steps, or over the eight flips.
        creation_options: For GDAL's GTiff driver, or with `cog` its COG driver.
        cog: Write a Cloud Optimized GeoTIFF.
        scheduler: The address of a Dask scheduler to run a `.vrt`'s tiles on.
        overwrite: Replace the outputs.
    """
    arguments: dict[str, Any] = {"scale": scale, "resolution": resolution, "like": like, "crs": crs, "bounds": bounds}
    arguments |= {"band": band, "src_crs": src_crs, "guide": guide}
    source_options = SourceOptions(src_nodata, src_unit, stretch, src_resolution)
    paths = [expand_path(path).absolute() for path in ([dst, uncertainty] if uncertainty else [dst])]
    options = UpscaleOptions(tile, stitch, ensemble, sampling, deviation=bool(uncertainty), fill_voids=bool(fill_voids))
    plan = plan_raster(src, source_options, **arguments)
    gdal_options = {key: str(value) for key, value in (creation_options or {}).items()}
    untagged_format = GeoTiffProfile(unit=plan.unit, options=gdal_options, cog=cog)
    untagged_format.check_options()
    is_mosaic = [path.suffix.lower() == ".vrt" for path in paths]
    if scheduler and not all(is_mosaic):
        raise InputError("`scheduler=` writes tiles, so each output must end in .vrt")
    loaded_model = select_precision(load_model(model, "terrain"), precision)
    options.check_model(loaded_model, plan.guide is not None)
    arguments |= dataclasses.asdict(source_options)
    formats = [
        dataclasses.replace(untagged_format, tags=format_output_tags(src, model, loaded_model, layer, arguments))
        for layer in options.list_layer_options()
    ]
    input_paths = [path for raster in plan.rasters for path in (Path(raster.path), *raster.list_files())]
    data_paths = [*plan.rasters[0].list_files(), *(plan.guide.image.list_files() if plan.guide else ())]
    monitor = (
        change_detection.FileChangeMonitor(data_paths)
        if any(is_mosaic)
        else change_detection.monitor_data_files(data_paths)
    )

    with open_output_transaction(input_paths + list_model_files(model), overwrite=overwrite) as transaction:
        destinations: list[Mosaic | Path] = [
            (Mosaic if has_tiles else reserve_geotiff_output)(transaction, path, plan.target, file_format)
            for path, has_tiles, file_format in zip(paths, is_mosaic, formats, strict=True)
        ]
        shaded_outputs = ShadedOutputs(transaction, plan, formats[0], hillshade, preview)
        source = plan.prepare_source()
        backend = (
            dask_backend.connect_to_scheduler(scheduler) if scheduler else contextlib.nullcontext(streaming.map_windows)
        )
        with backend as map_windows:
            upscaler = Upscaler(source, plan.target, loaded_model, options, plan.guide)
            _write_outputs(
                upscaler, plan, destinations, formats, shaded_outputs,
                source_options=source_options, monitor=monitor, map_windows=map_windows,
            )  # fmt: skip
        # For a mosaic the source is opened again, to find new tiles and sidecars.
        monitor.check_unchanged(Raster(src, src_crs).list_files() if any(is_mosaic) else ())
    return paths[0]
