import numpy as np
import pytest

from dem_jax.evaluation.bootstrap import BootstrapAccumulator, summarize_draws

VALUES = np.random.default_rng(0).normal(size=625)  # more units than an accumulator buffers


def compute_mean(values):
    accumulator = BootstrapAccumulator(len(values))
    for value in values:
        accumulator.add_unit(10**6 * np.array([value, 1]))  # the pixel count must not narrow the interval
    sums, counts = accumulator.compute_totals().T
    return {"mean": sums / counts}


def test_interval_resamples_units():
    row = summarize_draws(compute_mean(VALUES), compute_mean(VALUES))
    assert row["mean"] == pytest.approx(VALUES.mean())
    assert row["mean_high"] - row["mean_low"] == pytest.approx(2 * 1.96 * VALUES.std() / 25, rel=0.1)


def test_differences_are_paired():
    row = summarize_draws(compute_mean(VALUES), compute_mean(VALUES - 2))
    assert [row[f"mean_diff{suffix}"] for suffix in ("", "_low", "_high")] == pytest.approx([2, 2, 2])


def test_one_unit_has_no_interval():
    assert np.isnan(summarize_draws(compute_mean(VALUES[:1]), compute_mean(VALUES[:1]))["mean_low"])
