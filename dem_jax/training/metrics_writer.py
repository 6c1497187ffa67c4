"""A run's metrics, as JSON lines, TensorBoard events, callbacks and lines of progress."""

import contextlib
import json
import logging
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dem_jax._internal.atomic_write import write_text
from dem_jax.config import TrainingConfig
from dem_jax.errors import TrainingError

type Callback = Callable[[int, dict[str, float]], object]

FILE_NAME = "metrics.jsonl"
MAX_CONSECUTIVE_NONFINITE_STEPS = 10

_log = logging.getLogger("dem_jax")


def read_metrics(run_directory: Path) -> list[dict[str, float]]:
    """Return the records of a run, without any line that a crash has damaged."""
    path = run_directory / FILE_NAME
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):
            records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict) and "step" in record]


class MetricsWriter:
    """Averages the metrics of training steps over each logging interval, and writes every record.

    Attributes:
        progress_note: The latest loss and rate, for the progress bar.
        callback_error: The first exception of a callback. The loop saves a checkpoint and then raises it.
    """

    def __init__(
        self, title: str, settings: TrainingConfig, callbacks: Sequence[Callback], file: Any, board: Any
    ) -> None:
        self._title = title
        self._settings = settings
        self._callbacks = callbacks
        self._file = file
        self._board = board
        self._steps: list[dict[str, Any]] = []
        self._seconds = 0.0
        self._input_seconds = 0.0
        self._nonfinite_count = 0
        self.progress_note = ""
        self.callback_error: Exception | None = None

    def _write_record(self, step: int, metrics: Mapping[str, Any]) -> None:
        if self._file is None:
            return
        record = {name: np.asarray(value).item() for name, value in metrics.items() if math.isfinite(value)}
        self._file.write(json.dumps({"step": step, **record}) + "\n")
        self._board.add_scalars(step, record)
        for callback in () if self.callback_error else self._callbacks:
            try:
                callback(step, dict(record))
            except Exception as error:
                self.callback_error = error
                return

    def add_steps(
        self,
        steps: range,
        metrics: Mapping[str, np.ndarray],
        seconds: float,
        input_seconds: float,
        get_learning_rate: Callable[[int], float | None],
    ) -> None:
        """Add the `metrics` of one call, which took `seconds`, of which it waited `input_seconds` for its batches."""
        for index, step in enumerate(steps):
            self._steps.append({name: values[index] for name, values in metrics.items()})
            self._seconds += seconds / len(steps)
            self._input_seconds += input_seconds / len(steps)
            self._nonfinite_count = 0 if metrics["is_finite"][index] else self._nonfinite_count + 1
            has_diverged = self._nonfinite_count >= min(MAX_CONSECUTIVE_NONFINITE_STEPS, self._settings.steps)
            if has_diverged or step % self._settings.log_every == 0 or step == self._settings.steps:
                skipped_count = self._write_training_record(step, get_learning_rate(step))
                if skipped_count and not has_diverged:
                    _log.warning(f"{self._title}: skipped {skipped_count} non-finite steps up to step {step}")
            if has_diverged:
                raise TrainingError(
                    f"the loss was not finite for {self._nonfinite_count} steps in a row, up to step {step}. None of "
                    "them changed the weights. Check the data, or lower train.learning_rate"
                )

    def _write_training_record(self, step: int, learning_rate: float | None) -> int:
        finite_steps = [metrics for metrics in self._steps if metrics["is_finite"]]
        names = [name for name in ("loss", *self._steps[0]) if name != "is_finite"] if finite_steps else []
        record = {name: np.mean([metrics[name] for metrics in finite_steps], dtype=float) for name in names}
        rate = len(self._steps) * self._settings.batch / self._seconds
        skipped_count = len(self._steps) - len(finite_steps)
        record = ({} if learning_rate is None else {"learning_rate": learning_rate}) | record
        timing = {"samples_per_second": rate, "input_wait_fraction": self._input_seconds / self._seconds}
        self._write_record(step, record | timing | {"skipped_steps": skipped_count})
        self.progress_note = f"loss {record.get('loss', math.nan):.4g}, {rate:.1f} samples/s"
        self._steps = []
        self._seconds = 0
        self._input_seconds = 0
        return skipped_count

    def add_validation(self, step: int, metrics: dict[str, float], example: Mapping[str, np.ndarray]) -> None:
        """Record and print the validation `metrics`, and draw the `example` in TensorBoard."""
        self._write_record(step, metrics)
        if self._file is None:
            return
        self._board.add_example(step, example)
        text = ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
        print(f"{self._title}: step {step:,}/{self._settings.steps:,}, {text}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def open_metrics_writer(
    run_directory: Path, title: str, start_step: int, settings: TrainingConfig, callbacks: Sequence[Callback] = ()
) -> Iterator[MetricsWriter]:
    """Drop the records after `start_step`, whose steps will run again. Only the first process writes."""
    if jax.process_index():
        yield MetricsWriter(title, settings, (), None, None)
        return
    from dem_jax.training.tensorboard_writer import TensorBoardWriter  # not needed to read the records

    records = [record for record in read_metrics(run_directory) if start_step and record["step"] <= start_step]
    write_text(run_directory / FILE_NAME, "".join(json.dumps(record) + "\n" for record in records))
    with (
        (run_directory / FILE_NAME).open("a", buffering=1, encoding="utf-8") as file,
        contextlib.closing(TensorBoardWriter(run_directory / "tensorboard", start_step)) as board,
    ):
        yield MetricsWriter(title, settings, callbacks, file, board)
