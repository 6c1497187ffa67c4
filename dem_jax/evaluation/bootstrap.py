"""Bootstrap intervals. They resample whole sites or tiles, because the errors of neighbouring pixels are correlated."""

import functools
import warnings
from collections.abc import Mapping, Sequence

import numpy as np

type Metrics = Mapping[str, np.ndarray]  # each of shape [1 + draws]: the estimate, and then its value in each draw

INTERVAL_SUFFIXES = ("low", "high", "diff", "diff_low", "diff_high")
DERIVED_SUFFIXES = (*INTERVAL_SUFFIXES, "std")
_DRAW_COUNT = 1000
_MAX_BUFFERED_UNITS = 256


def divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return the quotient, with NaN where `denominator` is 0."""
    return numerator / np.where(denominator == 0, np.nan, denominator)


@functools.lru_cache(2)
def _draw_unit_weights(unit_count: int) -> np.ndarray:
    """Return how often each draw has each unit, [1 + draws, units]. Row 0 is all ones. One unit has no draws."""
    rng = np.random.default_rng(0)
    weights = np.ones((1 + (_DRAW_COUNT if unit_count > 1 else 0), unit_count), np.uint8)
    for row in weights[1:]:
        row[:] = rng.multinomial(unit_count, np.full(unit_count, 1 / unit_count))
    return weights


class BootstrapAccumulator:
    """Sums additive statistics over units, for each draw. Accumulators with one `unit_count` share their draws."""

    def __init__(self, unit_count: int) -> None:
        self._weights = _draw_unit_weights(unit_count)
        self._buffer: list[np.ndarray] = []
        self._flushed_count = 0
        self._flushed_totals: np.ndarray | float = 0.0

    def add_unit(self, statistics: np.ndarray) -> None:
        """Add the statistics, [values], of the next unit."""
        if len(self._buffer) == _MAX_BUFFERED_UNITS:
            self._flushed_totals = self.compute_totals()
            self._flushed_count += len(self._buffer)
            self._buffer.clear()
        self._buffer.append(statistics)

    def compute_totals(self) -> np.ndarray:
        """Return the sums, [1 + draws, values]. Row 0 is the plain sum."""
        weights = self._weights[:, self._flushed_count : self._flushed_count + len(self._buffer)]
        return self._flushed_totals + weights.astype(float) @ np.array(self._buffer, float)


def average_seeds(seeds: Sequence[Metrics], model_index: int) -> Metrics:
    """Return the mean over `seeds`, which each draw resamples with replacement.

    Models with different values of `model_index` get independent draws, because their seeds are not paired.
    """
    seed_count = len(seeds)
    if seed_count == 1:
        return seeds[0]
    rng = np.random.default_rng([1, model_index])
    counts = rng.multinomial(seed_count, np.full(seed_count, 1 / seed_count), _DRAW_COUNT)
    weights = np.vstack([np.ones(seed_count), counts]).T / seed_count
    return {name: (weights * np.array([seed[name] for seed in seeds])).sum(0) for name in seeds[0]}


def _compute_interval(values: np.ndarray) -> list[float]:
    if len(values) == 1:
        return [np.nan, np.nan]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a metric may be NaN in every draw
        return list(np.nanpercentile(values[1:], [2.5, 97.5]))


def summarize_draws(metrics: Metrics, baseline_metrics: Metrics) -> dict[str, float]:
    """Return each metric's estimate, and the values that `INTERVAL_SUFFIXES` name under `<metric>_<suffix>`.

    Those are the 95% interval, the difference from the baseline, and the interval of that paired difference.
    """
    row = {name: values[0] for name, values in metrics.items()}
    for name, values in metrics.items():
        differences = values - baseline_metrics[name]
        parts = [*_compute_interval(values), differences[0], *_compute_interval(differences)]
        row |= {f"{name}_{suffix}": value for suffix, value in zip(INTERVAL_SUFFIXES, parts, strict=True)}
    return {name: float(value) for name, value in row.items()}
