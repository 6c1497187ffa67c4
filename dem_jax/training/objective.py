"""The function that training minimizes: a network and a loss, either of which may be the user's."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dem_jax.data.loader import Batch
from dem_jax.errors import ConfigError, ModelError
from dem_jax.models.adapter import NetworkAdapter, Outputs, Variables, get_prediction, get_step_predictions

type Metrics = dict[str, Array]
# Returns the sum over valid pixels, or that and auxiliary scalars to log.
type BatchLoss = Callable[[Any, Batch], Array | tuple[Array, Metrics]]

# The keys of a batch that a network receives, if its `__call__` has a parameter of that name.
_NETWORK_KEYWORDS = ("guide", "sampling")


@jax.tree_util.register_static
class _LookupRecorder:
    """A stand-in for a batch, which records whether a loss uses its second argument as a dict."""

    was_read = False

    def __getitem__(self, key: Any) -> Any:
        self.was_read |= isinstance(key, str)
        raise KeyError(key)

    def _record_read(self, *_: Any) -> Any:
        self.was_read = True
        raise KeyError

    get = keys = items = values = pop = __contains__ = __or__ = _record_read


def _reads_batch(loss: Callable[..., Any], outputs: Outputs) -> bool:
    """Return whether `loss` looks up a name in its second argument.

    The probe always fails, so its error is discarded. A mistake in the loss is raised by the first real call.
    """
    recorder = _LookupRecorder()
    with contextlib.suppress(Exception):
        jax.eval_shape(lambda outputs: loss(outputs, recorder), outputs)
    return recorder.was_read


def _split_auxiliary(result: Any) -> tuple[Array, Metrics]:
    """Return the value and the auxiliary scalars of what a loss returned."""
    value, auxiliary = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(auxiliary, Mapping) or any(jnp.ndim(x) for x in auxiliary.values()):
        shapes = jax.tree.map(jnp.shape, auxiliary)
        raise ConfigError(f"the second value that a loss returns must be a dict of scalars; got shapes {shapes}")
    return value, {name: jnp.asarray(x, jnp.float32) for name, x in auxiliary.items()}


@dataclass(frozen=True)
class _PixelLoss:
    """Adapts `loss(prediction, target)`: it is masked, averaged over time steps and summed over pixels."""

    loss: Callable[[Array, Array], Any]

    def __call__(self, outputs: Outputs, batch: Batch) -> tuple[Array, Metrics]:
        valid = batch["valid"]
        target = jnp.where(valid, batch["target"], 0).astype(jnp.float32)
        results = []
        for prediction in get_step_predictions(get_prediction(outputs)):
            values, auxiliary = _split_auxiliary(self.loss(jnp.where(valid, prediction, 0), target))
            if jnp.shape(values) not in (valid.shape, valid.shape[:-1]):
                raise ConfigError(
                    f"loss(prediction, target) must return a value for each pixel, {valid.shape}; "
                    f"got the shape {jnp.shape(values)}"
                )
            results.append((jnp.where(valid, values.reshape(valid.shape), 0).sum(), auxiliary))
        return jax.tree.map(lambda *terms: sum(terms) / len(terms), *results)


@dataclass(frozen=True)
class PredictionLoss:
    """Adapts a built-in `loss(prediction, batch)` to a network that may return a dict."""

    loss: Callable[[Array, Batch], Array]

    def __call__(self, outputs: Outputs, batch: Batch) -> Array:
        return self.loss(get_prediction(outputs), batch)


def adapt_loss(loss: Callable[..., Any], network: NetworkAdapter, size: int) -> BatchLoss:
    """Return a user's loss in the form `loss(outputs, batch)`, for `network` on inputs of side `size`."""
    image = jax.ShapeDtypeStruct((1, size, size, network.channels), jnp.float32)
    outputs = jax.eval_shape(network.apply_inference, network.infer_shapes(size)[1], image)
    return loss if _reads_batch(loss, outputs) else _PixelLoss(loss)


@dataclass(frozen=True)
class Objective:
    """A network and its loss."""

    network: NetworkAdapter
    loss: BatchLoss

    def compute_loss(self, outputs: Outputs, batch: Batch) -> tuple[Array, Metrics]:
        """Return the loss summed over valid pixels, and its auxiliary scalars."""
        shape = get_prediction(outputs).shape
        if shape[-4:-1] != batch["valid"].shape[:3]:
            raise ModelError(
                f"{self.network.name} maps {batch['input'].shape} to {shape}, but the target is "
                f"{batch['valid'].shape}; pad its convolutions, or change data.crop"
            )
        outputs = jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x, outputs)
        total, auxiliary = _split_auxiliary(self.loss(outputs, batch))
        if jnp.ndim(total):
            raise ConfigError(f"loss(outputs, batch) must return one sum; got the shape {total.shape}")
        return total.astype(jnp.float32), auxiliary

    def compute_training_loss(
        self, variables: Variables, batch: Batch, key: Array, frozen: Variables | None = None
    ) -> tuple[Array, tuple[Metrics, Variables]]:
        """Return the summed loss in training mode, with its auxiliary scalars and the updated collections."""
        kwargs = {name: batch[name] for name in _NETWORK_KEYWORDS if name in batch}
        outputs, collections = self.network.apply_training(variables, batch["input"], key, frozen, **kwargs)
        total, auxiliary = self.compute_loss(outputs, batch)
        return total, (auxiliary, collections)

    def compute_validation_loss(self, variables: Variables, batch: Batch) -> tuple[Array, Metrics, Array]:
        """Return the summed loss in inference mode, its auxiliary scalars, and the prediction [B, H, W, 1]."""
        kwargs = {name: batch[name] for name in _NETWORK_KEYWORDS if name in batch}
        outputs = self.network.apply_inference(variables, batch["input"], **kwargs)
        return *self.compute_loss(outputs, batch), get_step_predictions(get_prediction(outputs))[-1]
