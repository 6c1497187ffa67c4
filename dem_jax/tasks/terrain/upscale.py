"""`upscale`: from an array or a DataArray to a finer one."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from dem_jax._internal.files import StrPath
from dem_jax.config.terrain import KnownSampling
from dem_jax.errors import InputError
from dem_jax.geo.detection.options import SourceNodata, SourceOptions, SourceResolution, Stretch
from dem_jax.geo.georeferencing.grid import Bounds, Grid
from dem_jax.geo.readers import data_array
from dem_jax.geo.readers.data_array import RasterSource
from dem_jax.geo.readers.elevation import HeightArray, Heights
from dem_jax.inference import streaming
from dem_jax.inference.precision import select_precision
from dem_jax.inference.tiler import Stitch
from dem_jax.serialization.model_file import Model, Precision, load_model
from dem_jax.tasks.terrain.guide import Guide
from dem_jax.tasks.terrain.options import Ensemble, UpscaleOptions
from dem_jax.tasks.terrain.plan import UpscalePlan, compute_target_grid, format_output_tags, open_guide, plan_raster
from dem_jax.tasks.terrain.prediction import Upscaler, choose_window_shape

_MAX_ARRAY_CELLS = 4 * 10**9


def _predict_arrays(plan: UpscalePlan, model: Model, options: UpscaleOptions) -> list[np.ndarray]:
    cell_count = math.prod(plan.target.shape)
    if cell_count > _MAX_ARRAY_CELLS:
        raise InputError(
            f"the result would take {cell_count * 4e-9:,.0f} GB of memory; use upscale_file, which streams"
        )
    upscaler = Upscaler(plan.dem, plan.target, model, options, plan.guide)
    return streaming.to_arrays(upscaler, upscaler.layer_count, upscaler.list_windows(), plan.target, "Upscaling")


def upscale_to_grid(
    source: Heights, target: Grid, model: Model, options: UpscaleOptions, guide: Guide | None = None
) -> np.ndarray:
    """Predict the whole `target` grid in memory, with the same input rules as `upscale_file`.

    Returns:
        The heights, or with `options.deviation` the standard deviation of their error: a float32 array of the shape
        of `target`, in the unit of `source`, with NaN for nodata.
    """
    return _predict_arrays(UpscalePlan(source, target, guide), model, options)[-1]


def _predict_layers(plan: UpscalePlan, model: Model, options: UpscaleOptions, is_lazy: bool) -> list[Any]:
    options.check_model(model, plan.guide is not None)
    if not is_lazy:
        return _predict_arrays(plan, model, options)
    return streaming.to_dask(
        lambda: Upscaler(plan.dem, plan.target, model, options, plan.guide),
        len(options.list_layer_options()),
        plan.target.shape,
        choose_window_shape(plan.dem.grid, plan.target),
    )


def upscale(
    array: Any,
    scale: float | None = None,
    *,
    resolution: float | None = None,
    like: "RasterSource | None" = None,
    crs: str | None = None,
    bounds: Bounds | None = None,
    src_crs: str | None = None,
    src_nodata: SourceNodata | None = None,
    src_unit: str | None = None,
    src_resolution: SourceResolution | None = None,
    stretch: Stretch | None = None,
    guide: "RasterSource | None" = None,
    sampling: KnownSampling | None = None,
    fill_voids: bool = False,
    uncertainty: bool = False,
    model: StrPath | Model = "terrain",
    precision: Precision = "float32",
    tile: int | None = None,
    stitch: Stitch = "halo",
    ensemble: Ensemble | None = None,
) -> Any:
    """Upscale a 2-D array of heights to float32. NaN and masked cells are voids, which only `fill_voids` fills.

    A DataArray comes back as one that is georeferenced, and lazy if it was. With `uncertainty`, the result is a pair:
    the heights, and one standard deviation of their error. The other options are those of `upscale_file`, but a plain
    array takes none of those from `resolution` to `src_crs`, and no size for `src_resolution`.

    Examples:
        >>> upscale(np.add.outer(np.arange(4.0), np.arange(6.0)), scale=2).shape
        (8, 12)
    """
    source_options = SourceOptions(src_nodata, src_unit, stretch, src_resolution)
    options = UpscaleOptions(tile, stitch, ensemble, sampling, deviation=bool(uncertainty), fill_voids=bool(fill_voids))
    loaded_model = select_precision(load_model(model, "terrain"), precision)
    arguments: dict[str, Any] = {
        "resolution": resolution,
        "like": like,
        "crs": crs,
        "bounds": bounds,
        "src_crs": src_crs,
    }
    if data_array.is_data_array(array):
        arguments |= {"scale": scale, "guide": guide}
        plan = plan_raster(array, source_options, **arguments)
        results = []
        layers = _predict_layers(plan, loaded_model, options, is_lazy=bool(array.chunks))
        for layer, values in zip(options.list_layer_options(), layers, strict=True):
            attributes = format_output_tags(array, model, loaded_model, layer, arguments | asdict(source_options))
            attributes |= plan.format_inference_tags()
            if plan.unit:
                attributes["units"] = plan.unit
            results.append(data_array.create_data_array_like(array, values, plan.target, attributes))
    else:
        if isinstance(source_options.src_resolution, float):
            arguments["src_resolution"] = src_resolution
        for name, value in arguments.items():
            if value is not None:
                raise InputError(f"{name}= requires georeferencing, so give a DataArray, or use upscale_file")
        heights = HeightArray.from_array(array, source_options)
        plan = UpscalePlan(
            heights, compute_target_grid(heights.grid, scale), open_guide(guide, heights.grid, source_options)
        )
        results = _predict_layers(plan, loaded_model, options, is_lazy=False)
    return tuple(results) if uncertainty else results[0]
