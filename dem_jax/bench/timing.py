"""Compiles the runners side by side, checks that they agree, and times them one at a time."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dem_jax.bench import scheduling
from dem_jax.bench.results import Measurement, Results, Row, create_rows
from dem_jax.bench.rounds import RoundLog
from dem_jax.bench.scheduling import Experiment, MemoryBudget
from dem_jax.bench.worker import FirstStep, RunnerError, Worker, WorkerProcess
from dem_jax.bench.workload import Workload, get_framework
from dem_jax.errors import DemJaxError

_logger = logging.getLogger("dem_jax")


class TimingOptions(NamedTuple):
    """The arguments `rounds`, `threads` and `jobs` of `benchmark`, and the memory that the runners may use."""

    round_count: int | None
    thread_count: int
    job_count: int
    budget: MemoryBudget


def check_agreement(first_steps: Mapping[str, FirstStep], workload: Workload, is_comparable: bool = True) -> None:
    """Raise `DemJaxError` if a runner's device or result differs from the first runner's.

    Args:
        first_steps: By runner name.
        workload: Determines the tolerance, and whether a result is an output or a loss and a gradient norm.
        is_comparable: False compares only the devices, for networks with dropout.
    """
    (reference_name, reference), *others = first_steps.items()
    is_full_precision = workload.dtype == "float32" and (reference.device == "cpu" or not workload.allow_tf32)
    tolerance = 2e-3 if is_full_precision else 0.1
    expected = reference.result
    magnitude = np.abs(expected) if workload.loss else np.abs(expected).max()
    for name, step in others:
        if (step.device == "cpu") != (reference.device == "cpu"):
            raise DemJaxError(f"{reference_name} runs on {reference.device} but {name} on {step.device}")
        error = np.max(np.abs(step.result - expected) / magnitude)
        if is_comparable and not error < tolerance:
            quantity = "the loss or the gradient" if workload.loss else "the output"
            raise DemJaxError(
                f"{name} and {reference_name} disagree on {quantity} by {error:.2%}, so they are not timed"
            )


class _ExperimentTimer:
    """Times the compiled runners of one experiment. One that fails is omitted, unless it is the first."""

    def __init__(self, experiment: Experiment, options: TimingOptions, stack: contextlib.ExitStack) -> None:
        self._experiment = experiment
        self._options = options
        self._processes = {
            name: stack.enter_context(contextlib.closing(WorkerProcess(name, options.thread_count)))
            for name in experiment.runners
        }
        self._compilations: dict[str, Future[Any]] = {}
        self._first_steps: dict[str, FirstStep] = {}
        self._measurements: dict[str, Measurement] = {}
        self._matmul_rates: dict[str, float] = {}  # by framework
        self._omitted: list[Row] = []

    def _submit_compilation(self, name: str) -> Future[Any]:
        workload = self._experiment.workloads[get_framework(name)]
        self._compilations[name] = self._processes[name].submit_call(Worker.compile_runner, name, workload)
        return self._compilations[name]

    def list_compile_tasks(self) -> list[scheduling.CompileTask]:
        step_bytes = self._experiment.cost.memory_bytes
        return [
            scheduling.CompileTask(name, step_bytes, functools.partial(self._submit_compilation, name))
            for name in self._experiment.runners
        ]

    @contextlib.contextmanager
    def _omit_on_error(self, name: str, logs: dict[str, RoundLog]) -> Iterator[None]:
        """If the runner `name` fails, end its process and remove it from `logs`."""
        try:
            yield
        except RunnerError as error:
            if name == self._experiment.runners[0]:
                raise
            _logger.warning(f"{self._experiment.case}: {error}; it is left out of this table")
            self._omitted.append({**self._experiment.labels, "runner": name, "reason": str(error)})
            self._processes[name].close()
            del logs[name]

    def _time_interleaved(self, names: Sequence[str], trace_directory: Path | None) -> None:
        """Time the runners `names` in alternating rounds, and end their processes."""
        experiment = self._experiment
        logs = {name: RoundLog(self._options.round_count) for name in names}
        for name in names:
            with self._omit_on_error(name, logs):
                self._processes[name].get_result(self._compilations[name])
                self._first_steps[name] = self._processes[name].call_method(Worker.run_first_step)
        check_agreement(self._first_steps, experiment.workloads["jax"], experiment.is_comparable)

        order = list(names)
        while not all(log.is_finished for log in logs.values()):
            for name in order:
                if name in logs and not logs[name].is_finished:
                    with self._omit_on_error(name, logs):
                        logs[name].rounds.append(self._processes[name].call_method(Worker.time_round))
            order = order[1:] + order[:1]

        for name, log in logs.items():
            process = self._processes[name]
            self._measurements[name] = Measurement(log, process.call_method(Worker.get_report))
            if trace_directory:
                process.call_method(Worker.write_trace, trace_directory / name)
            if get_framework(name) not in self._matmul_rates:
                self._matmul_rates[get_framework(name)] = process.call_method(Worker.measure_matmul_rate)
            process.close()

    def time_runners(self, process_count: int, trace_directory: Path | None) -> Results:
        """Time every runner, while `process_count` worker processes are alive in all."""
        experiment = self._experiment
        for names in scheduling.group_runners(experiment, self._options.budget, process_count):
            self._time_interleaved(names, trace_directory)
        batch_size = len(experiment.workloads["jax"].batch["input"])
        is_cpu = self._first_steps[experiment.runners[0]].device == "cpu"
        matmul_rate = max(self._matmul_rates.values()) if all(self._matmul_rates.values()) else None
        rows = create_rows(experiment.labels, self._measurements, experiment.cost, batch_size, is_cpu, matmul_rate)
        versions: dict[str, str] = {}
        for measurement in self._measurements.values():
            versions |= measurement.report.versions
        return Results(rows, versions, self._omitted)


def time_experiments(
    experiments: Sequence[Experiment], options: TimingOptions, trace_directories: Sequence[Path | None]
) -> list[Results]:
    """Compile every runner of `experiments`, each in its own process, and then time them.

    Returns:
        The results of each experiment.
    """
    with contextlib.ExitStack() as stack:
        timers = [_ExperimentTimer(experiment, options, stack) for experiment in experiments]
        tasks = [task for timer in timers for task in timer.list_compile_tasks()]
        scheduling.run_compile_tasks(tasks, options.job_count, options.budget.get_step_bytes(len(tasks)))
        return [
            timer.time_runners(scheduling.count_processes(experiments[index:]), trace_directories[index])
            for index, timer in enumerate(timers)
        ]
