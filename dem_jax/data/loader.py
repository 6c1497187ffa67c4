"""Produces batches on the device. A sample depends only on the seed, the step and its index in the global batch."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from dem_jax import ops
from dem_jax.config import TrainingConfig
from dem_jax.data.pool import Pool, PoolReader, merge_capacities
from dem_jax.data.random import RandomDraws
from dem_jax.data.scenes import Scenes
from dem_jax.data.transforms import Sample
from dem_jax.errors import ConfigError

type Batch = dict[str, Any]  # arrays whose first axis is the sample; "valid" marks the pixels that are scored
type Transform = Callable[[Sample, Array], Sample]

# The same for every run, so that runs are validated on the same crops.
VALIDATION_SEED = 2**31 - 1
# A streamed pool is replaced once the samples drawn from it hold this many times its pixels.
_POOL_REUSE_FACTOR = 4


@dataclass(frozen=True, eq=False)
class Sampler:
    """How a task draws the samples of one split.

    Attributes:
        sets: The scenes of each set, with its weight.
        draw_sample: `draw_sample(pool, constants, draws)`, a JAX function of static shape.
        window_size: The largest extent, in pixels of a scene, that one sample reads.
        crop_size: The side of a sample's target.
        alignment: Crops need regions that start at a multiple of this.
        constants: Arrays that both functions read, such as the weights of an edge network.
        prepare_batch: `prepare_batch(constants, batch)` returns the batch with its "input".
    """

    sets: Sequence[tuple[Scenes, float]]
    draw_sample: Callable[[Pool, Any, RandomDraws], Sample]
    window_size: int
    crop_size: int
    alignment: int = 1
    constants: Any = None
    prepare_batch: Callable[[Any, Batch], Batch] | None = None


class BatchSource(Protocol):
    """What the training loop reads. Steps count from 1.

    Attributes:
        refresh_interval: One call of `load_batches` is valid only up to the next multiple of this many steps.
    """

    refresh_interval: int

    def get_batch_shapes(self, split: str = "train") -> Batch:
        """Return the `ShapeDtypeStruct`s of `load_batches`, or for "val" those of batches with no transform."""

    def load_batches(self, first_step: int) -> Batch:
        """Return the batches of `steps_per_call` consecutive steps, as [step, sample, ...] on the devices."""

    def load_validation_batches(self) -> list[Batch]:
        """Return every validation batch, as [sample, ...] on the devices."""

    def close(self) -> None:
        """Stop reading ahead."""


def replicate_tree(tree: Any, mesh: Mesh) -> Any:
    """Copy host arrays, which are equal in every process, to every device of `mesh`."""
    sharding = NamedSharding(mesh, P())

    def replicate_leaf(leaf: Any) -> Array:
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(replicate_leaf(jax.random.key_data(leaf)), impl=jax.random.key_impl(leaf))
        return jax.make_array_from_callback(leaf.shape, sharding, lambda _: np.asarray(leaf))

    return jax.tree.map(replicate_leaf, tree)


def apply_transform(transform: Transform, batch: Batch, keys: Array) -> Batch:
    """Apply a user's `transform` to each sample of `batch`, with its key."""
    transformed = jax.vmap(transform)(batch, keys)
    if not isinstance(transformed, Mapping) or not {"input", "target", "valid"} <= transformed.keys():
        raise ConfigError(
            "transform must return a dict with at least the keys 'input', 'target' and 'valid'; "
            f"got {jax.tree.structure(transformed)}"
        )
    return batch | dict(transformed)


def create_sample_keys(seed: Any, steps: Array, sample_indices: Any) -> Array:
    """Return the key of each pair of a step and a sample index. Both arrays have one shape."""

    def create_key(step: Array, sample_index: Array) -> Array:
        return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), sample_index), step)

    return jax.vmap(create_key)(steps.ravel(), sample_indices.ravel()).reshape(steps.shape)


def draw_batches(
    sampler: Sampler, transform: Transform | None, pool: Pool, constants: Any, seed: Array, indices: Array
) -> Batch:
    """Draw a sample for each (step, sample index) in `indices` [steps, samples, 2].

    Returns:
        Arrays [steps, samples, ...].
    """

    def draw_sample(key: Array) -> Sample:
        return sampler.draw_sample(pool, constants, RandomDraws(key))

    def finish_batch(item: tuple[Batch, Array]) -> Batch:
        batch, keys = item
        batch = sampler.prepare_batch(constants, batch) if sampler.prepare_batch else batch
        if not transform:
            return batch
        # `RandomDraws` splits the key into fewer than 1000 parts.
        return apply_transform(transform, batch, jax.vmap(lambda key: jax.random.fold_in(key, 1000))(keys))

    keys = create_sample_keys(seed, indices[..., 0], indices[..., 1])
    samples = ops.map_batch(draw_sample, keys.ravel())
    batches = jax.tree.map(lambda x: x.reshape(*keys.shape, *x.shape[1:]), samples) | {"step": indices[..., 0]}
    if not (sampler.prepare_batch or transform):
        return batches
    return lax.map(finish_batch, (batches, keys))


def compile_sampler(sampler: Sampler, transform: Transform | None, mesh: Mesh) -> Any:
    """Return `draw_batches(pool, constants, seed, indices)` under `jit`. Each device draws its own samples."""
    batch_spec = P(None, *mesh.axis_names)

    def draw_local_batches(*arguments: Any) -> Batch:
        with ops.use_kernels(ops.get_device_kernels(mesh.devices.flat[0])):
            return draw_batches(sampler, transform, *arguments)

    in_specs = (P(), P(), P(), batch_spec)
    return jax.jit(
        jax.shard_map(draw_local_batches, mesh=mesh, in_specs=in_specs, out_specs=batch_spec, check_vma=False)
    )


def _map_with_grain(function: Callable[[int], Any], indices: range, thread_count: int) -> Any:
    """Return a Grain iterator that applies `function` up to `thread_count` indices ahead."""
    import grain  # slow to import, and a data set that fits the pool does not need it

    options = grain.ReadOptions(num_threads=thread_count, prefetch_buffer_size=thread_count)
    dataset = grain.MapDataset.range(indices.start, indices.stop).map(function)
    return iter(dataset.to_iter_dataset(options, allow_nones=True))


class PoolLoader:
    """The `BatchSource` that draws from cached scenes, whose pool stays on the devices.

    Args:
        samplers: For "train" and "val".
        settings: The stage's seed, batch size, steps, validation batches and reader threads.
        pool_size_bytes: A split that is larger is streamed.
        mesh: The devices over which a batch is sharded.
        steps_per_call: The number of batches that `load_batches` returns.
        transform: A user's augmentation of each training sample.
    """

    def __init__(
        self,
        samplers: Mapping[str, Sampler],
        settings: TrainingConfig,
        pool_size_bytes: int,
        mesh: Mesh,
        steps_per_call: int = 1,
        transform: Transform | None = None,
    ) -> None:
        self._settings = settings
        self._mesh = mesh
        self._steps_per_call = steps_per_call
        self._readers = {
            split: PoolReader(sampler.sets, sampler.window_size, sampler.alignment, pool_size_bytes)
            for split, sampler in samplers.items()
        }
        self._capacities = {split: reader.capacity for split, reader in self._readers.items()}
        self._functions = {"train": compile_sampler(samplers["train"], transform, mesh)}
        if samplers["train"].draw_sample == samplers["val"].draw_sample and not transform:
            # With pools of one capacity, both splits use one compiled program.
            self._capacities = dict.fromkeys(samplers, merge_capacities(list(self._capacities.values())))
            self._functions["val"] = self._functions["train"]
        else:
            self._functions["val"] = compile_sampler(samplers["val"], None, mesh)
        self._constants = replicate_tree(samplers["train"].constants, mesh)
        self.refresh_interval = settings.steps
        if self._readers["train"].is_streamed:
            pool_pixel_count = max(self._readers["train"].capacity.pixel_counts.values())
            batch_pixel_count = settings.batch * samplers["train"].crop_size ** 2
            self.refresh_interval = math.ceil(_POOL_REUSE_FACTOR * pool_pixel_count / batch_pixel_count)
        self._pool: Pool | None = None
        self._pool_index = -1
        self._prefetched_pools: Any = None

    def _read_pool(self, split: str, seed: int, index: int) -> Pool:
        thread_count = self._settings.workers
        map_function = functools.partial(_map_with_grain, thread_count=thread_count) if thread_count else map
        return self._readers[split].read(seed, index, self._capacities[split], map_function)

    def _load_pool(self, index: int) -> Pool:
        if self._pool is not None and index == self._pool_index:
            return self._pool
        self._pool = None  # frees the device's memory for the next pool
        read_pool = functools.partial(self._read_pool, "train", self._settings.seed)
        if not self._readers["train"].is_streamed:
            host_pool = read_pool(index)
        else:
            if self._prefetched_pools is None or index != self._pool_index + 1:
                self.close()
                pool_count = math.ceil(self._settings.steps / self.refresh_interval)
                self._prefetched_pools = _map_with_grain(read_pool, range(index, pool_count), 1)
            host_pool = next(self._prefetched_pools)
        self._pool = replicate_tree(host_pool, self._mesh)
        self._pool_index = index
        return self._pool

    def _get_indices(self, first_step: int) -> np.ndarray:
        grid = np.mgrid[first_step : first_step + self._steps_per_call, : self._settings.batch]
        return np.moveaxis(grid, 0, -1).astype(np.int32)

    def _draw_batches(self, split: str, pool: Pool, seed: int, first_step: int) -> Batch:
        return self._functions[split](pool, self._constants, np.uint32(seed), self._get_indices(first_step))

    def get_batch_shapes(self, split: str = "train") -> Batch:
        return self.trace_sampler(split).out_info

    def trace_sampler(self, split: str) -> Any:
        """Return the `jax.stages.Traced` sampler of `split`, without reading a pool."""
        pool = self._capacities[split].get_shapes(NamedSharding(self._mesh, P()))
        return self._functions[split].trace(pool, self._constants, np.uint32(0), self._get_indices(1))

    def load_batches(self, first_step: int) -> Batch:
        pool = self._load_pool((first_step - 1) // self.refresh_interval)
        return self._draw_batches("train", pool, self._settings.seed, first_step)

    def _iterate_validation_batches(self) -> Iterator[Batch]:
        pool = replicate_tree(self._read_pool("val", VALIDATION_SEED, 0), self._mesh)
        for first_step in itertools.count(1, self._steps_per_call):
            yield from _unstack_batches(self._draw_batches("val", pool, VALIDATION_SEED, first_step))

    def load_validation_batches(self) -> list[Batch]:
        return list(itertools.islice(self._iterate_validation_batches(), self._settings.validation_batches))

    def close(self) -> None:
        if self._prefetched_pools is not None:
            self._prefetched_pools.close()


@jax.jit
def _unstack_batches(batches: Batch) -> list[Batch]:
    columns = {name: jnp.unstack(x) for name, x in batches.items()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
