"""Opens an image together with its surface model and its terrain model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from dem_jax.errors import InputError
from dem_jax.geo.detection.options import SourceNodata, SourceOptions
from dem_jax.geo.georeferencing import crs
from dem_jax.geo.readers.data_array import RasterSource
from dem_jax.geo.readers.elevation import Elevation
from dem_jax.geo.readers.imagery import Imagery
from dem_jax.geo.readers.raster import Raster


class Inputs(NamedTuple):
    """The open rasters of one job."""

    image: Imagery
    dsm: Elevation | None = None
    dtm: Elevation | None = None


def _distribute_option(
    value: str | None, sources: Mapping[str, RasterSource], declares_value: Callable[[str], bool]
) -> dict[str, str | None]:
    """Return `value` for each source that declares none. If all declare one, all get it, which reports a conflict."""
    if value is None or len(sources) < 2:
        return dict.fromkeys(sources, value)
    undeclared_roles = []
    for role in sources:
        try:
            is_declared = declares_value(role)
        except InputError:  # If `value` does not resolve the error, it is raised again when the raster is opened.
            is_declared = False
        if not is_declared:
            undeclared_roles.append(role)
    return {role: value if role in (undeclared_roles or sources) else None for role in sources}


def open_inputs(
    image: RasterSource,
    dsm: "RasterSource | None",
    options: SourceOptions,
    *,
    dtm: "RasterSource | None" = None,
    bands: Sequence[int] | None = None,
    src_crs: str | None = None,
    dsm_nodata: SourceNodata | None = None,
) -> Inputs:
    """Open an image, its DSM and its DTM.

    `src_crs` and `options.src_unit` apply to the rasters that lack a CRS or a unit. `dsm_nodata` replaces
    `options.src_nodata` for both the DSM and the DTM.
    """
    height_sources = {role: source for role, source in [("dsm", dsm), ("dtm", dtm)] if source is not None}
    sources = {"image": image} | height_sources
    crs_options = _distribute_option(
        src_crs, sources, lambda role: crs.is_geographic_or_projected(Raster(sources[role]).grid.crs)
    )
    imagery = Imagery(image, bands, crs_options["image"], options)
    unit_options = _distribute_option(
        options.src_unit, height_sources, lambda role: bool(Elevation(sources[role], crs=crs_options[role]).unit)
    )
    height_options = options if dsm_nodata is None else replace(options, src_nodata=dsm_nodata)
    elevations = {
        role: Elevation(source, crs=crs_options[role], options=replace(height_options, src_unit=unit_options[role]))
        for role, source in height_sources.items()
    }
    return Inputs(imagery, **elevations)
