"""The commands `demo`, `upscale` and `footprints`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

import dem_jax
from dem_jax._internal.text import escape_unprintable
from dem_jax.cli.options import (
    Imports,
    ModelOption,
    Overwrite,
    Precision,
    Scheduler,
    SourceCrs,
    SourceNodata,
    SourceResolution,
    SourceUnit,
    Stretch,
    StretchCommand,
    initialize_process,
    parse_integers,
    parse_stretch,
)
from dem_jax.errors import InputError

app = typer.Typer()


@app.command(epilog="Example: dem-jax demo --out demo")
def demo(out: Annotated[Path, Option(metavar="DIR", help="The output directory.")] = Path("demo")) -> None:
    """Upscale a real DEM and outline a generated town, with no download."""
    initialize_process()
    print(*map(escape_unprintable, dem_jax.run_demo(out)), sep="\n")


@app.command(cls=StretchCommand, epilog="Example: dem-jax upscale srtm.tif fine.tif --resolution 5")
def upscale(
    src: Annotated[str, Argument(help="Any elevation raster that GDAL reads.")],
    dst: Annotated[Path, Argument(help="A GeoTIFF, or a .vrt for a directory of tiles that a rerun completes.")],
    scale: Annotated[float | None, Option(metavar="F", help="How many times finer. [default: 8]")] = None,
    resolution: Annotated[float | None, Option(metavar="METRES", help="Or the cell size.")] = None,
    like: Annotated[str | None, Option(metavar="RASTER", help="Or a raster whose grid to take.")] = None,
    crs: Annotated[
        str | None, Option("--crs", metavar="CRS", help="The output's CRS, or utm for the DEM's zone.")
    ] = None,
    bounds: Annotated[
        tuple[float, float, float, float] | None, Option(metavar="W S E N", help="A box in the output's CRS.")
    ] = None,
    band: Annotated[int | None, Option(metavar="N", help="The band that holds the heights.")] = None,
    src_crs: SourceCrs = None,
    src_nodata: SourceNodata = None,
    src_unit: SourceUnit = None,
    src_resolution: SourceResolution = None,
    sampling: Annotated[
        Literal["area", "tent", "point"] | None, Option(help="How the DEM's cells were made, if you know.")
    ] = None,
    fill_voids: Annotated[bool, Option("--fill-voids", help="Fill holes with a smooth surface.")] = False,
    uncertainty: Annotated[
        Path | None, Option(metavar="FILE", help="Also write one standard deviation of the error.")
    ] = None,
    hillshade: Annotated[Path | None, Option(metavar="FILE", help="Also write a hillshade GeoTIFF.")] = None,
    preview: Annotated[
        Path | None, Option(metavar="FILE.png", help="Also draw cubic and the model side by side.")
    ] = None,
    guide: Annotated[str | None, Option(metavar="IMAGE", help="An orthophoto, for a model that takes one.")] = None,
    stretch: Stretch = None,
    model: ModelOption = "terrain",
    precision: Precision = "float32",
    tile: Annotated[int | None, Option(metavar="N", help="Tile size, on the network's grid.")] = None,
    stitch: Annotated[Literal["halo", "average", "plain"], Option(help="How tiles are joined.")] = "halo",
    ensemble: Annotated[
        Literal["steps", "flips"] | None, Option(help="Average the feedback steps, or the 8 flips.")
    ] = None,
    co: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="A GDAL creation option.")] = None,
    cog: Annotated[bool, Option("--cog", help="Write a Cloud Optimized GeoTIFF.")] = False,
    scheduler: Scheduler = None,
    overwrite: Overwrite = False,
    modules: Imports = None,
) -> None:
    """Turn a coarse elevation model into a fine one."""
    if any("=" not in option for option in co or []):
        raise InputError("--co takes KEY=VALUE, such as COMPRESS=ZSTD")
    initialize_process(modules)
    source_options: dict[str, Any] = {"src_nodata": src_nodata, "src_unit": src_unit, "src_resolution": src_resolution}
    dem_jax.upscale_file(
        src, dst, scale=scale, resolution=resolution, like=like, bounds=bounds, model=model, tile=tile,
        stitch=stitch, ensemble=ensemble, creation_options=dict(option.split("=", 1) for option in co or []),
        band=band, src_crs=src_crs, cog=cog, scheduler=scheduler, overwrite=overwrite, crs=crs, sampling=sampling,
        fill_voids=fill_voids, hillshade=hillshade, preview=preview,
        uncertainty=uncertainty, guide=guide, stretch=parse_stretch(stretch), precision=precision, **source_options,
    )  # fmt: skip
    print(escape_unprintable(dst))


@app.command(cls=StretchCommand, epilog="Example: dem-jax footprints ortho.tif buildings.gpkg --dsm surface.tif")
def footprints(
    image: Annotated[str, Argument(help="Aerial or satellite imagery at 0.05 to 1.2 m.")],
    dst: Annotated[Path, Argument(help="A .gpkg, in the image's CRS, or a .geojson, in WGS84.")],
    dsm: Annotated[str | None, Option(metavar="RASTER", help="Surface heights, on any grid.")] = None,
    dtm: Annotated[str | None, Option(metavar="RASTER", help="Ground heights, in place of an estimate.")] = None,
    allow_height_mismatch: Annotated[
        bool, Option("--allow-height-mismatch", help="Accept a DSM and a DTM that seem swapped or offset.")
    ] = False,
    bounds: Annotated[
        tuple[float, float, float, float] | None, Option(metavar="W S E N", help="A box in the image's CRS.")
    ] = None,
    threshold: Annotated[float, Option(metavar="P", help="The probability above which a pixel is a building.")] = 0.5,
    min_area: Annotated[float, Option(metavar="M2", help="Drop buildings of fewer square metres.")] = 8,
    min_height: Annotated[float | None, Option(metavar="M", help="Drop lower buildings. Needs --dsm.")] = None,
    mask: Annotated[Path | None, Option(metavar="FILE", help="Also write a 0/1 GeoTIFF.")] = None,
    probability: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the probabilities as a GeoTIFF.")
    ] = None,
    preview: Annotated[Path | None, Option(metavar="FILE.png", help="Also draw the outlines on the image.")] = None,
    bands: Annotated[str | None, Option(metavar="1,2,3", help="The red, green and blue bands.")] = None,
    src_crs: SourceCrs = None,
    src_nodata: SourceNodata = None,
    dsm_nodata: Annotated[str | None, Option(metavar="VALUE|none", help="Replaces --src-nodata for the DSM.")] = None,
    src_unit: SourceUnit = None,
    stretch: Stretch = None,
    model: ModelOption = "buildings",
    precision: Precision = "float32",
    tile: Annotated[int | None, Option(metavar="N", help="Tile size, on the network's grid.")] = None,
    scheduler: Scheduler = None,
    overwrite: Overwrite = False,
    modules: Imports = None,
) -> None:
    """Outline the buildings in an image."""
    initialize_process(modules)
    band_numbers = parse_integers(bands, "--bands")
    source_options: dict[str, Any] = {"src_nodata": src_nodata, "dsm_nodata": dsm_nodata, "src_unit": src_unit}
    building_count = dem_jax.footprints(
        image, dst, dsm=dsm, dtm=dtm, bounds=bounds, threshold=threshold, min_area=min_area, min_height=min_height,
        mask=mask, probability=probability, preview=preview, bands=band_numbers, src_crs=src_crs, model=model,
        tile=tile, scheduler=scheduler, overwrite=overwrite, stretch=parse_stretch(stretch), precision=precision,
        allow_height_mismatch=allow_height_mismatch, **source_options,
    )  # fmt: skip
    print(f"{escape_unprintable(dst)}: {building_count:,} building{'' if building_count == 1 else 's'}")
