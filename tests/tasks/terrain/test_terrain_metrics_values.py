import numpy as np
import pytest

from dem_jax.tasks.terrain import metrics

RAMP = np.tile(np.arange(50.0) * 2, (40, 1))


def compute_all_metrics(estimate, target=RAMP):
    reference = metrics.Reference(target, target + 4, (5, 2))
    errors = reference.compute_errors(estimate, np.full(target.shape, 1.6))
    totals = metrics.apply_peak_height(errors.statistics[None], np.ptp(reference.height_range))
    values = {name: draws[0] for name, draws in metrics.compute_metrics(totals).items()}
    return values | metrics.compute_quantiles(errors.histogram)


def test_constant_error():
    expected = {"cut": 25, "rmse": 3, "bias": 3, "mae": 3, "nmad": 0, "le95": 3, "psnr": 20 * np.log10(98 / 3)}
    expected |= {"slope": 0, "aspect": 0, "curvature": 0, "new_pits": 0, "coverage": 100}
    assert compute_all_metrics(RAMP + 3) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("estimate", "name", "expected"), [(0 * RAMP, "slope", 45), (-RAMP, "aspect", 180), (RAMP + 3.3, "coverage", 0)]
)
def test_shape_errors_and_coverage(estimate, name, expected):
    assert compute_all_metrics(estimate)[name] == pytest.approx(expected)


def test_new_pits_per_square_kilometre():
    estimate = RAMP.copy()
    estimate[20, 20] -= 9
    assert compute_all_metrics(estimate)["new_pits"] == pytest.approx(1 / 0.02)


def test_gap_in_an_estimate_is_scored_as_cubic():
    estimate = RAMP.copy()
    estimate[:10] = np.nan
    assert compute_all_metrics(estimate)["mae"] == pytest.approx(1)


def test_histograms_approximate_the_quantiles():
    values = np.random.default_rng(0).normal(2, 0.7, (200, 200))
    errors = metrics.Reference(0 * values, values, (1, 1)).compute_errors(values)
    exact = {"nmad": 1.4826 * np.median(np.abs(values - np.median(values))), "le95": np.quantile(np.abs(values), 0.95)}
    assert metrics.compute_quantiles(errors.histogram) == pytest.approx(exact, rel=5e-4)
    pooled = metrics.compute_metrics(errors.statistics[None])
    assert {name: pooled[name][0] for name in exact} == pytest.approx(exact, rel=5e-3)
