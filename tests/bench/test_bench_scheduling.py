"""Which runners compile and are timed together, with worker processes replaced by a recorder."""

import concurrent.futures
import functools

import numpy as np
import pytest

from dem_jax.bench import scheduling, timing
from dem_jax.bench.cost import StepCost
from dem_jax.bench.rounds import Round
from dem_jax.bench.scheduling import CompileTask, Experiment, MemoryBudget
from dem_jax.bench.worker import FirstStep, RunnerError, RunnerReport
from dem_jax.bench.workload import RUNNERS, Workload

CPU = MemoryBudget(16e9, None)
LARGE_GPU = MemoryBudget(96e9, 60e9)
SMALL_GPU = MemoryBudget(96e9, 18e9)


def create_experiment(memory_bytes, runners=RUNNERS):
    workload = Workload(None, None, "float32", True, {"input": np.zeros((1, 2, 2, 1))})
    return Experiment("own-infer", runners, {"jax": workload, "torch": workload}, True, StepCost(1, 1, memory_bytes))


@pytest.mark.parametrize(
    ("budget", "expected"),
    [(CPU, [1] * 6), (LARGE_GPU, [6]), (SMALL_GPU, [1, 3, 2]), (MemoryBudget(30e9, 60e9), [2, 2, 2])],
)
def test_group_experiments_fits_memory(budget, expected):
    experiments = [create_experiment(size) for size in (30e9, *[2e9] * 5)]
    assert [len(group) for group in scheduling.group_experiments(experiments, budget)] == expected


@pytest.mark.parametrize(("job_count", "step_bytes", "expected_count"), [(2, 1, 2), (8, 1, 4), (8, 4, 2), (8, 11, 1)])
def test_compile_tasks_respect_jobs_and_memory(monkeypatch, job_count, step_bytes, expected_count):
    running_counts = []

    def finish_first_future(futures, return_when):
        running_counts.append(len(futures))
        return [next(iter(futures))], []

    monkeypatch.setattr(concurrent.futures, "wait", finish_first_future)
    scheduling.run_compile_tasks([CompileTask("torch-compile", step_bytes, object)] * 4, job_count, 10)
    assert max(running_counts) == expected_count
    assert len(running_counts) == 4


class RecordingProcess:
    """Stands in for `WorkerProcess`. It raises `RunnerError` at the call `failing_event`."""

    def __init__(self, events, failing_event, name, thread_count):
        self.events = events
        self.failing_event = failing_event
        self.name = name

    def submit_call(self, method, *arguments):
        event = (self.name, method.__name__)
        self.events.append(event)
        results = {
            "run_first_step": FirstStep(np.ones(1), "gpu"),
            "time_round": Round(1, 1, 1, 0, 0, False),
            "get_report": RunnerReport(1, 1, {}, {}),
            "measure_matmul_rate": 1e9,
        }
        future = concurrent.futures.Future()
        if event == self.failing_event:
            future.set_exception(RunnerError(f"{self.name} failed"))
        else:
            future.set_result(results.get(method.__name__))
        return future

    def get_result(self, future):
        return future.result()

    def call_method(self, method, *arguments):
        return self.submit_call(method, *arguments).result()

    def close(self):
        self.events.append((self.name, "close"))


def record_experiments(monkeypatch, memory_bytes, failing_event=None, experiment_count=1):
    events = []
    monkeypatch.setattr(timing, "WorkerProcess", functools.partial(RecordingProcess, events, failing_event))
    experiments = [create_experiment(memory_bytes, ["jax", "torch-graph"])] * experiment_count
    results = timing.time_experiments(experiments, timing.TimingOptions(2, 1, 4, LARGE_GPU), [None] * experiment_count)
    return events, results


def test_all_runners_compile_before_any_is_timed(monkeypatch):
    events, _ = record_experiments(monkeypatch, 1e9, experiment_count=2)
    assert [method for _, method in events[:4]] == ["compile_runner"] * 4


def test_small_runners_alternate_rounds(monkeypatch):
    events, _ = record_experiments(monkeypatch, 1e9)
    assert [name for name, method in events if method == "time_round"] == ["jax", "torch-graph", "torch-graph", "jax"]


def test_large_runner_exits_before_the_next_runs(monkeypatch):
    events, _ = record_experiments(monkeypatch, 40e9)
    assert events.index(("jax", "close")) < events.index(("torch-graph", "run_first_step"))


@pytest.mark.parametrize("method", ["compile_runner", "run_first_step", "time_round"])
def test_failed_runner_is_omitted_with_reason(monkeypatch, method):
    _, (result,) = record_experiments(monkeypatch, 1e9, ("torch-graph", method))
    assert [row["runner"] for row in result.rows] == ["jax"]
    assert [entry["reason"] for entry in result.omitted] == ["torch-graph failed"]


def test_failed_first_runner_raises(monkeypatch):
    with pytest.raises(RunnerError, match="jax failed"):
        record_experiments(monkeypatch, 1e9, ("jax", "compile_runner"))
