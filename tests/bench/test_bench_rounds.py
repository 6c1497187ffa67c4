"""The load check, the repetition of rounds and the ratios, on given measurements."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from dem_jax.bench import load
from dem_jax.bench.cost import StepCost
from dem_jax.bench.results import Measurement, create_rows
from dem_jax.bench.rounds import Round, RoundLog, RoundTimer
from dem_jax.bench.tables import print_benchmark
from dem_jax.bench.worker import RunnerReport


def create_round(seconds, is_contended=False):
    return Round(seconds, 1, 1.0, float(is_contended), 0.0, is_contended)


def create_measurement(step_seconds, contended_count=0, thread_count=2):
    rounds = [*map(create_round, step_seconds), *[create_round(99, is_contended=True)] * contended_count]
    return Measurement(RoundLog(None, rounds), RunnerReport(thread_count, 1, {}, {}, 10, 1e9))


def compare_measurements(jax_measurement, torch_measurement, is_cpu=True):
    labels = {"case": "own-train", "dtype": "float32", "input": "4×8×8"}
    measurements = {"jax": jax_measurement, "torch-eager": torch_measurement}
    return create_rows(labels, measurements, StepCost(1000, 10, 0), 4, is_cpu)


@pytest.mark.parametrize(
    ("cpu_load", "core_count", "spare_count", "expected"),
    [
        ((1.9, 0.05, 0.02), 2, 0, False),
        ((1.2, 0.8, 0), 2, 0, True),
        ((1.6, 0, 0.4), 2, 0, True),
        ((1, 1, 0), 1, 1, False),
        ((63, 1, 0), 64, 0, True),
        ((63, 0.2, 0.8), 64, 0, False),
    ],
    ids=["quiet", "busy_loop", "steal", "spare_core", "one_of_many_cores", "little_steal"],
)
def test_is_contended(cpu_load, core_count, spare_count, expected):
    assert load.is_contended(load.CpuLoad(*cpu_load), core_count, spare_count) == expected


def test_cpu_load_excludes_own_time():
    cpu_load = load.compute_cpu_load(load.CpuSnapshot(10, 5, 100, 1), load.CpuSnapshot(12, 7, 103, 1.5))
    assert cpu_load == (1, 0.5, 0.25)


def test_cpu_snapshot_counts_only_allowed_cpus(monkeypatch):
    times = [SimpleNamespace(user=value, system=value, idle=1000, steal=value / 10) for value in (10, 20, 40)]
    monkeypatch.setattr(load.psutil, "cpu_times", lambda percpu: times)
    monkeypatch.setattr(load, "list_allowed_cpus", lambda: [0, 2])
    assert load.take_cpu_snapshot()[2:] == (100, 5)


@pytest.mark.slow
def test_cpu_load_includes_another_process():
    start = load.take_cpu_snapshot()
    subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 1: pass"], check=True)
    end = load.take_cpu_snapshot()
    assert load.compute_cpu_load(start, end).other_cores * (end.wall - start.wall) > 0.5


def test_round_timer_dispatches_many_calls_in_one_round():
    call_counts = []
    timer = RoundTimer(call_counts.append, steps_per_call=10, thread_count=1, is_cpu=True)
    timer.warm_up()
    call_counts.clear()
    timed_round = timer.time_round()
    (call_count,) = call_counts
    assert call_count > 1
    assert timed_round.step_count == 10 * call_count


def test_round_log_repeats_contended_rounds():
    log = RoundLog(2, [create_round(1), *[create_round(9, is_contended=True)] * 3])
    assert not log.is_finished
    log.rounds.append(create_round(2))
    assert log.is_finished
    assert log.step_seconds == [1, 2]


def test_round_log_time_budget_keeps_three_rounds():
    assert not RoundLog(None, [create_round(60)] * 2).is_finished
    assert RoundLog(None, [create_round(60)] * 3).is_finished
    assert not RoundLog(4, [create_round(60)] * 3).is_finished


def test_row_has_ratio_interval_and_rates():
    _, row = compare_measurements(create_measurement([0.9, 1, 1.1]), create_measurement([1.8, 2, 2.2], 1))
    assert row["versus_jax"] == 2
    assert (row["versus_jax_low"], row["versus_jax_high"]) == pytest.approx((1.8 / 1.1, 2.2 / 0.9))
    assert row["samples_per_second"] == 2
    assert row["flops_per_second"] == 500
    assert [entry["seconds"] for entry in row["rounds"]] == [1.8, 2, 2.2, 99]


def test_row_has_no_interval_for_two_rounds():
    _, row = compare_measurements(create_measurement([1, 1]), create_measurement([2, 2]))
    assert row["versus_jax_low"] is None


@pytest.mark.parametrize(("jax_count", "torch_count"), [(4, 0), (0, 4)])
def test_persistent_contention_withholds_ratios(jax_count, torch_count, capsys):
    rows = compare_measurements(create_measurement([1], jax_count), create_measurement([2], torch_count))
    assert rows[1]["versus_jax"] is None
    assert rows[0]["break_even_steps"] is None
    print_benchmark({"device": "cpu", "versions": {}, "rows": rows, "omitted": []})
    output = capsys.readouterr().out
    assert "No ratio, because the machine was busy: other processes used 1.00 cores" in output
    assert "times as fast" not in output


def test_unequal_threads_withhold_ratio_on_cpu_only():
    measurements = (create_measurement([1]), create_measurement([2], thread_count=1))
    _, row = compare_measurements(*measurements)
    assert row["versus_jax"] is None
    assert row["no_ratio_reason"] == "the thread counts differ: 1 for torch-eager and 2 for jax"
    assert compare_measurements(*measurements, is_cpu=False)[1]["versus_jax"] == 2


def test_table_names_fastest_torch_and_omitted_runners(capsys):
    rows = compare_measurements(create_measurement([1] * 3), create_measurement([2] * 3))
    omitted = [rows[0] | {"runner": "torch-compile", "reason": "torch-compile was killed"}]
    print_benchmark({"device": "cpu", "versions": {}, "rows": rows, "omitted": omitted})
    output = capsys.readouterr().out
    assert "jax is 2.00 (2.00 to 2.00) times as fast as torch-eager" in output
    assert "Omitted: torch-compile was killed" in output


def test_runner_that_exceeds_its_threads_withholds_ratio():
    jax_measurement = create_measurement([], thread_count=1)
    jax_measurement.log.rounds.append(create_round(1)._replace(own_cores=1.9))
    _, row = compare_measurements(jax_measurement, create_measurement([2], thread_count=1))
    assert row["no_ratio_reason"] == "jax used 1.9 cores, although its thread count is 1"
