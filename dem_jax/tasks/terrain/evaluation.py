"""Scores terrain by region and by sampling, with cubic and the best linear filter as baselines.

Only one raster is in memory at a time. Each is reduced to additive statistics before the next is read.
"""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dem_jax._internal import progress
from dem_jax.config.terrain import TerrainConfig, TerrainData
from dem_jax.data.listing import scan_directory
from dem_jax.data.pairing import index_by_name
from dem_jax.errors import InputError
from dem_jax.evaluation import memory
from dem_jax.evaluation.bootstrap import BootstrapAccumulator, Metrics
from dem_jax.evaluation.comparison import Comparison, MethodKey, decode_means, encode_means
from dem_jax.evaluation.worst_cases import WorstCaseTracker, find_largest_error_window
from dem_jax.geo.readers.elevation import HeightArray
from dem_jax.geo.readers.file_listing import RASTER_SUFFIXES
from dem_jax.models import DSRFB
from dem_jax.serialization.model_file import Model
from dem_jax.tasks.terrain import baselines, coregistration, metrics, pair_validation, structure_metrics
from dem_jax.tasks.terrain.cases import REAL_SAMPLING, SAMPLINGS, Case
from dem_jax.tasks.terrain.dataset import Example
from dem_jax.tasks.terrain.layout import find_examples
from dem_jax.tasks.terrain.options import UpscaleOptions
from dem_jax.tasks.terrain.preprocessing import get_grid_adapter
from dem_jax.windows import crop_array

type Entries = Mapping[str, Model | Path]  # models, and directories of predictions, by name

OPTION_NAMES = {"scale", "samplings", "save_inputs", "coregister", "allow_height_mismatch"}
OPTION_NAMES |= {"src_nodata", "src_unit", "src_resolution", "stretch"}

_DEFAULT_SCALE = 8
_BYTES_PER_PIXEL = 100  # the peak memory of scoring one raster
_CUBIC = "bicubic", "bicubic"
_LINEAR = "linear", "linear"
_PAPER_METHODS = {
    "dsrfb": UpscaleOptions(stitch="plain"),
    "dsrfo": UpscaleOptions(stitch="average"),
    "ensemble": UpscaleOptions(stitch="average", ensemble="steps"),
}


class ReportExample(NamedTuple):
    """A detail of one case, with each model's heights in metres."""

    title: str
    case: Case
    surfaces: dict[str, np.ndarray]


class _Method(NamedTuple):
    predict_heights: Callable[[Case], np.ndarray]
    predict_deviation: Callable[[Case], np.ndarray] | None = None


def matches_dataset_layout(directory: Path) -> bool:
    """Return True, since any directory may hold DEMs."""
    return True


def _create_model_method(model: Model, options: UpscaleOptions, with_deviation: bool = False) -> _Method:
    predict_heights = functools.partial(Case.predict_heights, model=model, options=options)
    predict_deviation = functools.partial(Case.predict_heights, model=model, options=replace(options, deviation=True))
    return _Method(predict_heights, predict_deviation if with_deviation else None)


def _create_file_method(directory: Path) -> _Method:
    files = [file for file in scan_directory(directory, {})[0] if file.path.suffix.lower() in RASTER_SUFFIXES]
    index = index_by_name(files, "prediction")

    def read_heights(case: Case) -> np.ndarray:
        if directory.is_file():
            return case.read_prediction(directory)
        example = case.example
        for name in (f"{case.sampling}/{example.name}", example.name, example.fine_path.stem):
            if name in index:
                return case.read_prediction(index[name].path)
        raise InputError(f"{directory} has no raster named {example.name}")

    return _Method(read_heights)


def _create_entry_methods(entries: Entries, sampling: str) -> dict[MethodKey, _Method]:
    methods = {}
    for name, entry in entries.items():
        if isinstance(entry, Path):
            methods[name, "model"] = _create_file_method(entry)
            continue
        config = entry.config
        assert isinstance(config, TerrainConfig)
        if isinstance(entry.network(), DSRFB):
            methods |= {(name, key): _create_model_method(entry, options) for key, options in _PAPER_METHODS.items()}
        methods[name, "model"] = _create_model_method(entry, UpscaleOptions(), config.predicts_uncertainty)
        if sampling in SAMPLINGS and config.accepts_sampling:
            options = UpscaleOptions(sampling=SAMPLINGS[sampling])
            methods[name, "told"] = _create_model_method(entry, options, config.predicts_uncertainty)
    return methods


def _compute_metrics(totals: np.ndarray, mean_names: Sequence[str]) -> dict[str, np.ndarray]:
    """Return each metric, [draws], from the sums of the statistics that `_score_case` concatenates."""
    boundaries = np.cumsum([metrics.STATISTIC_COUNT, structure_metrics.STATISTIC_COUNT])
    error_sums, structure_sums, weighted_sums = np.split(totals, boundaries, axis=1)
    values = metrics.compute_metrics(error_sums) | structure_metrics.compute_structure_metrics(structure_sums)
    return values | decode_means(mean_names, weighted_sums)


@dataclass
class _SamplingScorer:
    """Scores the regions of one sampling."""

    sampling: str
    scale: float
    entries: Entries
    comparison: Comparison
    output_directories: Mapping[str, Path]
    inputs_directory: Path | None
    coregister: bool
    worst_cases: WorstCaseTracker[ReportExample]
    advance: Callable[[], None]

    def _load_case(self, example: Example) -> Case:
        case = Case.from_example(example, self.sampling, self.scale)
        return coregistration.coregister_case(case) if self.coregister else case

    def _compute_entry_metrics(
        self, accumulators: Mapping[MethodKey, BootstrapAccumulator], peak_height: float = 1
    ) -> dict[MethodKey, dict[str, np.ndarray]]:
        mean_names = [*self.comparison.metric_functions, *(coregistration.OFFSET_NAMES if self.coregister else ())]
        return {
            key: _compute_metrics(metrics.apply_peak_height(accumulator.compute_totals(), peak_height), mean_names)
            for key, accumulator in accumulators.items()
        }

    def _select_baseline(self, method: str, keys: Sequence[MethodKey]) -> MethodKey:
        """Return the baseline's row with the same method, or else its default one."""
        name = self.comparison.baseline
        if name is None:
            return _CUBIC
        return next(key for key in [(name, method), (name, "model"), (name, name)] if key in keys)

    def _create_rows(self, region: str, entry_metrics: Mapping[MethodKey, Metrics]) -> list[dict[str, Any]]:
        labels = {"sampling": self.sampling, "region": region}
        parameter_counts = {_CUBIC: 0, _LINEAR: baselines.count_filter_weights(int(self.scale))}
        return self.comparison.create_rows(labels, entry_metrics, self._select_baseline, parameter_counts)

    def score_regions(
        self, regions: Mapping[str, Sequence[Example]]
    ) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """Return the pooled rows, of which one region has none, and the rows of each region."""
        methods = _create_entry_methods(self.entries, self.sampling)
        pooled: dict[MethodKey, BootstrapAccumulator] = collections.defaultdict(
            lambda: BootstrapAccumulator(len(regions))
        )
        rows = []
        for region, examples in regions.items():
            rows += self._score_region(region, examples, methods, pooled)
        if len(regions) == 1:
            return [], rows
        return self._create_rows("pooled", self._compute_entry_metrics(pooled)), rows

    def _score_region(
        self,
        region: str,
        examples: Sequence[Example],
        entry_methods: Mapping[MethodKey, _Method],
        pooled: Mapping[MethodKey, BootstrapAccumulator],
    ) -> list[dict[str, Any]]:
        # The filter is fitted in a first pass over the region. A region of one raster is read only once.
        load_case = functools.lru_cache(1)(lambda index: self._load_case(examples[index]))
        methods = dict(entry_methods)
        if self.sampling in SAMPLINGS and self.scale % 1 == 0:
            scale = int(self.scale)
            cases = map(load_case, range(len(examples)))
            weights = baselines.fit_filter(((case.read_coarse(), case.truth.values) for case in cases), scale)
            linear = _Method(lambda case: baselines.apply_filter(weights, case.read_coarse(), scale))
            methods = {_LINEAR: linear} | methods

        accumulators = {key: BootstrapAccumulator(len(examples)) for key in [_CUBIC, *methods]}
        histograms: dict[MethodKey, Any] = collections.defaultdict(int)
        lowest = np.inf
        highest = -np.inf
        for index in range(len(examples)):
            errors, height_range = self._score_case(load_case(index), methods)
            lowest = min(lowest, height_range[0])
            highest = max(highest, height_range[1])
            for key, raster_errors in errors.items():
                accumulators[key].add_unit(raster_errors.statistics)
                histograms[key] += raster_errors.histogram
            self.advance()
        if lowest > highest:
            raise InputError(f"{region} has no valid height to score")
        for key, accumulator in accumulators.items():
            pooled[key].add_unit(metrics.apply_peak_height(accumulator.compute_totals()[:1], highest - lowest)[0])
        entry_metrics = self._compute_entry_metrics(accumulators, highest - lowest)
        for key, histogram in histograms.items():
            for name, value in metrics.compute_quantiles(histogram).items():
                entry_metrics[key][name][0] = value
        return self._create_rows(region, entry_metrics)

    def _score_case(
        self, case: Case, methods: Mapping[MethodKey, _Method]
    ) -> tuple[dict[MethodKey, metrics.RasterErrors], tuple[float, float]]:
        """Return the errors of cubic and of each method, and the range of the scored heights."""
        if self.inputs_directory:
            case.save_input(self.inputs_directory)
        cubic = case.interpolate_cubic()
        reference = metrics.Reference(case.truth.values, cubic, case.truth.grid.get_ground_resolution())
        structure = structure_metrics.StructureReference(reference)
        offset_statistics = encode_means(case.offsets, int(reference.is_scored.sum()))

        def compute_errors(heights: np.ndarray, deviation: np.ndarray | None = None) -> metrics.RasterErrors:
            statistics, histogram = reference.compute_errors(heights, deviation)
            filled = reference.fill_gaps(heights)
            user_statistics = self.comparison.compute_user_statistics(filled, reference.heights, reference.is_scored)
            parts = [statistics, structure.compute_statistics(filled), user_statistics, offset_statistics]
            return metrics.RasterErrors(np.concatenate(parts), histogram)

        errors = {_CUBIC: compute_errors(cubic)}
        window = None
        details = {}
        for (name, method_name), method in methods.items():
            heights = method.predict_heights(case)
            deviation = method.predict_deviation(case) if method.predict_deviation else None
            errors[name, method_name] = compute_errors(heights, deviation)
            if method_name == "model":
                window = window or find_largest_error_window(np.square(heights - case.truth.values))
                details[name] = crop_array(heights, window)
                if name in self.output_directories:
                    case.save_prediction(self.output_directories[name], heights)
        assert window
        surfaces = {model: details[name] for model, name in self.comparison.first_entry_names.items()}
        cut = _compute_metrics(errors[next(iter(self.entries)), "model"].statistics[None], ())["cut"][0]
        title = f"{case.example.name} ({case.sampling}): an RMSE {cut:.1f}% below cubic's"
        detail = replace(case, truth=HeightArray(case.truth.read(window), case.truth.grid.get_subgrid(window)))
        self.worst_cases.add_case(case.example.name, cut, lambda: ReportExample(title, detail, surfaces))
        return errors, reference.height_range


def _list_configs(entries: Entries) -> list[TerrainConfig]:
    configs = [entry.config for entry in entries.values() if isinstance(entry, Model)]
    return [config for config in configs if isinstance(config, TerrainConfig)]


def _resolve_scale(entries: Entries, scale: float | None) -> float:
    if scale is None:
        ratios = [config.data.ratio for config in _list_configs(entries)]
        scale = ratios[0][0] if ratios and ratios[0][0] == ratios[0][1] else _DEFAULT_SCALE
    if not scale > 1:
        raise InputError(f"scale must be over 1; got {scale:g}")
    return scale


def _resolve_samplings(entries: Entries, samplings: Sequence[str] | None) -> list[str]:
    directories = [entry for entry in entries.values() if isinstance(entry, Path)]
    if not samplings and directories:
        return [name for name in SAMPLINGS if all((path / name).is_dir() for path in directories)] or ["area"]
    if not samplings:
        is_area_only = all(list(config.data.sampling) == ["area"] for config in _list_configs(entries))
        return ["area"] if is_area_only else list(SAMPLINGS)
    samplings = list(dict.fromkeys(samplings))
    for name in samplings:
        if name not in SAMPLINGS:
            raise InputError(f"each sampling must be one of {', '.join(SAMPLINGS)}; got {name!r}")
    for path in directories:
        if len(samplings) > 1 and not all((path / name).is_dir() for name in samplings):
            raise InputError(f"{path} answers one input only; give one `sampling=`, or a subdirectory for each")
    return samplings


def _list_examples(directory: Path, coregister: bool, data_options: dict[str, Any]) -> list[Example]:
    """Return the examples. With `coregister`, a pair may differ by a vertical datum, but still not by a unit."""
    if not coregister:
        return find_examples(directory, TerrainData.from_keywords(**data_options))
    examples = find_examples(directory, TerrainData.from_keywords(**data_options | {"allow_height_mismatch": True}))
    if not any(example.coarse_path for example in examples):
        raise InputError(f"coregister requires real pairs of a coarse and a fine DEM; {directory} has none")
    if not data_options.get("allow_height_mismatch"):
        for example in examples:
            pair_validation.check_heights(example, allow_offset=True)
    return examples


def evaluate(
    entries: Entries,
    directory: Path,
    comparison: Comparison,
    output_directories: Mapping[str, Path],
    scale: float | None = None,
    samplings: Sequence[str] | None = None,
    save_inputs: Path | None = None,
    coregister: bool = False,
    **data_options: Any,
) -> tuple[list[dict[str, Any]], list[ReportExample]]:
    """Score `entries` on the split in `directory`. `data_options` are keys of `TerrainData`.

    The heights that an entry predicts are saved if it has a key in `output_directories`.

    Returns:
        The rows, first those pooled over regions and then those of each region, and the worst cases.
    """
    empty_totals = np.zeros((1, metrics.STATISTIC_COUNT + structure_metrics.STATISTIC_COUNT))
    metric_names = [*_compute_metrics(empty_totals, ()), *(coregistration.OFFSET_NAMES if coregister else ())]
    comparison.check_names(metric_names, [_CUBIC[0], _LINEAR[0]])
    scale = _resolve_scale(entries, scale)
    samplings = _resolve_samplings(entries, samplings)
    adapters = [get_grid_adapter(config) for config in _list_configs(entries)]
    available_bytes = memory.get_available_bytes()
    regions: dict[str, dict[str, list[Example]]] = collections.defaultdict(dict)  # by sampling
    for example in _list_examples(directory, coregister, data_options):
        memory.check_raster_fits(example.fine_path, example.fine.grid.shape, _BYTES_PER_PIXEL, available_bytes)
        for adapter in adapters:
            example.check_adapter(adapter)
        for sampling in [REAL_SAMPLING] if example.coarse_path else samplings:
            regions[sampling].setdefault(example.region, []).append(example)
    is_linear_baseline = comparison.baseline == _LINEAR[0] and _LINEAR[0] not in comparison.entry_names
    if is_linear_baseline and (scale % 1 or REAL_SAMPLING in regions):
        raise InputError(f"baseline='linear' requires a whole scale and no real pairs; got scale={scale:g}")

    pooled_rows = []
    region_rows = []
    worst_cases = WorstCaseTracker[ReportExample]()
    case_count = sum(len(examples) for members in regions.values() for examples in members.values())
    with progress.show_progress("Scoring", case_count) as advance:
        for sampling, members in regions.items():
            is_coregistered = coregister and sampling == REAL_SAMPLING
            scorer = _SamplingScorer(
                sampling,
                scale,
                entries,
                comparison,
                output_directories,
                save_inputs,
                is_coregistered,
                worst_cases,
                advance,
            )
            pooled, rows = scorer.score_regions(members)
            pooled_rows += pooled
            region_rows += rows
    return pooled_rows + region_rows, worst_cases.get_examples()
