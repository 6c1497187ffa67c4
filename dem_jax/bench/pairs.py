"""Pairs of a Flax network and its PyTorch twin: the built-in benchmark cases, and a user's networks."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from dem_jax._internal.imports import import_extra
from dem_jax.bench.workload import Workload
from dem_jax.config.network import convert_to_linen, is_nnx_module
from dem_jax.errors import InputError
from dem_jax.models import DSRFB, Compact, UNet
from dem_jax.models.adapter import NetworkAdapter
from dem_jax.tasks.buildings.losses import compute_entropy_dice_loss
from dem_jax.tasks.terrain.losses import compute_summed_l1_loss
from dem_jax.windows import Shape


class InputShape(NamedTuple):
    """The default batch sizes of a case, and the side of its square input in pixels."""

    cpu_batch_size: int
    gpu_batch_size: int
    side: int


def _sum_squared_errors(outputs: jax.Array, batch: dict[str, jax.Array]) -> jax.Array:
    errors = outputs.reshape(-1, *outputs.shape[-4:]) - batch["target"][None]
    return jnp.square(errors * batch["valid"][None]).sum()


# `interop.twins.losses.LOSSES` has the same keys.
_LOSSES: dict[str, Callable[..., Any]] = {
    "squared_error": _sum_squared_errors,
    "summed_l1": compute_summed_l1_loss,
    "entropy_dice": compute_entropy_dice_loss,
}


@dataclass(frozen=True)
class NetworkPair:
    """A Flax network and a PyTorch network that compute the same function.

    Attributes:
        twin: The PyTorch module, NCHW; the name of a built-in twin, whose weights map by layer name; or None.
        loss_name: The training loss.
        full_precision_inference: Whether float32 inference disables TF32 by default, as `upscale` does.
    """

    network: NetworkAdapter
    twin: Any
    loss_name: str = "squared_error"
    training_shape: InputShape = InputShape(2, 8, 128)  # noqa: RUF009 (immutable)
    inference_shape: InputShape = InputShape(2, 8, 256)  # noqa: RUF009
    full_precision_inference: bool = False

    def create_workloads(
        self, train: bool, dtype: str, batch_size: int, size: Shape, with_twin: bool, allow_tf32: bool | None = None
    ) -> tuple[dict[str, Workload], bool]:
        """Create a workload for each framework, with the same seeded weights and inputs.

        Args:
            allow_tf32: Applies to both frameworks. None selects what the commands use for this case.

        Returns:
            The workloads under "jax" and, if `with_twin`, "torch"; and whether their results are comparable,
            which they are not with dropout.
        """
        rng = np.random.default_rng(0)
        variables = self.network.create_random_variables(size, rng)
        batch: dict[str, Any] = {"input": rng.standard_normal((batch_size, *size, self.network.channels), np.float32)}
        if train:
            target_shape = (batch_size, *self.network.infer_shapes(size)[0].shape[-3:-1], 1)
            batch["target"] = (rng.random(target_shape) > 0.7).astype(np.float32)
            batch["valid"] = rng.random(target_shape) > 0.1
        module = self.network.module
        if dtype != "float32":
            if "dtype" not in vars(module):
                raise InputError(f"{self.network.name} has no field `dtype`, so it cannot run in {dtype}")
            module = module.clone(dtype=dtype)
        if allow_tf32 is None:
            allow_tf32 = train or dtype != "float32" or not self.full_precision_inference
        jax_loss = _LOSSES[self.loss_name] if train else None
        workloads = {"jax": Workload((module, variables), jax_loss, dtype, allow_tf32, batch)}
        if not with_twin:
            return workloads, True

        from dem_jax.interop import twins
        from dem_jax.interop.twins.losses import LOSSES
        from dem_jax.interop.weight_transfer import transfer_weights

        if isinstance(self.twin, str):
            twin = twins.create_twin(self.twin, vars(module), self.network.channels, variables)
            uses_dropout = False
        else:
            twin = copy.deepcopy(self.twin).cpu().float()
            uses_dropout = transfer_weights(self.network, variables, twin, batch["input"][:2], train)
        torch_loss = LOSSES[self.loss_name] if train else None
        workloads["torch"] = Workload(twin, torch_loss, dtype, allow_tf32, batch)
        return workloads, not uses_dropout


BUILT_IN_PAIRS = {
    "dsrfb": NetworkPair(
        NetworkAdapter(DSRFB(), 1),
        twin="dsrfb",
        loss_name="summed_l1",
        training_shape=InputShape(1, 4, 200),
        inference_shape=InputShape(1, 4, 200),
        full_precision_inference=True,
    ),
    "compact": NetworkPair(
        NetworkAdapter(Compact(), 1),
        twin="compact",
        loss_name="summed_l1",
        training_shape=InputShape(8, 64, 40),
        inference_shape=InputShape(1, 4, 320),
        full_precision_inference=True,
    ),
    "unet": NetworkPair(
        NetworkAdapter(UNet((32, 64, 128, 256, 512)), 5),
        twin="unet",
        loss_name="entropy_dice",
        training_shape=InputShape(2, 8, 256),
        inference_shape=InputShape(2, 8, 256),
    ),
}


def _instantiate_module(source: Any, is_module: Callable[[Any], bool], framework: str) -> Any:
    """Return `source` if it is a module, and otherwise the result of calling it with no arguments."""
    try:
        module = source if is_module(source) else source()
    except TypeError as error:
        raise InputError(
            f"{framework}: cannot build {source!r} with no arguments ({error}); name an instance"
        ) from error
    if not is_module(module):
        raise InputError(f"{framework} must be a {framework} module; got {type(module).__name__}")
    return module


def create_user_pair(flax: Any, torch: Any, channels: int | None) -> NetworkPair:
    """Return the pair of a user's linen or NNX module and PyTorch module, whose input has `channels` channels.

    Each may be an instance, or a class or a function that needs no arguments. An NNX class may take `rngs`.
    `torch` may be None, to time the Flax network alone.
    """
    for name, value in {"flax": flax, "channels": channels}.items():
        if value is None:
            raise InputError(f"a network of your own needs both flax and channels; {name} is missing")
    if not channels or channels < 1:
        raise InputError(f"channels must be at least 1; got {channels!r}")
    flax_module = _instantiate_module(flax, lambda value: isinstance(value, nn.Module) or is_nnx_module(value), "flax")
    network = NetworkAdapter(convert_to_linen(flax_module), channels)
    if torch is None:
        return NetworkPair(network, None)
    module_class = import_extra("torch", "bench").nn.Module
    return NetworkPair(network, _instantiate_module(torch, lambda value: isinstance(value, module_class), "torch"))
