"""The commands `eval` and `inspect`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import dem_jax
from dem_jax.cli.options import (
    Config,
    Imports,
    Json,
    Precision,
    Settings,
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

_MAX_PRINTED_FILES = 20

app = typer.Typer()


@app.command(
    "eval", cls=StretchCommand, epilog="Example: dem-jax eval terrain runs/mine lidar/test --report report.html"
)
def evaluate(
    arguments: Annotated[
        list[str],
        Argument(metavar="MODEL... DATA", help="Names, model files, runs or directories of seeds; then one split."),
    ],
    predictions: Annotated[
        list[str] | None, Option(metavar="NAME=DIR", help="Also score the results of another program.")
    ] = None,
    baseline: Annotated[str | None, Option(metavar="MODEL", help="Take differences from this model.")] = None,
    columns: Annotated[str | None, Option(metavar="rmse,ssim", help="Show only these metrics in tables.")] = None,
    json: Json = None,
    table: Annotated[Path | None, Option(metavar="FILE", help="Also write a .csv, .md or .tex table.")] = None,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Also write a page with pictures.")] = None,
    save_predictions: Annotated[Path | None, Option(metavar="DIR", help="Also write the predicted rasters.")] = None,
    precision: Precision = "float32",
    scale: Annotated[float | None, Option(metavar="F", help="Terrain: coarsen this many times.")] = None,
    sampling: Annotated[
        list[str] | None, Option(metavar="NAME", help="Terrain: area, tent, point, rounded or noisy.")
    ] = None,
    save_inputs: Annotated[Path | None, Option(metavar="DIR", help="Terrain: also write the coarse DEMs.")] = None,
    coregister: Annotated[
        bool, Option("--coregister", help="Terrain: remove each real pair's shift and bias, and report them.")
    ] = False,
    allow_height_mismatch: Annotated[
        bool, Option("--allow-height-mismatch", help="Terrain: accept pairs that differ by a datum or a unit.")
    ] = False,
    building_codes: Annotated[str | None, Option(metavar="6,7", help="Buildings: their values in the masks.")] = None,
    unlabelled_codes: Annotated[
        str | None, Option(metavar="0,255|none", help="Buildings: the values in the masks that are not scored.")
    ] = None,
    label_filter: Annotated[
        str | None, Option(metavar="FIELD=VALUE|none", help="Buildings: the polygons that are buildings.")
    ] = None,
    src_nodata: SourceNodata = None,
    dsm_nodata: Annotated[str | None, Option(metavar="VALUE|none", help="Replaces --src-nodata for the DSMs.")] = None,
    src_unit: SourceUnit = None,
    src_resolution: SourceResolution = None,
    stretch: Stretch = None,
    modules: Imports = None,
) -> None:
    """Score models against the truth and against baselines."""
    from dem_jax.evaluation.tables import print_tables

    directories = {name: path for name, _, path in (text.partition("=") for text in predictions or ())}
    if len(directories) < len(predictions or ()) or not all([*directories, *directories.values()]):
        raise InputError("--predictions takes NAME=DIR, with another name each time")
    has_no_unlabelled_codes = (unlabelled_codes or "").lower() == "none"
    source_options: dict[str, Any] = {
        "src_nodata": src_nodata,
        "dsm_nodata": dsm_nodata,
        "src_unit": src_unit,
        "src_resolution": src_resolution,
        "stretch": parse_stretch(stretch),
    }
    column_keys = [key.strip() for key in columns.split(",")] if columns else []
    initialize_process(modules)
    result = dem_jax.evaluate(
        arguments[:-1],
        arguments[-1],
        predictions=directories,
        baseline=baseline,
        columns=column_keys,
        json=json,
        table=table,
        report=report,
        save_predictions=save_predictions,
        precision=precision,
        scale=scale,
        samplings=sampling,
        save_inputs=save_inputs,
        coregister=coregister,
        allow_height_mismatch=allow_height_mismatch,
        building_codes=parse_integers(building_codes, "--building-codes"),
        unlabelled_codes=[] if has_no_unlabelled_codes else parse_integers(unlabelled_codes, "--unlabelled-codes"),
        label_filter=label_filter,
        **source_options,
    )
    print_tables(result, column_keys)


@app.command(epilog="Example: dem-jax inspect terrain --data lidar --report data.html")
def inspect(
    config: Config,
    data: Annotated[Path, Option(metavar="DIR", help="A data set, or a directory of sets.")],
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Also write a page with every file, a map and samples.")
    ] = None,
    settings: Settings = None,
) -> None:
    """Show the splits, files and labels of a data set, before any training."""
    from dem_jax.evaluation.inspection_tables import create_file_tables, create_overview_tables
    from dem_jax.evaluation.tables import print_text_tables

    initialize_process()
    result = dem_jax.inspect(config, data, report=report, settings=settings or ())
    print_text_tables([*create_file_tables(result, _MAX_PRINTED_FILES), *create_overview_tables(result)])
    if result["errors"]:
        raise InputError(result["errors"][0])
