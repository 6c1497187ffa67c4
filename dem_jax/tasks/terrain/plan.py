"""Resolves the inputs of an upscale, and the grid and the tags of its output."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from dem_jax.errors import InputError
from dem_jax.geo.detection.options import SourceOptions
from dem_jax.geo.georeferencing import crs as crs_utils
from dem_jax.geo.georeferencing import target_grid
from dem_jax.geo.georeferencing.grid import Bounds, Grid
from dem_jax.geo.readers.data_array import RasterSource
from dem_jax.geo.readers.elevation import Elevation, HeightArray, Heights
from dem_jax.geo.readers.prepared_heights import PreparedHeights, prepare_heights
from dem_jax.geo.readers.raster import Raster
from dem_jax.serialization import provenance
from dem_jax.serialization.model_file import Model
from dem_jax.tasks.terrain.guide import Guide
from dem_jax.tasks.terrain.options import UpscaleOptions

_DEFAULT_SCALE = 8


@dataclass(frozen=True)
class UpscalePlan:
    """The inputs and the output grid of an upscale. Creating it reads no heights.

    Attributes:
        unit: The height unit for the tag of the output, or None if the input does not state one.
        rasters: All the rasters that are read, with the DEM first.
    """

    dem: Heights
    target: Grid
    guide: Guide | None = None
    unit: str | None = None
    rasters: tuple[Raster, ...] = ()

    def prepare_source(self) -> PreparedHeights:
        """Return the view of the DEM that the model reads."""
        return prepare_heights(self.dem, self.target)

    def format_inference_tags(self) -> dict[str, str]:
        """Return the tag that records what was inferred in the windows read so far."""
        inferences = self.dem.inferences.to_dict() if isinstance(self.dem, Elevation | HeightArray) else {}
        if self.guide:
            inferences |= self.guide.image.inferences.to_dict("guide_")
        return provenance.format_inference_tags(inferences)


def _adapt_template_grid(source: Grid, like: Raster) -> Grid:
    """Return the grid of `like` with the vertical datum of `source`, because no height is converted."""
    if like.grid.crs and not source.crs:
        raise InputError(f"the input has no CRS to match that of {like.path}; name it with `src_crs=`")
    if source.crs and not like.grid.crs:
        raise InputError(f"{like.path} has no CRS, so it cannot be matched with the input")
    if not like.grid.overlaps_with(source):
        raise InputError(f"{like.path} does not overlap the input")
    if not source.crs:
        return like.grid
    return dataclasses.replace(like.grid, crs=crs_utils.replace_vertical_crs(like.grid.crs, source.crs))


def compute_target_grid(
    source: Grid,
    scale: float | None,
    resolution: float | None = None,
    crs: str | None = None,
    bounds: Bounds | None = None,
) -> Grid:
    """Return the output grid for the arguments of `upscale_file`. `resolution` is in metres."""
    if scale is not None and not 1 <= scale < 1e9:
        raise InputError(f"the scale must be a number of at least 1, not {scale:g}")
    if resolution is not None and not 1e-9 < resolution < math.inf:
        raise InputError(f"the resolution must be a positive number of metres, not {resolution:g}")
    if (
        resolution
        and resolution > 1.5 * max(source.get_ground_resolution())
        and (source.is_geographic or crs is not None)
    ):
        raise InputError("the output would be coarser than the input; use gdalwarp to downsample")
    target_crs = None if crs is None else target_grid.resolve_target_crs(source, crs)
    if target_crs:
        return target_grid.compute_reprojected_grid(source, target_crs, bounds, scale or _DEFAULT_SCALE, resolution)
    return source.align_to_resolution(resolution) if resolution else source.scale_by(scale or _DEFAULT_SCALE)


def plan_raster(
    src: RasterSource,
    source_options: SourceOptions | None = None,
    *,
    band: int | None = None,
    src_crs: str | None = None,
    scale: float | None = None,
    resolution: float | None = None,
    like: "RasterSource | None" = None,
    crs: str | None = None,
    bounds: Bounds | None = None,
    guide: "RasterSource | None" = None,
) -> UpscalePlan:
    """Open the inputs and compute the output grid. The keywords are those of `upscale_file`."""
    if sum(choice is not None for choice in (scale, resolution, like)) > 1:
        raise InputError("give only one of `scale=`, `resolution=` and `like=`")
    if like is not None and crs is not None:
        raise InputError("`like=` gives the output's CRS, so leave out `crs=`")
    dem = Elevation(src, band, src_crs, source_options)
    rasters: list[Raster] = [dem]
    if like is None:
        target = compute_target_grid(dem.grid, scale, resolution, crs, bounds)
    else:
        rasters.append(Raster(like))
        target = _adapt_template_grid(dem.grid, rasters[-1])
    if bounds:
        target = target.clip_to_bounds(bounds)
    opened_guide = open_guide(guide, dem.grid, dem.options)
    if opened_guide:
        rasters.append(opened_guide.image)
    return UpscalePlan(dem, target, opened_guide, dem.unit, tuple(rasters))


def open_guide(guide: "RasterSource | None", dem_grid: Grid, source_options: SourceOptions) -> Guide | None:
    """Open `guide` if there is one. Of `source_options`, only `stretch` applies to it."""
    if guide is not None:
        return Guide.from_source(guide, dem_grid, SourceOptions(stretch=source_options.stretch))
    if source_options.stretch is not None:
        raise InputError("`stretch=` applies to the image of `guide=`, which is not given")
    return None


def format_output_tags(
    src: object, model: object, loaded_model: Model, options: UpscaleOptions, arguments: dict[str, Any]
) -> dict[str, str]:
    """Return the provenance tags. `arguments` has the keywords of `plan_raster` and the fields of `SourceOptions`."""
    rasters = {key: arguments.get(key) for key in ("like", "guide")}
    settings = {key: value for key, value in arguments.items() if key not in rasters}
    if all(arguments[key] is None for key in ("scale", "resolution", "like")):
        settings["scale"] = _DEFAULT_SCALE
    settings |= {key: getattr(options, key) for key in ("sampling", "tile", "stitch", "ensemble")}
    settings["fill_voids"] = options.fill_voids or None
    settings["layer"] = "uncertainty" if options.deviation else None
    return provenance.format_tags(src, model, loaded_model, rasters, **settings)
