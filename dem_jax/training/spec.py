"""What a task supplies to the trainer."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from jax import Array

from dem_jax.data.loader import Batch, Sampler
from dem_jax.data.scenes import Scenes
from dem_jax.data.sources import DatasetSpec
from dem_jax.models.adapter import Variables


@dataclass(frozen=True)
class TrainingSpec:
    """The losses and validation metrics of a stage, and the initialization of its network.

    Attributes:
        losses: The built-in losses by name, each a `loss(prediction, batch)` that is summed over valid pixels.
        accumulate_statistics: From the last time step's prediction and its batch, to sums that add up over batches.
        compute_metrics: From those sums and the number of valid pixels, to the metrics that validation logs.
        maximized_metrics: The metrics for which a higher value is better.
        load_pretrained_weights: Modifies freshly initialized variables, unless `train.init` replaces them.
        config_updates: Config keys that the saved model gains from the content of its data.
    """

    losses: Mapping[str, Callable[[Array, Batch], Array]]
    accumulate_statistics: Callable[[Array, Batch], dict[str, Array]]
    compute_metrics: Callable[[Mapping[str, float], float], dict[str, float]]
    maximized_metrics: Collection[str] = ()
    load_pretrained_weights: Callable[[Variables], Variables] = lambda variables: variables
    config_updates: Mapping[str, object] = field(default_factory=dict)


class Task(Protocol):
    """The functions of a task's module `task`."""

    def resolve_config(self, config: Any) -> Any:
        """Return `config` with the digests of the other models on which its batches depend."""

    def get_dataset_spec(self, config: Any) -> DatasetSpec:
        """Return how the task lists and caches a data set."""

    def create_samplers(
        self, config: Any, stage: Any, scenes: Mapping[str, Scenes], variables: Mapping[str, Variables]
    ) -> dict[str, Sampler]:
        """Return the samplers of "train" and "val". `variables` holds the networks that are already trained."""

    def get_training_spec(self, config: Any, stage: Any, scenes: Mapping[str, Scenes]) -> TrainingSpec:
        """Return the losses and the validation metrics of `stage`."""
