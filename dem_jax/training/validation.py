"""Scores the weights on the same batches each time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dem_jax.data.loader import Batch
from dem_jax.errors import TrainingError
from dem_jax.models.adapter import Variables
from dem_jax.training.objective import Objective
from dem_jax.training.sharding import DataParallel
from dem_jax.training.spec import TrainingSpec


class ValidationResult(NamedTuple):
    """The metrics, and the "input", "prediction", "target" and "valid" [H, W, C] of one sample."""

    metrics: dict[str, float]
    example: dict[str, np.ndarray]


def compile_validation_step(objective: Objective, spec: TrainingSpec, parallel: DataParallel) -> Any:
    """Return the compiled `(variables, batch, step) -> (sums, example)`. The sums add up over batches."""

    def run_validation_step(variables: Variables, batch: Batch, step: Array) -> Any:
        batch = batch | {"step": jnp.full(len(batch["valid"]), step)}
        total, auxiliary, prediction = objective.compute_validation_loss(variables, batch)
        pixel_count = batch["valid"].sum(dtype=jnp.float32)
        weighted = {name: value * pixel_count for name, value in auxiliary.items()}
        statistics = spec.accumulate_statistics(prediction, batch)
        sums = (pixel_count, weighted | {"loss": total}, jax.tree.map(jnp.float32, statistics))
        example = {name: batch[name][0] for name in ("input", "target", "valid")} | {"prediction": prediction[0]}
        if not parallel.axis_name:
            return sums, example
        return lax.psum(sums, parallel.axis_name), jax.tree.map(
            lambda x: x[0], lax.all_gather(example, parallel.axis_name)
        )

    return parallel.compile_function(run_validation_step)


class Validator:
    """Computes "validation_loss", the loss's auxiliary scalars and the task's metrics on fixed `batches`."""

    def __init__(
        self, objective: Objective, spec: TrainingSpec, parallel: DataParallel, batches: Sequence[Batch]
    ) -> None:
        self._run_step = compile_validation_step(objective, spec, parallel)
        self._spec = spec
        self._batches = batches

    def compute_metrics(self, variables: Variables, step: int) -> ValidationResult:
        """Score `variables`, which are on the devices. The loss sees `step` in its batch."""
        results = [self._run_step(variables, batch, np.int32(step)) for batch in self._batches]
        batch_sums = jax.device_get([sums for sums, _ in results])
        pixel_count, losses, statistics = jax.tree.map(lambda *terms: float(np.sum(terms, dtype=float)), *batch_sums)
        if not pixel_count:
            raise TrainingError("the validation crops hold no valid pixel")
        metrics = {f"validation_{name}": losses[name] / pixel_count for name in ("loss", *losses)}
        return ValidationResult(
            metrics | self._spec.compute_metrics(statistics, pixel_count), jax.device_get(results[0][1])
        )
