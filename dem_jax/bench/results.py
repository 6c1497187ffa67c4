"""Turns the runners' rounds into rows: medians, rates, and ratios with their intervals."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.stats

from dem_jax.bench.cost import StepCost
from dem_jax.bench.rounds import MIN_ROUND_COUNT, RoundLog
from dem_jax.bench.worker import RunnerReport

REFERENCE_RUNNER = "jax"
_MAX_EXCESS_CORES = 0.5  # beyond the thread count, which leaves room for dispatch

type Row = dict[str, Any]


class Measurement(NamedTuple):
    """Everything that was measured for one runner."""

    log: RoundLog
    report: RunnerReport


class Results(NamedTuple):
    """The rows, the library versions, and the labels and the "reason" of each runner that failed."""

    rows: list[Row]
    versions: dict[str, str]
    omitted: list[Row]


def compute_ratio_interval(
    seconds: Sequence[float], reference_seconds: Sequence[float]
) -> tuple[float, float] | tuple[None, None]:
    """Return the 95% percentile bootstrap interval of the ratio of the medians, or Nones if rounds are too few."""
    if min(len(seconds), len(reference_seconds)) < MIN_ROUND_COUNT:
        return None, None

    def compute_ratio(numerators: np.ndarray, denominators: np.ndarray, axis: int) -> np.ndarray:
        return np.median(numerators, axis) / np.median(denominators, axis)

    samples = (seconds, reference_seconds)
    interval = scipy.stats.bootstrap(samples, compute_ratio, method="percentile", rng=0).confidence_interval
    return float(interval.low), float(interval.high)


def _find_no_ratio_reason(
    name: str, reference_name: str, measurements: Mapping[str, Measurement], is_cpu: bool
) -> str | None:
    """Return why the times of two runners cannot be compared, or None if they can."""
    for runner in (reference_name, name):
        log, report = measurements[runner]
        if log.is_abandoned:
            return f"the machine was busy: {log.describe_contention()} of {runner}"
        own_cores = statistics.median(entry.own_cores for entry in log.rounds)
        if is_cpu and own_cores > report.thread_count + _MAX_EXCESS_CORES:
            return f"{runner} used {own_cores:.1f} cores, although its thread count is {report.thread_count}"
    thread_count = measurements[name].report.thread_count
    reference_count = measurements[reference_name].report.thread_count
    if is_cpu and thread_count != reference_count:
        return f"the thread counts differ: {thread_count} for {name} and {reference_count} for {reference_name}"
    return None


def _compare_with_reference(name: str, measurements: Mapping[str, Measurement], is_cpu: bool) -> Row:
    has_reference = REFERENCE_RUNNER in measurements
    reason = _find_no_ratio_reason(name, REFERENCE_RUNNER if has_reference else name, measurements, is_cpu)
    row: Row = {"versus_jax": None, "versus_jax_low": None, "versus_jax_high": None, "no_ratio_reason": reason}
    if reason or not has_reference:
        return row
    seconds = measurements[name].log.step_seconds
    reference_seconds = measurements[REFERENCE_RUNNER].log.step_seconds
    row["versus_jax"] = statistics.median(seconds) / statistics.median(reference_seconds)
    if name != REFERENCE_RUNNER:
        row["versus_jax_low"], row["versus_jax_high"] = compute_ratio_interval(seconds, reference_seconds)
    return row


def _compute_compile_cost(name: str, measurements: Mapping[str, Measurement], is_cpu: bool) -> Row:
    log, report = measurements[name]
    row: Row = {"compile_seconds": None, "break_even_steps": None}
    if report.setup_seconds is None:
        return row
    median = statistics.median(log.step_seconds)
    row["compile_seconds"] = max(0.0, report.setup_seconds - report.steps_per_call * median)
    if "torch-eager" in measurements and not _find_no_ratio_reason(name, "torch-eager", measurements, is_cpu):
        saved_seconds = statistics.median(measurements["torch-eager"].log.step_seconds) - median
        row["break_even_steps"] = row["compile_seconds"] / saved_seconds if saved_seconds > 0 else None
    return row


def create_rows(
    labels: Mapping[str, str],
    measurements: Mapping[str, Measurement],
    cost: StepCost,
    batch_size: int,
    is_cpu: bool,
    matmul_rate: float | None = None,
) -> list[Row]:
    """Return a row for each runner of one experiment. docs/benchmarks.md lists the keys.

    Args:
        labels: The "case", "dtype" and "input".
        matmul_rate: The device's FLOP/s on a large matrix product.
    """
    rows = []
    for name, (log, report) in measurements.items():
        seconds = log.step_seconds
        median = statistics.median(seconds)
        flop_rate = cost.flop_count / median
        row = {
            "case": labels["case"],
            "runner": name,
            **labels,
            "seconds": median,
            "spread": 100 * (max(seconds) - min(seconds)) / median if len(seconds) > 1 else None,
            **_compare_with_reference(name, measurements, is_cpu),
            "samples_per_second": batch_size / median,
            "flop_count": cost.flop_count,
            "flops_per_second": flop_rate,
            "matmul_share": 100 * flop_rate / matmul_rate if matmul_rate and not log.is_abandoned else None,
            "parameter_count": cost.parameter_count,
            **_compute_compile_cost(name, measurements, is_cpu),
            "peak_mb": report.peak_bytes and report.peak_bytes / 1e6,
            "thread_count": report.thread_count,
            "steps_per_call": report.steps_per_call,
            "precision_flags": report.precision_flags,
            "rounds": [entry._asdict() for entry in log.rounds],
        }
        rows.append(row)
    return rows
