"""`evaluate`, for either task."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dem_jax._internal.atomic_write import open_output_transaction
from dem_jax._internal.files import StrPath, expand_path
from dem_jax._internal.text import format_json
from dem_jax.api import evaluation_entries
from dem_jax.api.evaluation_entries import ModelSource, NamedModels
from dem_jax.errors import InputError, OutputError
from dem_jax.evaluation.comparison import Comparison, MetricFunction
from dem_jax.evaluation.table_files import TABLE_FORMATTERS
from dem_jax.evaluation.tables import TableOptions
from dem_jax.geo.detection.options import SourceNodata, SourceResolution, Stretch
from dem_jax.geo.readers.file_listing import list_data_files
from dem_jax.geo.readers.json_files import identify_json
from dem_jax.inference.precision import select_precision
from dem_jax.serialization.model_file import Model, Precision, find_model_file, load_model
from dem_jax.tasks import registry


def _load_entries(
    models: NamedModels, predictions: Mapping[str, StrPath], precision: Precision
) -> dict[str, dict[str, Model | Path]]:
    """Return the entries of each model: one for each seed, or else one under the model's own name."""
    if not models and not predictions:
        raise InputError("give a model to score, or `predictions=`")
    evaluation_entries.check_unique_names([*(name for name, _ in models), *predictions])
    sources = {name: evaluation_entries.expand_seed_directory(name, source) for name, source in models}
    evaluation_entries.check_unique_names([*(name for seeds in sources.values() for name in seeds), *predictions])
    directories = {name: expand_path(path) for name, path in predictions.items()}
    for path in directories.values():
        if not path.exists():
            raise InputError(f"{path}: no such directory of predictions")
    entries: dict[str, dict[str, Model | Path]] = {
        model: {name: select_precision(load_model(source), precision) for name, source in seeds.items()}
        for model, seeds in sources.items()
    }
    return entries | {name: {name: path} for name, path in directories.items()}


def _create_comparison(
    model_entries: Mapping[str, Mapping[str, Model | Path]],
    baseline: str | None,
    metrics: Mapping[str, MetricFunction],
    columns: Sequence[str],
) -> Comparison:
    if not isinstance(metrics, Mapping):
        raise InputError(f"metrics must be a dict from names to functions; got {metrics!r}")
    if isinstance(columns, str):
        raise InputError(f"columns must be a list of keys; got {columns!r}")
    parameter_counts = {}
    for name, entries in model_entries.items():
        seeds = [entry for entry in entries.values() if isinstance(entry, Model)]
        parameter_counts[name] = evaluation_entries.count_parameters(name, seeds) if seeds else None
    entry_names = {name: list(entries) for name, entries in model_entries.items()}
    return Comparison(entry_names, parameter_counts, baseline, metrics, list(dict.fromkeys(columns)))


def _locate_model_files(models: NamedModels) -> dict[str, Path]:
    """Return the file of each model that has one. For a directory of seeds, it is that of the first seed."""
    sources = {
        name: next(iter(evaluation_entries.expand_seed_directory(name, source).values())) for name, source in models
    }
    return {name: find_model_file(source) for name, source in sources.items() if not isinstance(source, Model)}


def _select_task(entries: Mapping[str, Model | Path], directory: Path) -> str:
    """Return the task of the models, or without any, the one whose data `directory` holds."""
    tasks = {entry.config.task for entry in entries.values() if isinstance(entry, Model)}
    if len(tasks) > 1:
        raise InputError(f"{' and '.join(sorted(tasks))} models cannot be scored on the same data")
    if tasks:
        return tasks.pop()
    return next(
        task
        for task in reversed(registry.TASK_NAMES)
        if registry.get_task_evaluation(task).matches_dataset_layout(directory)
    )


def _list_json_inputs(directories: Sequence[Path]) -> list[Path]:
    """Return the JSON files that are labels or predictions, which the output `json` must not replace."""
    paths = [path for directory in directories for path in list_data_files(directory, {".json"})]
    input_paths = []
    for path in paths:
        with contextlib.suppress(InputError):  # if invalid JSON is a label file, the listing reports it
            if identify_json(path) != "metadata":
                input_paths.append(path)
    return input_paths


def evaluate(
    model: ModelSource | Sequence[ModelSource] | Mapping[str, ModelSource],
    data: StrPath,
    *,
    predictions: Mapping[str, StrPath] | None = None,
    baseline: ModelSource | None = None,
    metrics: Mapping[str, MetricFunction] | None = None,
    columns: Sequence[str] | None = None,
    json: StrPath | None = None,
    table: StrPath | None = None,
    report: StrPath | None = None,
    save_predictions: StrPath | None = None,
    precision: Precision = "float32",
    scale: float | None = None,
    samplings: Sequence[str] | None = None,
    save_inputs: StrPath | None = None,
    coregister: bool = False,
    allow_height_mismatch: bool = False,
    building_codes: Sequence[int] | None = None,
    unlabelled_codes: Sequence[int] | None = None,
    label_filter: str | None = None,
    src_nodata: SourceNodata | None = None,
    dsm_nodata: SourceNodata | None = None,
    src_unit: str | None = None,
    src_resolution: SourceResolution | None = None,
    stretch: Stretch | None = None,
) -> dict[str, Any]:
    """Score models on one split, and return `{"task": ..., "rows": [...]}`.

    Args:
        model: A shipped name, a model file, a run directory, a directory of seeds or a loaded model; or a list of
            them, or a dict by name.
        data: The split's directory. Each file is a region, and so is each subdirectory of terrain files.
        predictions: By name, directories of rasters or polygons that other programs made.
        baseline: The model that differences are taken from, by name or as in `model`. The result then has its name
            under "baseline".
        metrics: By name, `function(prediction, target, valid)` on the [H, W] NumPy arrays of one raster, which
            returns a number. The arrays are heights in metres, or boolean masks of buildings or edges.
        columns: The keys that `table` and `report` show, in order.
        json: Also write the result here.
        table: Also write it as a `.csv`, `.md` or `.tex` file.
        report: Also write a self-contained HTML page here.
        save_predictions: A new directory for the rasters that each model predicted.
        precision: "float32", or the faster "tf32" or "bfloat16" of a GPU.
        scale: Terrain: how many times to coarsen the truth. By default the first model's own ratio, or 8.
        samplings: Terrain: how to coarsen it. By default all five ways, or `area` for a model that knows no other.
        save_inputs: Terrain: a new directory for the coarse DEMs, from which another program can predict.
        coregister: Terrain: remove each real pair's horizontal shift and vertical bias, and report them.
        allow_height_mismatch: Terrain: accept pairs whose heights differ by a datum or a unit.
        building_codes: Buildings: their values in the masks, where those are not 1 or 255.
        unlabelled_codes: Buildings: the values in the masks that are not scored.
        label_filter: Buildings: `"FIELD=VALUE"`, which selects the polygons that are buildings, or `"none"` for all.
        src_nodata: The untagged nodata value of the DEMs or images, or `"none"`.
        dsm_nodata: Buildings: that of the DSMs, where it is not `src_nodata`.
        src_unit: The height unit of the DEMs or DSMs that declare none.
        src_resolution: Terrain: the cell size in metres from which real coarse DEMs were upsampled, or `"native"`.
        stretch: The image values of black and white, or `"none"`.
    """
    models = evaluation_entries.name_models(model)
    baseline_name = None
    if baseline is not None:
        baseline_name, models = evaluation_entries.resolve_baseline(baseline, models, predictions or {})
    directory = expand_path(data)
    model_entries = _load_entries(models, predictions or {}, precision)
    entries = {name: entry for seeds in model_entries.values() for name, entry in seeds.items()}
    comparison = _create_comparison(model_entries, baseline_name, metrics or {}, columns or ())
    table_options = TableOptions(comparison.columns, baseline_name)
    table_suffix = expand_path(table).suffix.lower() if table else ""
    if table and table_suffix not in TABLE_FORMATTERS:
        raise OutputError(f"{table} must end in {', '.join(TABLE_FORMATTERS)}")
    task = _select_task(entries, directory)
    task_evaluation = registry.get_task_evaluation(task)
    all_options = {
        "scale": scale,
        "samplings": samplings,
        "save_inputs": save_inputs,
        "coregister": coregister or None,
        "allow_height_mismatch": allow_height_mismatch or None,
        "building_codes": building_codes,
        "unlabelled_codes": unlabelled_codes,
        "label_filter": label_filter,
        "src_nodata": src_nodata,
        "dsm_nodata": dsm_nodata,
        "src_unit": src_unit,
        "src_resolution": src_resolution,
        "stretch": stretch,
    }
    options: dict[str, Any] = {name: value for name, value in all_options.items() if value is not None}
    for name in options:
        if name not in task_evaluation.option_names:
            flag = name.replace("samplings", "sampling").replace("_", "-")
            raise InputError(f"--{flag} does not apply to a {task} model")

    prediction_paths = [entry for entry in entries.values() if isinstance(entry, Path)]
    json_inputs = _list_json_inputs([directory, *prediction_paths]) if json else []
    with open_output_transaction(prediction_paths + json_inputs) as transaction:
        json_path = transaction.reserve_summary(json, ".json")
        page_path = transaction.reserve_summary(report, ".html")
        table_path = transaction.reserve_summary(table, table_suffix)
        if save_inputs:
            options["save_inputs"] = transaction.reserve_directory(save_inputs)
        output_directories = {}
        if save_predictions:
            output_directories = evaluation_entries.get_output_directories(
                transaction.reserve_directory(save_predictions), entries
            )
        rows, examples = task_evaluation.evaluate(entries, directory, comparison, output_directories, **options)
        result: dict[str, Any] = {"task": task, "rows": rows}
        if baseline_name:
            result["baseline"] = baseline_name
        if json_path:
            json_path.write_text(format_json(result), "utf-8")
        if table_path:
            table_path.write_text(TABLE_FORMATTERS[table_suffix](rows, table_options), "utf-8", newline="")
        if page_path:
            from dem_jax.evaluation.report import render_report

            first_entries = {name: entries[entry_name] for name, entry_name in comparison.first_entry_names.items()}
            model_paths = _locate_model_files(models)
            page = render_report(
                result, first_entries, model_paths, directory, examples, task_evaluation.draw_example, table_options
            )
            page_path.write_text(page, "utf-8", "backslashreplace")
    return result
