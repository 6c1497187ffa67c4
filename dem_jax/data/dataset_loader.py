"""Batches from the user's own Grain datasets, in place of the samplers."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import grain
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from dem_jax.config import TrainingConfig
from dem_jax.data.loader import Batch, Transform, apply_transform, create_sample_keys
from dem_jax.errors import InputError


def _complete_sample(sample: Any) -> dict[str, np.ndarray]:
    """Check a sample, and add the keys that every batch has."""
    if not isinstance(sample, Mapping) or not {"input", "target"} <= sample.keys():
        keys = list(sample) if isinstance(sample, Mapping) else type(sample).__name__
        raise InputError(f"a sample must be a dict with the keys 'input' and 'target'; got {keys}")
    arrays = {name: np.asarray(value) for name, value in sample.items()}
    arrays = {
        name: x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) for name, x in arrays.items() if x.dtype.kind in "biuf"
    }
    target = arrays["target"]
    valid = np.asarray(arrays.get("valid", True), bool) & np.isfinite(target)
    if arrays["input"].ndim != 3 or target.shape[2:] != (1,) or valid.shape != target.shape:
        shapes = {name: x.shape for name, x in arrays.items()}
        raise InputError(f"a sample's 'input' must be [H, W, C], and its 'target' and 'valid' [H, W, 1]; got {shapes}")
    target = np.where(valid, target, np.zeros_like(target))
    return {"cell_size": np.ones(2, np.float32)} | arrays | {"target": target, "valid": valid}


def _stack_samples(samples: Sequence[Batch]) -> Batch:
    return {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}


class DatasetLoader:
    """The `BatchSource` of `{"train": dataset, "val": dataset}`, whose elements are samples.

    A training `MapDataset` is shuffled with `settings.seed` in every epoch. An `IterDataset` is repeated in its own
    order, and a resumed run reads past the samples that it has used.
    """

    def __init__(
        self,
        datasets: Mapping[str, Any],
        settings: TrainingConfig,
        mesh: Mesh,
        steps_per_call: int,
        transform: Transform | None,
    ) -> None:
        types = {name: type(dataset).__name__ for name, dataset in datasets.items()}
        is_grain = all(isinstance(dataset, grain.MapDataset | grain.IterDataset) for dataset in datasets.values())
        if datasets.keys() != {"train", "val"} or not is_grain:
            raise InputError(f"data must have a Grain dataset under each of 'train' and 'val'; got {types}")
        self._datasets = datasets
        self._settings = settings
        self._mesh = mesh
        self._steps_per_call = steps_per_call
        self._transform = transform
        self._transform_batches = jax.jit(self._apply_transform)
        self._samples: Any = None
        self._first_step = 0
        self._batches: list[Batch] = []
        self.refresh_interval = settings.steps

    def _apply_transform(self, batches: Batch) -> Batch:
        transform = self._transform
        if not transform:
            return batches
        sample_indices = np.indices(batches["step"].shape)[1]
        keys = create_sample_keys(np.uint32(self._settings.seed), batches["step"], sample_indices)
        return jax.vmap(lambda batch, keys: apply_transform(transform, batch, keys))(batches, keys)

    def _iterate_training_samples(self, skipped_count: int) -> Iterator[Any]:
        dataset = self._datasets["train"]
        if isinstance(dataset, grain.MapDataset):
            dataset = dataset.shuffle(self._settings.seed).repeat().to_iter_dataset()
        else:
            dataset = grain.experimental.ThreadPrefetchIterDataset(dataset.repeat(), prefetch_buffer_size=64)
        self._samples = iter(dataset)
        return map(_complete_sample, itertools.islice(self._samples, skipped_count, None))

    def _shard_batch(self, batch: Batch, sample_axis: int) -> Batch:
        sharding = NamedSharding(self._mesh, P(*[None] * sample_axis, *self._mesh.axis_names))
        return {name: jax.make_array_from_callback(x.shape, sharding, x.__getitem__) for name, x in batch.items()}

    def get_batch_shapes(self, split: str = "train") -> Batch:
        sample = _complete_sample(next(iter(self._datasets[split]), None)) | {"step": np.zeros((), np.int32)}
        leading_shape = (self._steps_per_call, self._settings.batch)
        shapes = {name: jax.ShapeDtypeStruct(leading_shape + x.shape, x.dtype) for name, x in sample.items()}
        return jax.eval_shape(self._transform_batches, shapes) if split == "train" else shapes

    def load_batches(self, first_step: int) -> Batch:
        batch_size = self._settings.batch
        if not self._first_step:
            self._completed_samples = self._iterate_training_samples((first_step - 1) * batch_size)
        # A call may use fewer batches than it was given, and the rest begin the next.
        self._batches = self._batches[first_step - self._first_step :]
        self._first_step = first_step
        while len(self._batches) < self._steps_per_call:
            batch = _stack_samples(list(itertools.islice(self._completed_samples, batch_size)))
            self._batches.append(batch | {"step": np.full(batch_size, first_step + len(self._batches), np.int32)})
        return self._transform_batches(self._shard_batch(_stack_samples(self._batches), 1))

    def load_validation_batches(self) -> list[Batch]:
        batch_size = self._settings.batch
        first_samples = itertools.islice(self._datasets["val"], batch_size * self._settings.validation_batches)
        samples = list(map(_complete_sample, first_samples))
        padding = samples[-1] | {"valid": np.zeros_like(samples[-1]["valid"])}
        samples += [padding] * (-len(samples) % batch_size)
        return [self._shard_batch(_stack_samples(batch), 0) for batch in itertools.batched(samples, batch_size)]

    def close(self) -> None:
        if self._samples is not None:
            self._samples.close()
