"""What `eval` compares, for either task: the seeds of each model, the baseline and the user's metrics."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dem_jax.errors import InputError
from dem_jax.evaluation.bootstrap import DERIVED_SUFFIXES, Metrics, average_seeds, divide_or_nan, summarize_draws

type MetricFunction = Callable[[np.ndarray, np.ndarray, np.ndarray], Any]
type MethodKey = tuple[str, str]  # the name of an entry or of a model, and a method

COUNT_KEYS = ("seed_count", "parameter_count")
_LABEL_KEYS = ("sampling", "output", "region", "model", "method")


def encode_means(values: Collection[float], weight: float) -> np.ndarray:
    """Return the additive statistics, [2 * len(values)], of weighted means. A NaN value has a weight of 0."""
    return np.ravel([(0, 0) if np.isnan(value) else (value * weight, weight) for value in values])


def decode_means(names: Collection[str], totals: np.ndarray) -> dict[str, np.ndarray]:
    """Return each weighted mean, [draws], from sums of `encode_means`, [draws, 2 * len(names)]."""
    return {name: divide_or_nan(totals[:, 2 * index], totals[:, 2 * index + 1]) for index, name in enumerate(names)}


def _create_read_only_view(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


@dataclass(frozen=True)
class Comparison:
    """How the scores of entries become rows. An entry is one trained model, or one directory of predictions.

    Attributes:
        entry_names: The entries of each model, by the model's name. A directory of seeds has one for each seed.
        parameter_counts: By model. It is None for a directory of predictions.
        baseline: The model that differences are taken from, or None for the task's default.
        metric_functions: The user's metrics, by name.
        columns: The keys that tables show, or none for the default ones.
    """

    entry_names: Mapping[str, Sequence[str]]
    parameter_counts: Mapping[str, int | None]
    baseline: str | None
    metric_functions: Mapping[str, MetricFunction]
    columns: Sequence[str]

    @property
    def first_entry_names(self) -> dict[str, str]:
        """The entry that represents each model in figures, by the model's name."""
        return {model: names[0] for model, names in self.entry_names.items()}

    def check_names(self, builtin_metrics: Collection[str], builtin_baselines: Collection[str]) -> None:
        """Raise InputError for an unknown baseline or column, or for a metric whose name is a key of the rows."""
        baselines = [*self.entry_names, *builtin_baselines]
        if self.baseline is not None and self.baseline not in baselines:
            raise InputError(f"baseline must be a model, or one of {', '.join(baselines)}; got {self.baseline!r}")
        metric_names = [*builtin_metrics, *self.metric_functions]
        derived_keys = [f"{name}_{suffix}" for name in metric_names for suffix in DERIVED_SUFFIXES]
        for name, function in self.metric_functions.items():
            if not isinstance(name, str) or not callable(function):
                raise InputError(f"metrics must map names to functions; got {name!r}: {function!r}")
            if name in (*_LABEL_KEYS, *COUNT_KEYS, *builtin_metrics, *derived_keys):
                raise InputError(f"metrics has the name {name!r}, which is already a key of the rows")
        columns = [*metric_names, *COUNT_KEYS]
        for name in self.columns:
            if name not in columns:
                raise InputError(f"each of columns must be one of {', '.join(columns)}; got {name!r}")

    def compute_user_statistics(self, prediction: np.ndarray, target: np.ndarray, valid: np.ndarray) -> np.ndarray:
        """Return `encode_means` of the user's metrics on one raster, weighted by its valid pixel count."""
        valid_count = int(valid.sum())
        values = []
        for name, function in self.metric_functions.items():
            result = function(*map(_create_read_only_view, (prediction, target, valid))) if valid_count else np.nan
            value = np.asarray(result)
            if value.ndim or value.dtype.kind not in "biuf":
                raise InputError(
                    f"metrics[{name!r}] must return one number; got {type(result).__name__} of shape {value.shape}"
                )
            values.append(float(value))
        return encode_means(values, valid_count)

    def create_rows(
        self,
        labels: Mapping[str, str],
        entry_metrics: Mapping[MethodKey, Metrics],
        select_baseline: Callable[[str, Sequence[MethodKey]], MethodKey],
        builtin_parameter_counts: Mapping[MethodKey, int],
    ) -> list[dict[str, Any]]:
        """Return a row for each model and method, with the mean over the model's seeds.

        Args:
            labels: The leading keys of each row.
            entry_metrics: The metrics of each entry and method, and of each built-in baseline.
            select_baseline: Given a row's method and the keys of all rows, returns the key of its baseline.
            builtin_parameter_counts: Has a key for each built-in baseline.
        """
        model_names = {entry: model for model, names in self.entry_names.items() for entry in names}
        seed_metrics: dict[MethodKey, list[Metrics]] = {}
        for (name, method), values in entry_metrics.items():
            model = name if (name, method) in builtin_parameter_counts else model_names[name]
            seed_metrics.setdefault((model, method), []).append(values)
        model_indices = {model: index for index, model in enumerate(self.entry_names)}
        means = {key: average_seeds(seeds, model_indices.get(key[0], 0)) for key, seeds in seed_metrics.items()}
        rows = []
        for (model, method), seeds in seed_metrics.items():
            row: dict[str, Any] = {**labels, "model": model, "method": method}
            row |= summarize_draws(means[model, method], means[select_baseline(method, list(means))])
            if len(seeds) > 1:
                row |= {f"{name}_std": float(np.std([seed[name][0] for seed in seeds], ddof=1)) for name in seeds[0]}
            row["seed_count"] = len(seeds)
            row["parameter_count"] = builtin_parameter_counts.get((model, method), self.parameter_counts.get(model))
            rows.append(row)
        return rows
